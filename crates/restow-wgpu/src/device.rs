//! The caller's device and queue, and the turning of wgpu's failures into typed errors.
//!
//! Invariant: every wgpu call that can fail runs in [`WgpuDevice::scoped`], or goes through [`Native`].

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use restow_storage::StorageError;
use wgpu::{ErrorFilter, wgt};

use crate::native::{Native, Submission};

/// The smallest block that wgpu's own allocator can be asked to carve buffers from.
const SMALLEST_BLOCK: u64 = 4 << 20;

/// wgpu waits under a lock that destroying a buffer needs, and a manager releases pages under its own
/// lock. So one long wait would hold up every thread, and it is cut into waits of this length.
const LONGEST_WAIT: Duration = Duration::from_millis(1);

/// A wgpu device with its queue. Clones are the same device.
///
/// It sets none of the device's callbacks. Any of its calls may run those that the caller has
/// set, which therefore must not call into restow.
#[derive(Clone)]
pub struct WgpuDevice(Arc<Parts>);

struct Parts {
    device: wgpu::Device,
    queue: wgpu::Queue,
    native: Native,
}

impl WgpuDevice {
    /// Hints that make the blocks of wgpu's own allocator as small as they can be.
    ///
    /// restow's figures for device memory are right with any hints, since its pages do not come from
    /// those blocks. Read-back pages do, and so does the staging that wgpu itself uses for uploads.
    pub const MEMORY_HINTS: wgpu::MemoryHints = wgpu::MemoryHints::Manual {
        suballocated_device_memory_block_size: SMALLEST_BLOCK..SMALLEST_BLOCK,
    };

    /// Shares the caller's device and queue. It needs no feature and no limit beyond the defaults.
    ///
    /// # Errors
    /// [`StorageError::Unsupported`] for a device that is not one of wgpu's native ones, and
    /// [`StorageError::Invalid`] if the queue is another device's.
    pub fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self, StorageError> {
        let native = Native::new(device, queue)?;
        Ok(Self(Arc::new(Parts { device: device.clone(), queue: queue.clone(), native })))
    }

    /// The wgpu device.
    pub fn raw(&self) -> &wgpu::Device {
        &self.0.device
    }

    /// The wgpu queue. Work submitted straight to it is in order with restow's, but signals no timeline.
    pub fn raw_queue(&self) -> &wgpu::Queue {
        &self.0.queue
    }

    /// Puts work on the queue. Fails only if it will never run, or the device is lost.
    pub(crate) fn start(&self, commands: Vec<wgpu::CommandBuffer>) -> Result<(), StorageError> {
        let mut started = Ok(());
        let caught = self.scoped(|| started = self.0.native.submit(&self.0.queue, commands));
        match caught {
            Err(StorageError::DeviceLost) => Err(StorageError::DeviceLost),
            // wgpu can fail after the work is on its way, in its upkeep or in a deferred mapping.
            // An error would tell the manager that the work never runs.
            _ if started.is_ok() => Ok(()),
            _ => caught.and(started),
        }
    }

    /// Runs wgpu calls, catching the errors that would otherwise go to its handler, or panic.
    pub(crate) fn scoped<T>(&self, calls: impl FnOnce() -> T) -> Result<T, StorageError> {
        self.check_alive()?;
        let [validation, internal, memory] =
            [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory]
                .map(|filter| self.0.device.push_error_scope(filter));
        let result = calls();
        // Innermost first. A lack of memory also makes later calls invalid, so it is the cause.
        let errors = [memory, internal, validation].map(|scope| pollster::block_on(scope.pop()));
        self.check_alive()?;
        match errors.into_iter().flatten().next() {
            None => Ok(result),
            Some(wgpu::Error::OutOfMemory { .. }) => Err(StorageError::OutOfMemory),
            Some(error) => Err(StorageError::Driver(error.to_string())),
        }
    }

    /// Runs the callbacks of finished work, without blocking.
    pub(crate) fn poll(&self) -> Result<(), StorageError> {
        self.maintain(wgt::PollType::Poll)
    }

    /// Blocks until all work so far has finished, however much other threads submit meanwhile.
    pub(crate) fn wait_for_work_so_far(&self, timeout: Duration) -> Result<(), StorageError> {
        self.when_done(|| ()).map_or_else(|| self.poll(), |last| self.wait(&last, timeout))
    }

    /// Blocks until a submission has finished.
    pub(crate) fn wait(
        &self,
        submission: &Submission,
        timeout: Duration,
    ) -> Result<(), StorageError> {
        let start = Instant::now();
        loop {
            let left = timeout.saturating_sub(start.elapsed());
            let (submission_index, timeout) =
                (Some(submission.clone()), Some(left.min(LONGEST_WAIT)));
            match self.maintain(wgt::PollType::Wait { submission_index, timeout }) {
                Err(StorageError::TimedOut) if left > LONGEST_WAIT => {}
                ended => return ended,
            }
        }
    }

    /// As [`Native::when_done`].
    pub(crate) fn when_done(&self, done: impl FnOnce() + Send + 'static) -> Option<Submission> {
        self.0.native.when_done(done)
    }

    /// Asks the driver too, so call it after learning that work has ended and before relying on that.
    pub(crate) fn check_alive(&self) -> Result<(), StorageError> {
        if self.0.native.is_lost() { Err(StorageError::DeviceLost) } else { Ok(()) }
    }

    pub(crate) fn check_same(&self, other: &Self) -> Result<(), StorageError> {
        if self.0.native.is_same(&other.0.native) {
            Ok(())
        } else {
            Err(StorageError::Invalid("a storage or timeline belongs to another device"))
        }
    }

    fn maintain(&self, how: wgt::PollType<Submission>) -> Result<(), StorageError> {
        self.check_alive()?;
        let polled = self.0.native.poll(how);
        self.check_alive().and(polled)
    }
}

impl fmt::Debug for WgpuDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WgpuDevice").finish_non_exhaustive()
    }
}
