//! `--verify` on a GPU: a compute shader fills and checks each allocation where it lies.
//!
//! To wait for the device at each event would cost more than the bytes do, so jobs are put off and
//! run in batches, in order. A job names a buffer and an offset, not a handle. That is sound because
//! [`Adapted`] runs the waiting jobs to their end before any copy, mapping or release, and the jobs
//! run on the queue of the copies, behind those already submitted.

#[cfg(test)]
mod tests;
pub(crate) mod vulkan;
#[cfg(feature = "wgpu")]
pub(crate) mod wgpu;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use restow::storage::{PageId, Storage, StorageError, StorageRange, Timeline, Wait};
use restow_trace::{Pattern, Subject, Verifier, VerifyError};

use crate::backend::adapter::Adapted;

/// The most jobs in a batch. A submission and its wait then cost each of them under a microsecond.
const BATCH_JOBS: usize = 512;
/// Keeps a batch far below the 2 s after which Windows resets a device.
const BATCH_BYTES: u64 = 2 << 30;
/// What one workgroup covers, as the shaders have it.
const GROUP_BYTES: u32 = 8 << 10;
/// The most that one job covers: 32,768 workgroups, of the 65,535 that every device allows.
const PIECE_BYTES: u64 = 256 << 20;
/// Each job's [`Verdict`] has a binding of its own, at an offset that suits every device.
const SLOT_BYTES: u64 = 256;

/// One piece of an allocation, to be filled or checked.
pub(crate) struct Job<B> {
    buffer: B,
    page: PageId,
    /// Where the piece starts in the buffer.
    offset: u64,
    bytes: u32,
    pattern: Pattern,
    /// Where the piece starts in the allocation.
    start: u64,
    checks: bool,
}

impl<B> Job<B> {
    /// What is bound: the piece, and the padding that completes its last word.
    fn range(&self) -> StorageRange {
        StorageRange::new(self.page, self.offset, self.bytes.next_multiple_of(4).into())
    }

    fn groups(&self) -> u32 {
        self.bytes.div_ceil(GROUP_BYTES)
    }

    /// The shaders' `Job`.
    fn parameters(&self) -> [[u8; 4]; 6] {
        let [a, b] = self.pattern.keys(self.start);
        [
            a,
            b,
            (self.start / 4) as u32,
            self.bytes,
            self.checks.into(),
            self.pattern.contents() as u32,
        ]
        .map(u32::to_le_bytes)
    }
}

/// The shaders' `Verdict`, which starts a slot.
pub(crate) struct Verdict {
    wrong_from_end: u32,
    seen: u32,
}

impl Verdict {
    const BYTES: usize = 8;

    fn all(slots: &[u8]) -> Vec<Self> {
        let read = |slot: &[u8]| {
            let word = |nth: usize| u32::from_le_bytes(slot.as_chunks().0[nth]);
            Self { wrong_from_end: word(0), seen: word(1) }
        };
        slots.chunks(SLOT_BYTES as usize).map(read).collect()
    }
}

/// Runs the shader on one graphics API.
pub(crate) trait Engine: Send + 'static {
    type Buffer: Clone + Send;

    /// Runs up to [`BATCH_JOBS`] jobs as if one after another, and returns only when none is running.
    ///
    /// # Safety
    /// Each job's range lies in its buffer, which is of this engine's device and stays alive.
    unsafe fn run(&mut self, jobs: &[Job<Self::Buffer>]) -> Result<Vec<Verdict>, StorageError>;
}

/// Never gives up, which would free memory under running work. A device that hangs is reset, and
/// the wait then ends with its loss.
fn await_end(signal: &Wait<impl Timeline>) -> Result<(), StorageError> {
    loop {
        match signal.timeline.wait(signal.value, Duration::from_secs(60)) {
            Err(StorageError::TimedOut) => {}
            ended => return ended,
        }
    }
}

