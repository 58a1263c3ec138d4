//! The kernels against the host's own copies, on lists larger than one launch holds.

use restow::storage::{CopyList, CopyQueue, Memory, Storage, StorageCopy, StorageRange};
use restow_cuda::{CudaDevice, CudaQueue, CudaStorage};
use restow_relocation::{Move, Relocation};
use restow_tests::{Rng, pattern};

use crate::rig::{Gate, MIB, one_copy, page, part, point, run};

/// A device page, and what it should hold.
struct Bench {
    storage: CudaStorage,
    queue: CudaQueue,
    page: StorageRange,
    host: StorageRange,
    expected: Vec<u8>,
    device: CudaDevice,
}

impl Bench {
    fn new(size: u64) -> Self {
        let device = CudaDevice::open(0).unwrap();
        let (mut storage, mut queue) = (device.storage(), device.copy_queue().unwrap());
        let [page, host] =
            [Memory::Device, Memory::Readback].map(|it| page(&mut storage, size, it));
        let expected = pattern(1, size);
        storage.map_mut(host).unwrap().copy_from_slice(&expected);
        run(&storage, &mut queue, &one_copy(host, page)).unwrap();
        Self { storage, queue, page, host, expected, device }
    }

    fn expect(&mut self, list: &CopyList) {
        for StorageCopy { source, target } in list.copies() {
            let bytes = source.offset as usize..source.end() as usize;
            self.expected.copy_within(bytes, target.offset as usize);
        }
    }

    #[track_caller]
    fn check(&mut self, list: &CopyList) {
        self.expect(list);
        run(&self.storage, &mut self.queue, list).unwrap();
        run(&self.storage, &mut self.queue, &one_copy(self.page, self.host)).unwrap();
        assert!(*self.storage.map(self.host).unwrap() == self.expected, "the bytes differ");
    }

    /// Closes each gap before a block of each size, with the end of the page as scratch.
    #[track_caller]
    fn slide(&mut self, gaps_and_sizes: impl IntoIterator<Item = (u64, u64)>, scratch: u64) {
        let (mut from, mut to, mut moves) = (0, 0, Vec::new());
        for (owner, (gap, size)) in (0..).zip(gaps_and_sizes) {
            let [source, target] = [from + gap, to].map(|at| part(self.page, at, size));
            (from, to) = (source.end(), target.end());
            moves.push(Move { owner, source, target });
        }
        let scratch = part(self.page, self.page.size - scratch, scratch);
        let slide = Relocation::slide(moves).with_scratch(scratch);
        self.check(&slide.copy_list(self.storage.limits()).unwrap());
    }
}

#[test]
fn a_wave_of_any_length_moves_each_region_at_any_size_and_alignment() {
    let (mut bench, rng) = (Bench::new(80 * MIB), &mut Rng::new(1));
    // Around what a launch carries itself, and past what it can have at all.
    for count in [168, 169, 1000, 20_000] {
        let slot = (40 * MIB / count) & !255;
        let copies = (0..count).map(|n| {
            let (size, unit) = (1 + rng.below(slot - 64), rng.pick(&[1, 16, 16]));
            let [source, target] = [2 * n, 2 * n + 1]
                .map(|nth| part(bench.page, nth * slot + rng.below(64) / unit * unit, size));
            StorageCopy { source, target }
        });
        bench.check(&copies.collect());
    }
}

#[test]
fn long_waves_queue_up_behind_running_work_and_each_keeps_its_own_regions() {
    let mut bench = Bench::new(6 * MIB);
    let mut stream = bench.device.stream().unwrap();
    let lists = [0, 1, 2].map(|nth| {
        let slot = |n: u64, nth: u64| part(bench.page, (4 * n + nth) * 128, 128);
        (0..8192).map(|n| StorageCopy { source: slot(n, nth + 1), target: slot(n, nth) }).collect()
    });
    let gate = Gate::close(&bench.device, &mut stream, 1);
    for list in &lists {
        bench.queue.submit(&bench.storage, list, &[point(&stream, 1)]).unwrap();
        bench.expect(list);
    }
    gate.open();
    bench.check(&CopyList::new());
}

#[test]
fn a_slide_longer_than_one_launch_keeps_its_bytes_at_any_distance() {
    let mut bench = Bench::new(288 * MIB);
    for distance in [16, 32 << 10, MIB + 256, 9 * MIB] {
        bench.slide([(distance, 270 * MIB + 48)], 8 * MIB);
    }
}

#[test]
fn slides_of_many_blocks_keep_their_bytes() {
    let (mut bench, rng) = (Bench::new(48 * MIB), &mut Rng::new(2));
    for round in 0..24 {
        // A unit of 4 is no whole vector, and so runs as waves.
        let (unit, largest) = ([256, 16, 4][round % 3], rng.pick(&[512, 8 << 10, 64 << 10]));
        let blocks = (0..600).map(|_| [8 << 10, largest].map(|most| rng.size(most)));
        let blocks = blocks.map(|pair| pair.map(|bytes| bytes.next_multiple_of(unit)).into());
        bench.slide(blocks.collect::<Vec<_>>(), [64 << 10, MIB][round % 2]);
    }
}
