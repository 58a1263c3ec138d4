//! What the driver charges for pages, and for growing and shrinking an arena, in wall time.

use restow_storage::{Bytes, Memory, PageRequest, Storage, StorageCopy, StorageRange};

use crate::lab::{Lab, MIB, Result, header, median, median_of, timed};
use crate::pages::{Pages, run_list};

/// Each figure is the median of this many steps.
const STEPS: u64 = 15;

pub(crate) fn run(lab: &Lab) -> Result {
    let (mut pages, mut queue) = (Pages::new(lab)?, lab.gpu.copy_queue()?);
    header(&[
        "ms for each step",
        "allocate as pages",
        "first copy into them",
        "a later one",
        "release them",
        "grow",
        "shrink",
    ]);
    for (count, size) in
        [(1, 2), (2, 2), (4, 2), (16, 2), (1, 8), (4, 8), (1, 32), (3, 32), (1, 96), (1, 256)]
    {
        let size = (size * MIB / lab.scale).max(MIB);
        let storage = &mut pages.storage;
        let (mut held, mut costs) = (Vec::new(), [const { Vec::new() }; 6]);
        for _ in 0..STEPS {
            let request = PageRequest::new(size, Memory::Device);
            let all = || {
                (0..count).map(|_| Ok(storage.allocate(&request)?.id)).collect::<Result<Vec<_>>>()
            };
            let (seconds, step) = timed(all)?;
            costs[0].push(seconds);
            held.push(step);
        }
        // A driver might put off some of an allocation's cost until its first use.
        for step in &held {
            let touch = |&page| {
                let [source, target] =
                    [0, size / 2].map(|at| StorageRange::new(page, at, size / 2));
                StorageCopy { source, target }
            };
            let list = step.iter().map(touch).collect();
            for costs in &mut costs[1..3] {
                costs.push(timed(|| run_list(&mut queue, storage, &list))?.0);
            }
        }
        for step in held {
            let release = || -> Result {
                step.into_iter().for_each(|page| storage.release(page));
                Ok(())
            };
            costs[3].push(timed(release)?.0);
        }
        if storage.limits().arena.is_some() {
            let (arena, pieces) = (storage.create_arena()?.id, vec![size; count as usize]);
            for _ in 0..STEPS {
                costs[4].push(timed(|| pages.storage.grow(arena, &pieces))?.0);
            }
            let all = StorageRange::new(arena, 0, STEPS * count * size);
            pages.fill(all, 0)?;
            pages.check(all, 0, &[])?;
            for step in (0..STEPS).rev() {
                costs[5].push(timed(|| pages.storage.shrink(arena, step * count * size))?.0);
            }
            pages.storage.release(arena);
        }
        let cell = |costs: Vec<f64>| match costs.len() {
            0 => "no arena".to_owned(),
            _ => format!("{:.3}", 1e3 * median(costs)),
        };
        println!("| {count} × {} | {} |", Bytes(size), costs.map(cell).join(" | "));
    }
    let storage = &mut pages.storage;
    if storage.limits().arena.is_some() {
        let create = median_of(STEPS as usize, || {
            let (seconds, arena) = timed(|| storage.create_arena())?;
            storage.release(arena.id);
            Ok(seconds)
        })?;
        println!("\nMaking an arena: {:.3} ms.", 1e3 * create);
    }
    if storage.headroom().is_some() {
        let ask =
            median_of(STEPS as usize, || Ok(timed(|| storage.headroom().ok_or("no budget"))?.0))?;
        println!("Asking the driver for its budget: {:.3} ms.", 1e3 * ask);
    }
    Ok(())
}
