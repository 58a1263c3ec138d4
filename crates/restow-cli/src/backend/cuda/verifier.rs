//! `--verify` on CUDA: a kernel fills and checks each allocation where it lies.
//!
//! Launches are put off and run in batches. They name addresses, not handles. That is sound because
//! [`Adapted`] runs the waiting ones to their end before any copy, mapping or release, and they run on
//! the stream of the copies, behind those already submitted.

use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use restow::storage::{Memory, PageRequest, Storage, StorageError, StorageRange, Timeline, Wait};
use restow_cuda::{CudaDevice, CudaStorage, CudaStream, CudaTimeline};
use restow_trace::{Pattern, Subject, Verifier, VerifyError};

use crate::backend::adapter::Adapted;

const THREADS: u32 = 256;
const TILE_BYTES: u32 = 16 << 10;
/// The most that one launch covers. A power of two, so that no piece straddles a [`Pattern::SPAN`].
const PIECE_BYTES: u64 = 1 << 30;
/// The most launches in a batch. Its wait then costs each of them next to nothing.
const BATCH_JOBS: usize = 512;
const VERDICT_BYTES: usize = 8;

type Handle = usize;
type LoadModule = unsafe extern "system" fn(*mut Handle, *const c_char) -> u32;
type GetFunction = unsafe extern "system" fn(*mut Handle, Handle, *const c_char) -> u32;
#[rustfmt::skip]
type Launch = unsafe extern "system" fn(
    Handle, u32, u32, u32, u32, u32, u32, u32, *mut c_void, *const *const Piece, *mut c_void,
) -> u32;

/// The kernel's parameter.
#[repr(C)]
struct Piece {
    words: u64,
    /// 0 to fill.
    verdict: u64,
    keys: [u32; 2],
    first_word: u32,
    bytes: u32,
    contents: u32,
}

struct Job {
    piece: Piece,
    pattern: Pattern,
    /// Where the piece starts in the allocation.
    start: u64,
}

struct Batch {
    jobs: Vec<Job>,
    verified_bytes: u64,
    /// The first failure, until the replay's next call can be told of it.
    failure: Option<VerifyError>,
    /// Pinned memory, with a verdict for each job.
    host: CudaStorage,
    verdicts: StorageRange,
    stream: CudaStream,
    end: Wait<CudaTimeline>,
    kernel: Handle,
    launch: Launch,
}

fn succeeded(function: &str, status: u32) -> Result<(), StorageError> {
    match status {
        0 => Ok(()),
        _ => Err(StorageError::Driver(format!("{function} gave error {status}"))),
    }
}

impl Batch {
    fn new(gpu: &CudaDevice, mut stream: CudaStream) -> Result<Self, StorageError> {
        let (mut host, size) = (gpu.storage(), (BATCH_JOBS * VERDICT_BYTES) as u64);
        let page = host.allocate(&PageRequest::new(size, Memory::Readback))?;
        let text = CString::new(include_str!("pattern.ptx")).expect("PTX is text");
        let (end, mut module, mut kernel) =
            (Wait { timeline: stream.timeline().clone(), value: 1 }, 0, 0);
        // SAFETY: the types are those of cuda.h, and the context is current. The module lasts as long
        // as the context.
        stream.submit(&[], &end, |_| unsafe {
            let load: LoadModule = gpu.function("cuModuleLoadData")?;
            succeeded("cuModuleLoadData", load(&mut module, text.as_ptr()))?;
            let get: GetFunction = gpu.function("cuModuleGetFunction")?;
            succeeded("cuModuleGetFunction", get(&mut kernel, module, c"restow_pattern".as_ptr()))
        })?;
        // SAFETY: the type is that of cuda.h.
        let launch = unsafe { gpu.function("cuLaunchKernel") }?;
        let (jobs, verdicts) = (Vec::new(), StorageRange::new(page.id, 0, size));
        Ok(Self {
            jobs,
            verified_bytes: 0,
            failure: None,
            host,
            verdicts,
            stream,
            end,
            kernel,
            launch,
        })
    }

    fn settle(&mut self) {
        if !self.jobs.is_empty() && self.failure.is_none() {
            self.failure = self.judge().err();
        }
        self.jobs.clear();
    }

