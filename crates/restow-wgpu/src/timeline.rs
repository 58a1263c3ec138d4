//! Timelines, which wgpu lacks, made of its submission indices and work-done callbacks, and the
//! submissions that signal them.
//!
//! Invariant: `reached <= submitted`, and every signal between them is in `ahead`, in rising order.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use restow_storage::{StorageError, Timeline, Wait};

use crate::WgpuDevice;
use crate::native::Submission;

/// A counter that [`WgpuDevice::submit`] raises. Reading it polls the device, unless all that was
/// submitted is known to be finished. A wait for a value not yet submitted times out at once.
#[derive(Clone, Debug)]
pub struct WgpuTimeline {
    device: WgpuDevice,
    /// Apart from the device, since callbacks that the device owns hold it.
    counter: Arc<Counter>,
}

#[derive(Debug, Default)]
struct Counter {
    submitted: AtomicU64,
    reached: AtomicU64,
    /// Each signal's value, and the submission that it follows.
    ahead: Mutex<VecDeque<(u64, Submission)>>,
}

impl Counter {
    fn reached(&self) -> u64 {
        self.reached.load(Ordering::Acquire)
    }

    fn reach(&self, value: u64) {
        self.reached.fetch_max(value, Ordering::AcqRel);
    }
}

impl WgpuDevice {
    /// A new timeline at 0, for a stream to signal through [`submit`](Self::submit).
    pub fn timeline(&self) -> WgpuTimeline {
        WgpuTimeline { device: self.clone(), counter: Arc::default() }
    }

    /// Submits the runtime's own work, to run after `waits` and then signal `signal`. Does not wait
    /// for the device. wgpu has one queue, which runs in order, so the waits cost nothing.
    ///
    /// # Errors
    /// Nothing was submitted. [`StorageError::Invalid`] for another device's timeline, a wait on a
    /// value not yet submitted, or a signal that does not rise; [`StorageError::Driver`] with wgpu's
    /// words if it refuses a command buffer; or [`StorageError::DeviceLost`].
    pub fn submit(
        &self,
        commands: impl IntoIterator<Item = wgpu::CommandBuffer>,
        waits: &[Wait<WgpuTimeline>],
        signal: &Wait<WgpuTimeline>,
    ) -> Result<(), StorageError> {
        // The iterator is the runtime's code, and may call the manager. So it runs before any lock.
        let commands: Vec<_> = commands.into_iter().collect();
        for wait in waits {
            self.check_same(wait.timeline.device())?;
            if wait.value > wait.timeline.submitted() {
                return Err(StorageError::Invalid("a wait on a value that was never submitted"));
            }
        }
        self.check_same(signal.timeline.device())?;
        signal.timeline.signal_after(signal.value, || self.start(commands))
    }
}

impl WgpuTimeline {
    /// The highest value that submitted work signals. Never blocks.
    pub fn submitted(&self) -> u64 {
        self.counter.submitted.load(Ordering::Acquire)
    }

    pub(crate) fn device(&self) -> &WgpuDevice {
        &self.device
    }

    /// Calls `submit`, and signals `value` once its work has finished.
    fn signal_after(
        &self,
        value: u64,
        submit: impl FnOnce() -> Result<(), StorageError>,
    ) -> Result<(), StorageError> {
        // Held throughout, so that values rise in the order of their submissions.
        let mut ahead = self.counter.ahead.lock().unwrap_or_else(PoisonError::into_inner);
        if value <= self.submitted() {
            return Err(StorageError::Invalid("a signal does not raise its timeline"));
        }
        if value == u64::MAX {
            return Err(StorageError::Invalid("a signal of u64::MAX would pass for a GPU reset"));
        }
        submit()?;
        self.counter.submitted.store(value, Ordering::Release);
        let counter = self.counter.clone();
        match self.device.when_done(move || counter.reach(value)) {
            Some(submission) => ahead.push_back((value, submission)),
            None => self.counter.reach(value),
        }
        let passed = ahead.partition_point(|&(value, _)| value <= self.counter.reached());
        ahead.drain(..passed);
        Ok(())
    }
}

impl PartialEq for WgpuTimeline {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.counter, &other.counter)
    }
}

impl Eq for WgpuTimeline {}

impl Timeline for WgpuTimeline {
    fn reached(&self) -> Result<u64, StorageError> {
        if self.counter.reached() < self.submitted() {
            self.device.poll()?;
        }
        // Read first: wgpu also runs the callbacks of work that a loss cut short.
        let reached = self.counter.reached();
        self.device.check_alive().map(|()| reached)
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<(), StorageError> {
        let ahead = self.counter.ahead.lock().unwrap_or_else(PoisonError::into_inner);
        let signal = ahead.get(ahead.partition_point(|&(signalled, _)| signalled < value)).cloned();
        drop(ahead);
        let passed = self.counter.reached() >= value;
        self.device.check_alive()?;
        if !passed {
            let (signalled, submission) = signal.ok_or(StorageError::TimedOut)?;
            self.device.wait(&submission, timeout)?;
            // Another thread's poll may have taken the callback, and not yet run it.
            self.counter.reach(signalled);
        }
        Ok(())
    }
}
