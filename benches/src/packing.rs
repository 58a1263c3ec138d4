//! How fast a back end measures, packs and unpacks, for the benchmarks of CUDA and Vulkan.
//!
//! A run is one submission, with a job for each of many ranges of one size. The ranges together are far
//! larger than any cache. Wall time runs from the call that submits to the end of the wait.

use std::error::Error;
use std::time::{Duration, Instant};

use restow::Bytes;
use restow::storage::packing::{Contents, PackJob, bound};
use restow::storage::{
    CopyList, CopyQueue, MappingMut, Memory, PageRequest, Storage, StorageCopy, StorageRange,
    Timeline,
};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const MIB: u64 = 1 << 20;
/// The bytes of all ranges of a run.
const TOTAL: u64 = 2048 * MIB;
const SIZES: [u64; 6] = [2 * MIB, 8 * MIB, 16 * MIB, 32 * MIB, 128 * MIB, 512 * MIB];
/// The contents are a sample of this size, again and again.
const SAMPLE: u64 = 8 * MIB;
/// Each figure is the median of this many runs.
const RUNS: usize = 7;
const PATIENCE: Duration = Duration::from_secs(120);

struct Lab<'a, S: Storage> {
    storage: &'a mut S,
    queue: &'a mut dyn CopyQueue<S>,
    plain: StorageRange,
    packed: StorageRange,
    unpacked: StorageRange,
    upload: StorageRange,
    readback: StorageRange,
}

/// Prints a Markdown table, with every size divided by `scale`, which is a power of two up to 256.
///
/// # Errors
/// The back end's, or if it has no kernels, or bytes come back changed.
pub fn print_packing_speeds<S: Storage>(
    storage: &mut S,
    queue: &mut dyn CopyQueue<S>,
    scale: u64,
) -> Result {
    let mut page = |size: u64, memory| -> Result<_> {
        let page = storage.allocate(&PageRequest::new(size / scale, memory))?;
        Ok(StorageRange::new(page.id, 0, size / scale))
    };
    let (plain, unpacked) = (page(TOTAL, Memory::Device)?, page(TOTAL, Memory::Device)?);
    let packed = page(bound(TOTAL), Memory::Device)?;
    let (upload, readback) = (page(SAMPLE, Memory::Upload)?, page(SAMPLE, Memory::Readback)?);
    let mut lab = Lab { storage, queue, plain, packed, unpacked, upload, readback };

    let sizes = SIZES.map(|size| size / scale);
    let titles = sizes.map(|size| Bytes(size).to_string()).join(" | ");
    println!("GB/s of plain bytes, to measure / pack / unpack ranges of each size\n");
    println!("| contents | packs to | {titles} |\n|---|---|{}", "---|".repeat(sizes.len()));
    for contents in Contents::ALL {
        let mut sample = vec![0; upload.size as usize];
        contents.fill(1, &mut sample);
        lab.fill(plain, &sample)?;
        let (_, packed_size) = lab.run(&[PackJob::Measure { plain }])?;
        print!("| {contents:?} | {:.3} |", packed_size as f64 / plain.size as f64);
        for size in sizes {
            lab.fill(unpacked, &vec![1; sample.len()])?;
            print!(" {} |", lab.speeds(size)?.map(|speed| format!("{speed:.0}")).join(" / "));
            lab.check(&sample)?;
        }
        println!();
    }
    [plain, packed, unpacked, upload, readback].iter().for_each(|it| lab.storage.release(it.page));
    Ok(())
}

fn part(range: StorageRange, index: u64, size: u64) -> StorageRange {
    StorageRange::new(range.page, index * size, size)
}

impl<S: Storage> Lab<'_, S> {
    /// GB/s of measuring, packing and unpacking ranges of this size.
    fn speeds(&mut self, size: u64) -> Result<[f64; 3]> {
        let (mut jobs, mut speeds) = ([const { Vec::new() }; 3], [0.0; 3]);
        for index in 0..self.plain.size / size {
            let (plain, packed) =
                (part(self.plain, index, size), part(self.packed, index, bound(size)));
            jobs[0].push(PackJob::Measure { plain });
            jobs[1].push(PackJob::Pack { plain, packed });
            jobs[2].push(PackJob::Unpack { packed, plain: part(self.unpacked, index, size) });
        }
        for (jobs, speed) in jobs.iter().zip(&mut speeds) {
            let mut seconds =
                (0..RUNS).map(|_| Ok(self.run(jobs)?.0)).collect::<Result<Vec<_>>>()?;
            seconds.sort_by(f64::total_cmp);
            *speed = self.plain.size as f64 / seconds[RUNS / 2] / 1e9;
        }
        Ok(speeds)
    }

    /// The seconds that the jobs take, and the sum of their sizes.
    fn run(&mut self, jobs: &[PackJob]) -> Result<(f64, u64)> {
        let start = Instant::now();
        let submission = self.queue.submit_packing(self.storage, jobs, &[])?;
        self.queue.timeline().wait(submission.value, PATIENCE)?;
        let seconds = start.elapsed().as_secs_f64();
        Ok((seconds, submission.sizes.get()?.ok_or("the jobs have no sizes")?.iter().sum()))
    }

    fn copy(&mut self, list: &CopyList) -> Result {
        let end = self.queue.submit(self.storage, list, &[])?;
        Ok(self.queue.timeline().wait(end, PATIENCE)?)
    }

    fn fill(&mut self, range: StorageRange, sample: &[u8]) -> Result {
        let mut mapping = self.storage.map_mut(self.upload)?;
        mapping.write(0, sample);
        mapping.finish()?;
        let size = self.upload.size;
        let source = part(range, 0, size);
        self.copy(&CopyList::from_iter([StorageCopy { source: self.upload, target: source }]))?;
        let targets = (1..range.size / size).map(|index| part(range, index, size));
        self.copy(&targets.map(|target| StorageCopy { source, target }).collect())
    }

    /// Compares the first and the last sample of what was unpacked.
    fn check(&mut self, sample: &[u8]) -> Result {
        let target = self.readback;
        for index in [0, self.unpacked.size / target.size - 1] {
            let source = part(self.unpacked, index, target.size);
            self.copy(&CopyList::from_iter([StorageCopy { source, target }]))?;
            if *self.storage.map(target)? != *sample {
                return Err("unpacked bytes differ from those that were packed".into());
            }
        }
        Ok(())
    }
}
