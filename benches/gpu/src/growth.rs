//! What the driver charges for pages, and for growing and shrinking an arena, in wall time.

use restow_storage::{Bytes, Memory, PageRequest, Storage, StorageRange};

use crate::Result;
use crate::lab::{Lab, MIB, header, median, median_of, timed};
use crate::pages::Pages;

/// Each figure is the median of this many steps.
const STEPS: u64 = 15;

pub(crate) fn run(lab: &Lab) -> Result {
    let mut pages = Pages::new(lab)?;
    header(&["ms for each step", "allocate as pages", "release them", "grow", "shrink"]);
    for (count, size) in
        [(1, 2), (2, 2), (4, 2), (16, 2), (1, 8), (4, 8), (1, 32), (3, 32), (1, 96), (1, 256)]
    {
        let size = (size * MIB / lab.scale).max(MIB);
        let storage = &mut pages.storage;
        let (mut held, mut costs) = (Vec::new(), [const { Vec::new() }; 4]);
        for _ in 0..STEPS {
            let request = PageRequest::new(size, Memory::Device);
            let all = || {
                (0..count).map(|_| Ok(storage.allocate(&request)?.id)).collect::<Result<Vec<_>>>()
            };
            let (seconds, step) = timed(all)?;
            costs[0].push(seconds);
            held.push(step);
        }
        for step in held {
            let release = || -> Result {
                step.into_iter().for_each(|page| storage.release(page));
                Ok(())
            };
            costs[1].push(timed(release)?.0);
        }
        if storage.limits().arena.is_some() {
            let (arena, pieces) = (storage.create_arena()?.id, vec![size; count as usize]);
            for _ in 0..STEPS {
                costs[2].push(timed(|| pages.storage.grow(arena, &pieces))?.0);
            }
            let all = StorageRange::new(arena, 0, STEPS * count * size);
            pages.fill(all, 0)?;
            pages.check(all, 0, &[])?;
            for step in (0..STEPS).rev() {
                costs[3].push(timed(|| pages.storage.shrink(arena, step * count * size))?.0);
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
