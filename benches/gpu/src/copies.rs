//! Batches of copies and slides, on both engines.
//!
//! A batch's regions lie in one order in the source page, in another in the target page and in a
//! third in the list, and no two touch. Device time is from timestamps around the recorded list.
//! Wall time runs from the call to `submit`, through its checks and tables, to the end of the wait.

use fastrand::Rng;
use restow_relocation::{Move, Relocation};
use restow_storage::{Bytes, CopyList, CopyRecorder, Storage, StorageCopy, StorageRange};
use restow_vulkan::{CopyEngine, VulkanQueue};

use crate::ceiling;
use crate::commands::Commands;
use crate::lab::{GIB, KIB, Lab, MIB, Result, header, median_of, mixed_size, rate, timed};
use crate::pages::{BACKGROUND, Expected, Pages, run_list};

/// Each figure is the median of this many runs.
const RUNS: usize = 11;
/// The gap between regions, and the manager's padding.
const GAP: u64 = 256;
/// The manager's scratch page.
const SCRATCH: u64 = 8 * MIB;

struct Row {
    name: String,
    list: CopyList,
    /// The bytes that count.
    payload: u64,
    /// What the target page holds after one run.
    expected: Vec<Expected>,
}

/// Device and wall rates, in GB/s.
#[derive(Clone, Copy)]
struct Rates(f64, f64);

pub(crate) fn run(lab: &Lab) -> Result {
    let mut pages = Pages::new(lab)?;
    let whole = 2 * GIB / lab.scale;
    let [source, target] = [(); 2].map(|()| pages.allocate(whole + 32 * MIB));
    let (source, target, scratch) = (source?, target?, pages.allocate(SCRATCH)?);
    pages.fill(source, 0)?;
    let mut ceiling = ceiling::measure(lab, &mut pages, [source, target], whole, RUNS)?;

    let mut queues = Vec::new();
    for engine in [CopyEngine::Shader, CopyEngine::Transfer] {
        let queue = engine.is_supported(lab.gpu.queue(0)).then(|| lab.gpu.queue(0));
        queues.push(queue.map(|queue| VulkanQueue::with_engine(queue, engine)).transpose()?);
    }
    let mut commands = Commands::new(lab.gpu.queue(0))?;
    header(&[
        "GB/s",
        "waves",
        "shader, device",
        "shader, wall",
        "transfer, device",
        "transfer, wall",
        "shader over transfer",
        "shader over ceiling",
    ]);
    for (number, row) in rows(lab, &pages, [source, target, scratch])?.iter().enumerate() {
        let mut rates = [Rates(f64::NAN, f64::NAN); 2];
        for (rates, queue) in rates.iter_mut().zip(&mut queues) {
            if let Some(queue) = queue {
                *rates = measure(&mut pages, &mut commands, queue, target, row)?;
            }
        }
        let [Rates(shader, shader_wall), Rates(transfer, transfer_wall)] = rates;
        if number == 0 {
            ceiling = ceiling.max(shader).max(transfer);
        }
        println!(
            "| {} | {} | {shader:.1} | {shader_wall:.1} | {transfer:.1} | {transfer_wall:.1} | {:.2} | {:.1}% |",
            row.name,
            row.list.waves().count(),
            shader / transfer,
            100.0 * shader / ceiling,
        );
    }
    println!(
        "\nThe ceiling, the fastest single copy by a bare shader or either engine: {ceiling:.1} GB/s."
    );
    Ok(())
}

fn measure(
    pages: &mut Pages<'_>,
    commands: &mut Commands,
    queue: &mut VulkanQueue,
    target: StorageRange,
    row: &Row,
) -> Result<Rates> {
    let mut wall = |pages: &Pages<'_>| Ok(timed(|| run_list(queue, &pages.storage, &row.list))?.0);
    pages.fill(target, BACKGROUND)?;
    wall(pages)?;
    pages.check(target, BACKGROUND, &row.expected).map_err(|why| format!("{}: {why}", row.name))?;
    let wall = median_of(RUNS, || wall(pages))?;
    let device = median_of(RUNS, || {
        commands.device_time(|commands, until| {
            // SAFETY: it is recording, and runs once, before `until`.
            Ok(unsafe { queue.recorder(commands) }.record(&pages.storage, &row.list, until)?)
        })
    })?;
    Ok(Rates(rate(row.payload, device), rate(row.payload, wall)))
}