struct Batch<E: Engine> {
    engine: E,
    jobs: Vec<Job<E::Buffer>>,
    bytes: u64,
    verified_bytes: u64,
    /// The first failure, until the replay's next call can be told of it.
    failure: Option<VerifyError>,
}

impl<E: Engine> Batch<E> {
    fn settle(&mut self) {
        if !self.jobs.is_empty() && self.failure.is_none() {
            self.failure = self.run().err();
        }
        self.jobs.clear();
        self.bytes = 0;
    }

    fn run(&mut self) -> Result<(), VerifyError> {
        // SAFETY: the manager resolved each range, and no page is released while a job waits.
        let verdicts = unsafe { self.engine.run(&self.jobs) }.map_err(restow::Error::from)?;
        for (job, verdict) in self.jobs.iter().zip(verdicts).filter(|(job, _)| job.checks) {
            if verdict.wrong_from_end > 0 {
                let offset =
                    job.start + u64::from(job.bytes.saturating_sub(verdict.wrong_from_end));
                return Err(VerifyError::WrongByte { pattern: job.pattern, offset });
            } else if verdict.seen != job.bytes {
                let silent =
                    StorageError::Driver("the checking shader did not run to its end".into());
                return Err(restow::Error::from(silent).into());
            }
            self.verified_bytes += u64::from(verdict.seen);
        }
        Ok(())
    }
}

pub(crate) struct ShaderVerifier<E: Engine> {
    batch: Arc<Mutex<Batch<E>>>,
    /// A power of two, so that no piece straddles a [`Pattern::SPAN`].
    piece_bytes: u64,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<E: Engine> ShaderVerifier<E> {
    /// A verifier for the manager that `storage` will be given to.
    pub(crate) fn new<S: Storage<Buffer = E::Buffer>>(engine: E, storage: &mut Adapted<S>) -> Self {
        let batch = Batch { engine, jobs: Vec::new(), bytes: 0, verified_bytes: 0, failure: None };
        let batch = Arc::new(Mutex::new(batch));
        let waiting = batch.clone();
        storage.settle_with(move || lock(&waiting).settle());
        Self { batch, piece_bytes: 1 << storage.limits.max_binding_size.min(PIECE_BYTES).ilog2() }
    }

    fn add<S: Storage<Buffer = E::Buffer>>(
        &self,
        subject: &Subject<'_, S>,
        checks: bool,
    ) -> Result<(), VerifyError> {
        // This may settle the batch, so it comes before the lock.
        let access = if checks { restow::Access::Read } else { restow::Access::Write };
        let place = subject.manager.resolve_for(subject.handle, access)?;
        let (mut batch, pattern) = (lock(&self.batch), subject.pattern);
        for start in (0..place.size).step_by(self.piece_bytes as usize) {
            let bytes = (place.size - start).min(self.piece_bytes) as u32;
            let (buffer, page, offset) = (place.buffer.clone(), place.page, place.offset + start);
            batch.jobs.push(Job { buffer, page, offset, bytes, pattern, start, checks });
            batch.bytes += u64::from(bytes);
            if batch.jobs.len() == BATCH_JOBS || batch.bytes >= BATCH_BYTES {
                batch.settle();
            }
        }
        batch.failure.take().map_or(Ok(()), Err)
    }
}

impl<E: Engine, S: Storage<Buffer = E::Buffer>> Verifier<Adapted<S>> for ShaderVerifier<E> {
    fn fill(&mut self, subject: Subject<'_, Adapted<S>>) -> Result<(), VerifyError> {
        self.add(&subject, false)
    }

    fn check(&mut self, subject: Subject<'_, Adapted<S>>) -> Result<(), VerifyError> {
        self.add(&subject, true)
    }

    fn finish(&mut self) -> Result<u64, VerifyError> {
        let mut batch = lock(&self.batch);
        batch.settle();
        batch.failure.take().map_or(Ok(batch.verified_bytes), Err)
    }
}
