//! Batches of copies and slides, laid out as in the Vulkan benchmark.
//!
//! Wall time runs from the call that submits, through its checks and tables, to the end of the wait.
//! The bytes that restow leaves are checked first.

use fastrand::Rng;
use restow::storage::{
    CopyList, CopyQueue, Memory, PageRequest, Storage, StorageCopy, StorageRange, Timeline,
};
use restow_cuda::{CudaDevice, CudaQueue, CudaStorage};
use restow_relocation::{Move, Relocation};

use crate::driver::{IN_STREAM_ORDER, Raw, check, function, synchronizer};
use crate::measure::{Result, header, median, timed};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// Each figure is the median of this many runs.
const RUNS: usize = 11;
/// The gap between regions, and the manager's padding.
const GAP: u64 = 256;
const PAGE: u64 = 2 * GIB + 32 * MIB;

struct Row {
    name: String,
    list: CopyList,
    /// Where the bytes end up, and the bytes that count.
    moves: Vec<StorageCopy>,
    payload: u64,
}

struct Lab<'a> {
    device: &'a CudaDevice,
    storage: CudaStorage,
    queue: CudaQueue,
    source: StorageRange,
    target: StorageRange,
    host: StorageRange,
}

pub(crate) fn run(device: &CudaDevice) -> Result {
    let mut storage = device.storage();
    let mut page = |size, memory| -> Result<_> {
        Ok(StorageRange::new(storage.allocate(&PageRequest::new(size, memory))?.id, 0, size))
    };
    let [source, target] = [page(PAGE, Memory::Device)?, page(PAGE, Memory::Device)?];
    let (scratch, host) = (page(8 * MIB, Memory::Device)?, page(PAGE, Memory::Readback)?);
    let mut lab = Lab { device, storage, queue: device.copy_queue()?, source, target, host };

    let columns = ["copies", "waves", "restow", "cuMemcpyAsync each", "cuMemcpyBatchAsync"];
    header("GB/s, in wall time", &columns);
    for row in lab.rows(scratch)? {
        lab.check(&row)?;
        let rate = |run: &mut dyn FnMut() -> Result| -> Result<String> {
            let seconds = (0..RUNS).map(|_| timed(&mut *run)).collect::<Result<Vec<_>>>()?;
            Ok(format!("{:.0}", row.payload as f64 / median(seconds) / 1e9))
        };
        let restow = rate(&mut || lab.run(&row.list))?;
        let each = rate(&mut lab.one_call_each(&row.list)?)?;
        // It came with CUDA 13.
        let batched =
            lab.one_call_a_wave(&row.list).map_or(Ok("-".into()), |mut run| rate(&mut run))?;
        println!("| {} | {} | {restow} | {each} | {batched} |", row.name, row.list.waves().count());
    }

    header("GB/s between the host and the device, in wall time", &["size", "up", "down"]);
    for size in [MIB, 16 * MIB, GIB] {
        let [host, device] = [host, target].map(|page| StorageRange { size, ..page });
        let mut rate = |source, target| -> Result<f64> {
            let list = CopyList::from_iter([StorageCopy { source, target }]);
            let seconds = (0..RUNS).map(|_| timed(|| lab.run(&list)));
            Ok(size as f64 / median(seconds.collect::<Result<Vec<_>>>()?) / 1e9)
        };
        println!(
            "| {} | {:.1} | {:.1} |",
            restow::Bytes(size),
            rate(host, device)?,
            rate(device, host)?
        );
    }
    Ok(())
}

