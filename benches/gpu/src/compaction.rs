//! Compaction in passes under load, and the move of an allocation larger than any page.

use restow::{Bytes, Config, Layout, PassLimits};
use restow_storage::{CopyQueue, Timeline};

use crate::lab::{GIB, Lab, MIB, Result, header, median, mixed_size, timed};
use crate::meter;
use crate::runtime::{Runtime, Work, layouts, most_ballast};

/// Bytes bound what a pass costs the device, and moves bound what it costs the host.
const MOVES_A_PASS: [u64; 3] = [u64::MAX, 128, 64];
/// The batches that each queue is kept ahead by.
const BACKLOG: u64 = 4;
/// The allocations that each of those batches overwrites.
const REWRITES: usize = 4;

/// Fills memory, frees a random half, and compacts the rest while two streams overwrite parts of it.
/// The host only ever polls. A pass is submitted once the one before it has ended.
pub(crate) fn run(lab: &Lab) -> Result {
    header(&[
        "layout",
        "most moves a pass",
        "live",
        "reserved before",
        "after",
        "moved",
        "passes",
        "host ms a pass, median",
        "worst",
        "ms in the driver's allocator, in all",
        "host waits",
        "batches beside it",
        "of which found their queue idle",
        "wall ms",
    ]);
    let cases = layouts(lab).flat_map(|layout| MOVES_A_PASS.map(|moves| (layout, moves)));
    let all = cases.map(|(layout, moves)| Ok((layout, compact(lab, layout, moves)?)));
    for (layout, host_times) in all.collect::<Result<Vec<_>>>()? {
        println!("\nHost ms of each pass, {layout}: {host_times:.2?}");
    }
    Ok(())
}

/// Prints a row, and gives the host's milliseconds in each pass, the driver's allocator apart.
fn compact(lab: &Lab, layout: Layout, moves: u64) -> Result<Vec<f64>> {
    let mut runtime = Runtime::new(lab, Config::new().layout(layout))?;
    let (mut items, mut filled) = (Vec::new(), 0);
    while filled < 8 * GIB / lab.scale {
        let size = mixed_size(&mut runtime.rng);
        items.push(runtime.reserve(0, size)?);
        filled += size;
    }
    runtime.submit(0, Work::Rewrite(&mut items))?;
    runtime.rng.shuffle(&mut items);
    items.truncate(items.len().div_ceil(2));
    runtime.manager.synchronize()?;
    let before = runtime.manager.report();

    runtime.ballast = most_ballast(lab);
    let limits = PassLimits::bytes((256 * MIB / lab.scale).max(16 * MIB)).moves(moves);
    let (start_waits, start_allocator) = (meter::waits(), meter::allocator_time());
    let (mut host_times, mut batches, mut idle) = (Vec::new(), 0, 0);
    let (wall, ()) = timed(|| -> Result {
        loop {
            for worker in 0..2 {
                let backlog = runtime.backlog(worker)?;
                idle += u64::from(backlog == 0 && !host_times.is_empty());
                for _ in backlog..BACKLOG {
                    let first = runtime.rng.usize(..items.len());
                    let last = items.len().min(first + REWRITES);
                    runtime.submit(worker, Work::Rewrite(&mut items[first..last]))?;
                    batches += 1;
                }
            }
            if runtime.copies.timeline().reached()? < runtime.copies.timeline().submitted() {
                continue;
            }
            let allocator = meter::allocator_time();
            let (seconds, pass) =
                timed(|| runtime.manager.cleanup_pass(limits, &mut runtime.copies))?;
            host_times.push(1e3 * (seconds - (meter::allocator_time() - allocator)));
            if pass.finished {
                return Ok(());
            }
        }
    })?;
    let (waits, allocator) =
        (meter::waits() - start_waits, meter::allocator_time() - start_allocator);

    runtime.manager.synchronize()?;
    let after = runtime.manager.report();
    items.iter().try_for_each(|item| runtime.check(item))?;
    let [live, held, kept, moved] = [
        after.live_bytes,
        before.reserved_bytes,
        after.reserved_bytes,
        after.moved_bytes - before.moved_bytes,
    ]
    .map(Bytes);
    let (passes, worst) = (host_times.len(), host_times.iter().copied().fold(0.0, f64::max));
    let moves = if moves == u64::MAX { "any".to_owned() } else { moves.to_string() };
    println!(
        "| {layout} | {moves} | {live} | {held} | {kept} | {moved} | {passes} | {:.3} | {worst:.3} | {:.1} | {waits} | {batches} | {idle} | {:.1} |",
        median(host_times.clone()),
        1e3 * allocator,
        1e3 * wall,
    );
    Ok(host_times)
}

/// Frees what lies before a huge allocation in an arena, so that a cleanup slides it over itself.
pub(crate) fn large(lab: &Lab) -> Result {
    if !lab.gpu.info().sparse_residency {
        println!("Not run: the device has no sparse residency.");
        return Ok(());
    }
    let mut runtime = Runtime::new(lab, Config::new().layout(Layout::Arena))?;
    let before = runtime.reserve(0, GIB / lab.scale)?;
    let mut large = [runtime.reserve(0, 6 * GIB / lab.scale)?];
    runtime.submit(0, Work::Rewrite(&mut large))?;
    let [large] = large;
    drop(before);
    runtime.manager.synchronize()?;
    let from = runtime.manager.location(&large.handle)?.offset;
    let (seconds, _) = timed(|| runtime.manager.cleanup(&mut runtime.copies))?;
    let to = runtime.manager.location(&large.handle)?.offset;
    if from == to {
        return Err("the large allocation did not move".into());
    }
    runtime.check(&large)?;
    header(&["allocation", "largest page", "from", "to", "cleanup, ms", "reserved after"]);
    let [size, page, from, to, reserved] = [
        large.size,
        runtime.manager.limits().max_page_size,
        from,
        to,
        runtime.manager.report().reserved_bytes,
    ]
    .map(Bytes);
    println!("| {size} | {page} | {from} | {to} | {:.1} | {reserved} |", 1e3 * seconds);
    Ok(())
}