/// The single copy comes first.
fn rows(lab: &Lab, pages: &Pages<'_>, ranges: [StorageRange; 3]) -> Result<Vec<Row>> {
    let [source, target, scratch] = ranges;
    let (whole, mut rng) = (2 * GIB / lab.scale, Rng::with_seed(2));
    let mut mixed = |bytes: u64| {
        let mut total = 0;
        let sizes = std::iter::repeat_with(|| mixed_size(&mut rng));
        let within = sizes.take_while(|size| {
            total += size;
            total <= bytes
        });
        within.collect::<Vec<_>>()
    };
    let even = |count: u64, size| vec![size; (count / lab.scale).max(1) as usize];
    let batch = |name: &str, sizes: Vec<u64>, padding| {
        batch(format!("{} × {name}", sizes.len()), &sizes, padding, [source, target])
    };
    let mut rows = vec![
        batch(&Bytes(whole).to_string(), vec![whole], GAP),
        batch("mixed, 4 KiB to 16 MiB", mixed(whole), GAP),
        batch("(4 MiB + 3), padded as the manager does", even(511, 4 * MIB + 3), GAP),
        batch("(4 MiB + 3), to the byte", even(511, 4 * MIB + 3), 1),
        batch("1 MiB", even(2048, MIB), GAP),
        batch("64 KiB", even(8192, 64 * KIB), GAP),
        batch("4 KiB", even(8192, 4 * KIB), GAP),
    ];

    let length = GIB / lab.scale;
    let slides = [
        (format!("{} slid by 1 MiB", Bytes(length)), vec![length], MIB),
        (format!("{} slid by 4 KiB", Bytes(length)), vec![length], 4 * KIB),
        (format!("{}, mixed, closing gaps of 4 KiB", Bytes(length)), mixed(length), 4 * KIB),
    ];
    for (name, sizes, gap) in slides {
        let (mut from, mut to, mut moves) = (0, 0, Vec::new());
        for (owner, size) in (0..).zip(sizes.iter().map(|size| size.next_multiple_of(GAP))) {
            let [source, target] =
                [from + gap, to].map(|at| StorageRange::new(target.page, at, size));
            (from, to) = (source.end(), target.end());
            moves.push(Move { owner, source, target });
        }
        let expected = moves.iter().map(|it| landing(it.source, it.target, BACKGROUND)).collect();
        let list =
            Relocation::slide(moves).with_scratch(scratch).copy_list(pages.storage.limits())?;
        rows.push(Row { name, list, payload: sizes.iter().sum(), expected });
    }
    Ok(rows)
}

fn landing(source: StorageRange, target: StorageRange, source_fill: u64) -> Expected {
    Expected { offset: target.offset, size: target.size, position: source_fill + source.offset }
}

/// Copies each size, rounded up to `padding`. The padding does not count as payload.
fn batch(name: String, sizes: &[u64], padding: u64, pages: [StorageRange; 2]) -> Row {
    let mut rng = Rng::with_seed(3);
    let [sources, targets] = pages.map(|page| {
        let mut order: Vec<_> = (0..sizes.len()).collect();
        rng.shuffle(&mut order);
        let (mut ranges, mut at) = (vec![page; sizes.len()], 0);
        for index in order {
            ranges[index] =
                StorageRange::new(page.page, at, sizes[index].next_multiple_of(padding));
            at = ranges[index].end().next_multiple_of(GAP) + GAP;
        }
        ranges
    });
    let pairs = || sources.iter().copied().zip(targets.iter().copied());
    let mut expected: Vec<_> = pairs().map(|(source, target)| landing(source, target, 0)).collect();
    expected.sort_by_key(|it| it.offset);
    let list = pairs().map(|(source, target)| StorageCopy { source, target }).collect();
    Row { name, list, payload: sizes.iter().sum(), expected }
}
