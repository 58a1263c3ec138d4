//! A command buffer of the simulated device.

use alloc::sync::Arc;
use alloc::vec::Vec;

use super::Violation;
use super::footprint::Footprint;
use super::frame_jobs::FrameJob;
use super::memory::Pages;
use crate::lock::Lock;
use crate::packing::PackJob;
use crate::{CopyList, PageId, StorageCopy, StorageError, StorageRange};

#[derive(Clone, Debug)]
enum Command {
    Write(StorageRange, Vec<u8>),
    Expect(StorageRange, Vec<u8>),
    Read(StorageRange, PendingRead),
    Copy(StorageCopy),
    OnFrames(FrameJob),
    /// A job, and the sizes that the jobs of its submission have found.
    Job(PackJob, Arc<Lock<Vec<u64>>>),
}

/// A test's own work, for [`ReorderQueue::execute`](super::ReorderQueue::execute). Its commands run in
/// order, at any alignment, as a shader's would. Clone it to run it again, like a captured graph.
#[derive(Clone, Debug, Default)]
pub struct Commands(Vec<Command>);

impl Commands {
    /// No commands.
    pub fn new() -> Self {
        Self::default()
    }

    /// Writes `bytes` at `offset`.
    pub fn write(&mut self, page: PageId, offset: u64, bytes: impl Into<Vec<u8>>) {
        let bytes = bytes.into();
        self.0.push(Command::Write(StorageRange::new(page, offset, bytes.len() as u64), bytes));
    }

    /// Reads from `offset`, and reports [`Violation::WrongByte`] unless it finds `bytes`.
    pub fn expect(&mut self, page: PageId, offset: u64, bytes: impl Into<Vec<u8>>) {
        let bytes = bytes.into();
        self.0.push(Command::Expect(StorageRange::new(page, offset, bytes.len() as u64), bytes));
    }

    /// Reads a range, for the test to collect once the work has run.
    pub fn read(&mut self, range: StorageRange) -> PendingRead {
        let result = PendingRead(Arc::default());
        self.0.push(Command::Read(range, result.clone()));
        result
    }

    /// Copies between two disjoint ranges of one size.
    pub fn copy(&mut self, copy: StorageCopy) {
        self.0.push(Command::Copy(copy));
    }

    pub(super) fn of_frame_jobs(jobs: impl IntoIterator<Item = FrameJob>) -> Self {
        Self(jobs.into_iter().map(Command::OnFrames).collect())
    }

    pub(super) fn push_list(&mut self, list: &CopyList) {
        self.0.extend(list.copies().iter().copied().map(Command::Copy));
    }

    /// Adds checked jobs, and returns the list that gets their sizes as they run.
    pub(super) fn push_jobs(&mut self, jobs: &[PackJob]) -> Arc<Lock<Vec<u64>>> {
        let sizes = Arc::default();
        self.0.extend(jobs.iter().map(|&job| Command::Job(job, Arc::clone(&sizes))));
        sizes
    }

    /// The bytes touched, if they all exist.
    pub(super) fn footprint(&self, pages: &Pages) -> Result<Footprint, StorageError> {
        let (mut reads, mut writes) = (Vec::new(), Vec::new());
        for command in &self.0 {
            match *command {
                Command::Write(range, _) => writes.push(range),
                Command::Expect(range, _) | Command::Read(range, _) => reads.push(range),
                Command::Job(job, _) => {
                    let (source, target) = job.source_and_target();
                    reads.push(source);
                    writes.extend(target);
                }
                Command::OnFrames(ref job) => {
                    let (read, written) = job.touches();
                    reads.push(read);
                    writes.extend(written);
                }
                Command::Copy(StorageCopy { source, target }) => {
                    if source.size != target.size || source.overlaps(&target) {
                        return Err(StorageError::Invalid(
                            "a copy's ranges overlap or differ in size",
                        ));
                    }
                    reads.push(source);
                    writes.push(target);
                }
            }
        }
        for range in reads.iter().chain(&writes) {
            if range.end() > pages.get(range.page)?.size {
                return Err(StorageError::Invalid("a command leaves its page"));
            }
        }
        // Work through a view also touches the same bytes at every other address.
        for ranges in [&mut reads, &mut writes] {
            for range in ranges.clone() {
                ranges.extend(pages.ledger.behind(range)?);
            }
        }
        Ok(Footprint::new(reads, writes))
    }

    pub(super) fn run(self, pages: &mut Pages, mut report: impl FnMut(Violation)) {
        for command in self.0 {
            match command {
                Command::Write(range, bytes) => pages.write(range.page, range.offset, &bytes),
                Command::Copy(copy) => pages.copy(copy),
                Command::OnFrames(job) => job.run(pages),
                Command::Job(job, sizes) => sizes.lock().extend(pages.run_job(job)),
                Command::Read(range, result) => *result.0.lock() = Some(pages.read(range)),
                Command::Expect(range, bytes) => {
                    let held = pages.read(range);
                    if let Some(at) = crate::transfer::first_difference(&held, &bytes) {
                        let (index, expected, found) = (at as u64, bytes[at], held[at]);
                        report(Violation::WrongByte { range, index, expected, found });
                    }
                }
            }
        }
    }
}

/// The result of [`Commands::read`].
#[derive(Clone, Debug)]
pub struct PendingRead(Arc<Lock<Option<Vec<u8>>>>);

impl PendingRead {
    /// The bytes, if the read has run since they were last taken. Runs nothing.
    pub fn take(&self) -> Option<Vec<u8>> {
        self.0.lock().take()
    }
}
