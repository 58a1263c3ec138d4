//! Both engines against the same copies made on the host, over every byte of the pages.

use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use restow_storage::{CopyList, CopyQueue, PageId, StorageCopy, Timeline};

use crate::rig::{ENGINES, Gate, LONG, MIB, Rig, copy, gpu, noise};

/// The same list, less what a device that copies only whole words cannot do.
fn in_words(list: &CopyList, word: u64) -> CopyList {
    let mut rounded = CopyList::new();
    for wave in list.waves() {
        for StorageCopy { source, target } in wave.iter().filter(|it| it.source.size >= word) {
            let [from, to, size] =
                [source.offset, target.offset, source.size].map(|n| n - n % word);
            rounded.push(copy((source.page, from), (target.page, to), size));
        }
        rounded.barrier();
    }
    rounded
}

/// Runs the lists that `build` makes for two pages of `size` bytes. They are held back, so
/// that all are in flight at once.
fn check(size: u64, build: impl Fn(PageId, PageId) -> Vec<CopyList>) {
    let gpu = gpu();
    let start = [1, 2].map(|seed| noise(seed, size));
    for engine in ENGINES {
        let mut rig = Rig::new(&gpu, engine);
        let mut model = start.clone();
        let pages = [0, 1].map(|index| rig.filled(&model[index]));
        let (gate, mut end) = (Gate::new(gpu.device()), 0);
        let (waits, (open, opened)) = (gate.0.clone(), std::sync::mpsc::channel::<()>());
        // A driver whose queue is full blocks in vkQueueSubmit, so the gate also opens by itself.
        let opener = std::thread::spawn(move || {
            let blocked =
                opened.recv_timeout(Duration::from_secs(2)) == Err(RecvTimeoutError::Timeout);
            drop(gate);
            blocked
        });
        for list in build(pages[0], pages[1]) {
            let list = in_words(&list, rig.whole_words(1));
            end = rig.queue.submit(&rig.storage, &list, &waits).unwrap();
            for StorageCopy { source, target } in list.copies() {
                let [from, to] = [source, target].map(|range| usize::from(range.page == pages[1]));
                let bytes = model[from][source.offset as usize..source.end() as usize].to_vec();
                model[to][target.offset as usize..target.end() as usize].copy_from_slice(&bytes);
            }
        }
        drop(open);
        if opener.join().unwrap() {
            println!("the {engine} engine's lists were not all in flight at once");
        }
        rig.queue.timeline().wait(end, LONG).unwrap();
        assert!(model != start);
        for (page, expected) in pages.into_iter().zip(&model) {
            rig.assert_holds(page, 0, expected);
        }
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn every_size_around_a_vector_or_a_tile_is_exact_at_every_alignment() {
    let around = [16, 256, 4096, 8192, 16384, 32768].into_iter();
    let sizes = around.flat_map(|size| [size - 16, size - 1, size, size + 3, size + 16]);
    let sizes: Vec<u64> = sizes.filter(|&size| size > 0).chain([1, MIB + 3]).collect();
    check(8 * MIB, |a, b| {
        let (mut list, mut at) = (CopyList::new(), 0);
        for (from, to) in [(0, 0), (16, 48), (1, 1), (0, 4), (7, 0)] {
            for &size in &sizes {
                list.push(copy((a, at + from), (b, at + to), size));
                at = (at + size + 64).next_multiple_of(256);
            }
        }
        vec![list]
    });
}

#[test]
#[ignore = "needs a Vulkan device"]
fn thousands_of_small_regions_beside_a_large_one_each_find_their_place() {
    check(16 * MIB, |a, b| {
        let small = |i: u64| copy((a, i * 512), (b, i * 1237 % 4096 * 512), 16 + i % 31 * 16);
        let large = copy((b, 2 * MIB), (a, 2 * MIB + 256), 13 * MIB);
        vec![(0..2000).map(small).chain([large]).chain((2000..4096).map(small)).collect()]
    });
}

#[test]
#[ignore = "needs a Vulkan device"]
fn copies_merge_only_where_both_sides_continue() {
    check(MIB, |a, b| {
        let list = [
            copy((a, 0), (b, 0), 100),
            copy((a, 100), (b, 100), 156),
            copy((a, 256), (b, 512), 256),
            copy((a, 1024), (b, 768), 256),
            copy((b, 1280), (b, 1024), 256),
        ];
        vec![list.into_iter().collect()]
    });
}

#[test]
#[ignore = "needs a Vulkan device"]
fn hundreds_of_waves_slide_a_range_over_itself() {
    check(8 * MIB, |a, scratch| {
        let (mut list, piece, by) = (CopyList::new(), 16 << 10, 4096);
        for step in 0..=400 {
            if step < 400 {
                list.push(copy((a, by + step * piece), (scratch, step % 2 * piece), piece));
            }
            if let Some(last) = step.checked_sub(1) {
                list.push(copy((scratch, last % 2 * piece), (a, last * piece), piece));
            }
            list.barrier();
        }
        vec![list]
    });
}

#[test]
#[ignore = "needs a Vulkan device"]
fn waves_that_alternate_between_shader_and_transfer_see_each_other() {
    check(MIB, |a, b| {
        let mut list = CopyList::new();
        for step in 0..40 {
            list.push(copy((a, 0), (b, 16), MIB / 2));
            list.barrier();
            list.push(copy((b, 1 + step), (a, 0), MIB / 2));
            list.barrier();
        }
        vec![list]
    });
}

#[test]
#[ignore = "needs a Vulkan device"]
fn tables_in_flight_are_kept_while_later_ones_outgrow_their_memory() {
    check(4 * MIB, |a, b| {
        let list = |round: u64| {
            let one = |i: u64| copy((a, (i + round * 7) * 32), (b, (round * 500 + i) * 32), 16);
            (0..500).map(one).collect()
        };
        (0..120).map(list).collect()
    });
}