    fn run(&mut self) -> Result<(), StorageError> {
        self.host.map_mut(self.verdicts)?.fill(0);
        self.end.value += 1;
        self.stream.submit(&[], &self.end, |work| {
            self.jobs.iter().try_for_each(|Job { piece, .. }| {
                let (blocks, parameter) = (piece.bytes.div_ceil(TILE_BYTES), &raw const *piece);
                let (launch, stream) = (self.launch, work.stream());
                // SAFETY: the manager resolved the piece, and no page is released while a job waits.
                succeeded("cuLaunchKernel", unsafe {
                    launch(
                        self.kernel,
                        blocks,
                        1,
                        1,
                        THREADS,
                        1,
                        1,
                        0,
                        stream,
                        &parameter,
                        null_mut(),
                    )
                })
            })
        })?;
        // To give up would free memory under running work.
        self.end.timeline.wait(self.end.value, Duration::MAX)
    }

    fn judge(&mut self) -> Result<(), VerifyError> {
        let verdicts = self.run().and_then(|()| self.host.map(self.verdicts));
        let verdicts = verdicts.map_err(restow::Error::from)?;
        for (job, verdict) in self.jobs.iter().zip(verdicts.chunks(VERDICT_BYTES)) {
            let [wrong_from_end, seen] =
                [0, 1].map(|nth| u32::from_le_bytes(verdict.as_chunks().0[nth]));
            if wrong_from_end > 0 {
                let offset = job.start + u64::from(job.piece.bytes.saturating_sub(wrong_from_end));
                return Err(VerifyError::WrongByte { pattern: job.pattern, offset });
            } else if job.piece.verdict != 0 && seen != job.piece.bytes {
                let silent =
                    StorageError::Driver("the checking kernel did not run to its end".into());
                return Err(restow::Error::from(silent).into());
            }
            self.verified_bytes += u64::from(seen);
        }
        Ok(())
    }
}

pub(super) struct KernelVerifier(Arc<Mutex<Batch>>);

impl KernelVerifier {
    /// A verifier for the manager that `storage` will be given to, whose copies are on `stream` too.
    pub(super) fn new(
        gpu: &CudaDevice,
        stream: CudaStream,
        storage: &mut Adapted<CudaStorage>,
    ) -> Result<Self, StorageError> {
        let batch = Arc::new(Mutex::new(Batch::new(gpu, stream)?));
        let waiting = Self(batch.clone());
        storage.settle_with(move || waiting.lock().settle());
        Ok(Self(batch))
    }

    fn lock(&self) -> MutexGuard<'_, Batch> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(
        &self,
        subject: &Subject<'_, Adapted<CudaStorage>>,
        checks: bool,
    ) -> Result<(), VerifyError> {
        // This may settle the batch, so it comes before the lock.
        let access = if checks { restow::Access::Read } else { restow::Access::Write };
        let place = subject.manager.resolve_for(subject.handle, access)?;
        let (mut batch, pattern) = (self.lock(), subject.pattern);
        let verdicts = batch.host.buffer(batch.verdicts.page).expect("the page is never released");
        for start in (0..place.size).step_by(PIECE_BYTES as usize) {
            let piece = Piece {
                words: place.buffer + place.offset + start,
                verdict: if checks {
                    verdicts + (batch.jobs.len() * VERDICT_BYTES) as u64
                } else {
                    0
                },
                keys: pattern.keys(start),
                first_word: (start / 4) as u32,
                bytes: (place.size - start).min(PIECE_BYTES) as u32,
                contents: pattern.contents() as u32,
            };
            batch.jobs.push(Job { piece, pattern, start });
            if batch.jobs.len() == BATCH_JOBS {
                batch.settle();
            }
        }
        batch.failure.take().map_or(Ok(()), Err)
    }
}

impl Verifier<Adapted<CudaStorage>> for KernelVerifier {
    fn fill(&mut self, subject: Subject<'_, Adapted<CudaStorage>>) -> Result<(), VerifyError> {
        self.add(&subject, false)
    }

    fn check(&mut self, subject: Subject<'_, Adapted<CudaStorage>>) -> Result<(), VerifyError> {
        self.add(&subject, true)
    }

    fn finish(&mut self) -> Result<u64, VerifyError> {
        let mut batch = self.lock();
        batch.settle();
        batch.failure.take().map_or(Ok(batch.verified_bytes), Err)
    }
}