impl Lab<'_> {
    fn run(&mut self, list: &CopyList) -> Result {
        let value = self.queue.submit(&self.storage, list, &[])?;
        Ok(self.queue.timeline().wait(value, std::time::Duration::from_secs(60))?)
    }

    /// Numbers the words of both pages, runs the list, and looks at every word of its targets.
    fn check(&mut self, row: &Row) -> Result {
        let mut words = self.storage.map_mut(self.host)?;
        (0u32..).zip(words.as_chunks_mut().0).for_each(|(index, word)| *word = index.to_le_bytes());
        drop(words);
        let fills =
            [self.source, self.target].map(|target| StorageCopy { source: self.host, target });
        self.run(&CopyList::from_iter(fills))?;
        self.run(&row.list)?;
        self.run(&CopyList::from_iter([StorageCopy { source: self.target, target: self.host }]))?;
        let bytes = self.storage.map(self.host)?;
        let arrived = |StorageCopy { source, target }: &StorageCopy| {
            let words = bytes[target.offset as usize..target.end() as usize].as_chunks().0;
            ((source.offset / 4) as u32..)
                .zip(words)
                .all(|(index, word)| *word == index.to_le_bytes())
        };
        if row.moves.iter().all(arrived) {
            Ok(())
        } else {
            Err(format!("{}: wrong bytes", row.name).into())
        }
    }

    /// The targets, sources and sizes of some copies.
    fn addresses(&self, copies: &[StorageCopy]) -> [Vec<u64>; 3] {
        let at = |range: StorageRange| self.storage.buffer(range.page).unwrap() + range.offset;
        let all = |field: &dyn Fn(&StorageCopy) -> u64| copies.iter().map(field).collect();
        [all(&|it| at(it.target)), all(&|it| at(it.source)), all(&|it| it.source.size)]
    }

    fn one_call_each(&self, list: &CopyList) -> Result<impl FnMut() -> Result + use<>> {
        let ([targets, sources, sizes], stream) = (self.addresses(list.copies()), self.queue.raw());
        // SAFETY: the type is that of cuda.h.
        let copy = unsafe { function!(self.device, cuMemcpyDtoDAsync_v2(u64, u64, u64, Raw)) }?;
        let synchronize = synchronizer(self.device, stream);
        Ok(move || {
            for nth in 0..sizes.len() {
                // SAFETY: the ranges lie in the lab's pages, and the stream is its queue's.
                check(unsafe { copy(targets[nth], sources[nth], sizes[nth], stream) });
            }
            synchronize();
            Ok(())
        })
    }

    fn one_call_a_wave(&self, list: &CopyList) -> Result<impl FnMut() -> Result + use<>> {
        type Words = *const u64;
        let waves: Vec<_> = list.waves().map(|wave| self.addresses(wave)).collect();
        // SAFETY: the type is that of cuda.h.
        let copy = unsafe {
            function!(
                self.device,
                cuMemcpyBatchAsync_v2(
                    Words,
                    Words,
                    Words,
                    usize,
                    *const [u32; 6],
                    Words,
                    usize,
                    Raw,
                )
            )
        }?;
        let stream = self.queue.raw();
        let synchronize = synchronizer(self.device, stream);
        Ok(move || {
            for wave in &waves {
                let ([targets, sources, sizes], count) =
                    (wave.each_ref().map(Vec::as_ptr), wave[0].len());
                // SAFETY: as for single copies. One set of attributes holds from the first copy on.
                check(unsafe {
                    copy(targets, sources, sizes, count, &IN_STREAM_ORDER, &0, 1, stream)
                });
            }
            synchronize();
            Ok(())
        })
    }

    fn rows(&self, scratch: StorageRange) -> Result<Vec<Row>> {
        let mut rng = Rng::with_seed(2);
        let mut mixed = |bytes: u64| {
            let (mut total, size) = (0, || (12.0 + 12.0 * rng.f64()).exp2() as u64);
            let within = std::iter::repeat_with(size).take_while(|size| {
                total += size;
                total <= bytes
            });
            within.collect::<Vec<_>>()
        };
        Ok(vec![
            self.batch("2 GiB", &[2 * GIB]),
            self.batch("mixed, 4 KiB to 16 MiB", &mixed(2 * GIB)),
            self.batch("1 MiB", &[MIB; 2048]),
            self.batch("64 KiB", &[64 * KIB; 8192]),
            self.batch("4 KiB", &[4 * KIB; 8192]),
            self.slide("1 GiB slid by 1 MiB", &[GIB], MIB, scratch)?,
            self.slide("1 GiB slid by 4 KiB", &[GIB], 4 * KIB, scratch)?,
            self.slide("1 GiB, mixed, closing gaps of 4 KiB", &mixed(GIB), 4 * KIB, scratch)?,
        ])
    }

    /// The regions lie in one order in the source, another in the target and a third in the list.
    fn batch(&self, name: &str, sizes: &[u64]) -> Row {
        let mut rng = Rng::with_seed(3);
        let [sources, targets] = [self.source, self.target].map(|page| {
            let mut order: Vec<_> = (0..sizes.len()).collect();
            rng.shuffle(&mut order);
            let (mut ranges, mut at) = (vec![page; sizes.len()], 0);
            for index in order {
                ranges[index] =
                    StorageRange::new(page.page, at, sizes[index].next_multiple_of(GAP));
                at = ranges[index].end() + GAP;
            }
            ranges
        });
        let pairs = sources.into_iter().zip(targets);
        let moves: Vec<_> = pairs.map(|(source, target)| StorageCopy { source, target }).collect();
        let (name, list) = (format!("{} × {name}", sizes.len()), moves.iter().copied().collect());
        Row { name, list, moves, payload: sizes.iter().sum() }
    }

    fn slide(&self, name: &str, sizes: &[u64], gap: u64, scratch: StorageRange) -> Result<Row> {
        let (mut from, mut to, mut moves) = (0, 0, Vec::new());
        for size in sizes.iter().map(|size| size.next_multiple_of(GAP)) {
            let [source, target] =
                [from + gap, to].map(|at| StorageRange::new(self.target.page, at, size));
            (from, to) = (source.end(), target.end());
            moves.push(StorageCopy { source, target });
        }
        let owned = (0..).zip(&moves).map(|(owner, it)| Move {
            owner,
            source: it.source,
            target: it.target,
        });
        let slide = Relocation::slide(owned.collect()).with_scratch(scratch);
        let list = slide.copy_list(self.storage.limits())?;
        Ok(Row { name: name.into(), list, moves, payload: sizes.iter().sum() })
    }
}
