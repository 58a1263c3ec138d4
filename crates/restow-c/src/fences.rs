//! Fences, which tell when all the work that any stream had at some moment has finished.
//!
//! A program may use its memory on streams that restow has never heard of. So freed memory goes to
//! another stream, or back to the driver, only after a fence that was set after the free has passed.
//!
//! Fences are numbered, and pass in order. A fence is normally one event for each context that can reach
//! the memory. That event would ruin a capture, so while [one may be under way](captures) a fence stays
//! requested, and a caller that cannot go on without it waits for the device in another way.

use std::time::Duration;

use restow::storage::{StorageError, Timeline};
use restow_cuda::{CudaDevice, CudaMarker, CudaTimeline};
use restow_watch::captures;

use crate::failure::Result;

/// A waiting caller looks again this often, since another thread may have freed what it needs.
const LOOK_AGAIN: Duration = Duration::from_millis(10);

struct Context {
    index: usize,
    device: CudaDevice,
    marker: CudaMarker,
}

#[derive(Default)]
pub(crate) struct Fences {
    contexts: Vec<Context>,
    /// Devices that may reach the memory, and whose context the process has not started yet.
    unstarted: Vec<usize>,
    /// The last number that was used, the last fence that was set, and the last that has passed.
    used: u64,
    set: u64,
    passed: u64,
    is_requested: bool,
    /// The last fence that a caller has given up waiting for.
    given_up: u64,
    /// Whether the driver has turned out to have no event for a whole context.
    lacks_events: bool,
}

impl Fences {
    /// Makes later fences cover the work of another device too.
    pub(crate) fn cover(&mut self, index: usize) {
        if self.contexts.iter().all(|it| it.index != index) && !self.unstarted.contains(&index) {
            self.unstarted.push(index);
        }
    }

    /// A covered device, if the process has started it.
    pub(crate) fn device(&mut self, index: usize) -> Result<Option<&CudaDevice>> {
        self.add_started_contexts()?;
        Ok(self.contexts.iter().find(|it| it.index == index).map(|it| &it.device))
    }

    /// The number of a fence that covers all work launched so far. The next poll sets that fence.
    pub(crate) fn request(&mut self) -> u64 {
        self.is_requested = true;
        self.used + 1
    }

    /// The number of the last fence that was requested.
    pub(crate) fn last(&self) -> u64 {
        if self.is_requested { self.used + 1 } else { self.set }
    }

    #[inline]
    pub(crate) fn is_requested(&self) -> bool {
        self.is_requested
    }

    #[inline]
    pub(crate) fn are_pending(&self) -> bool {
        self.is_requested || self.passed < self.set
    }

    /// Whether a wait that is only worth a short time should not be begun. Without events, it has no bound.
    #[inline]
    pub(crate) fn is_stalled(&self) -> bool {
        self.passed < self.given_up || self.lacks_events
    }

    /// False on a driver that has no event for a whole context. There a fence passes only by a wait.
    pub(crate) fn pass_without_a_wait(&self) -> bool {
        !self.lacks_events
    }

    /// Notes that a fence took too long to pass.
    pub(crate) fn give_up(&mut self, fence: u64) {
        self.given_up = fence;
    }

    /// Sets the requested fence if it can, and returns the last that has passed. Never waits.
    pub(crate) fn poll(&mut self) -> Result<u64> {
        if self.is_requested && !self.lacks_events && !captures::may_be_under_way() {
            self.add_started_contexts()?;
            match captures::while_none(|| self.record_events()) {
                Some(Ok(())) => (self.set, self.is_requested) = (self.used, false),
                None => {}
                Some(Err(StorageError::Unsupported(_))) => self.lacks_events = true,
                Some(Err(error)) => return Err(error.into()),
            }
        }
        if self.passed < self.set {
            let mut timelines = self.contexts.iter().map(|it| it.marker.timeline());
            self.passed = timelines
                .try_fold(self.set, |least, it| Ok::<_, StorageError>(least.min(it.reached()?)))?;
        }
        Ok(self.passed)
    }

    /// The wait for the oldest pending fence. The caller runs it with no lock held, and then calls
    /// [`finish`](Self::finish).
    pub(crate) fn next_wait(&mut self) -> Result<Wait> {
        if self.passed < self.set {
            let timelines = self.contexts.iter().map(|it| it.marker.timeline().clone());
            return Ok(Wait::ForEvents(timelines.collect(), self.passed + 1));
        }
        self.add_started_contexts()?;
        self.used += 1;
        (self.set, self.is_requested) = (self.used, false);
        Ok(Wait::ForDevices(self.contexts.iter().map(|it| it.device.clone()).collect(), self.set))
    }

    /// Takes in the outcome of a wait.
    pub(crate) fn finish(&mut self, wait: &Wait, has_succeeded: bool) {
        match *wait {
            Wait::ForEvents(..) => {}
            Wait::ForDevices(_, fence) if has_succeeded => {
                self.contexts.iter_mut().for_each(|it| it.marker.mark_finished(fence));
            }
            Wait::ForDevices(..) => (self.set, self.is_requested) = (self.passed, true),
        }
    }

    /// A failure uses up the number, since some contexts may have an event for it.
    fn record_events(&mut self) -> std::result::Result<(), StorageError> {
        self.used += 1;
        self.contexts.iter_mut().try_for_each(|it| it.marker.mark(self.used))
    }

    fn add_started_contexts(&mut self) -> Result {
        for row in (0..self.unstarted.len()).rev() {
            if let Some(device) = CudaDevice::open_if_started(self.unstarted[row])? {
                let mut marker = CudaMarker::for_all_streams(&device);
                marker.mark_finished(self.used);
                self.contexts.push(Context {
                    index: self.unstarted.swap_remove(row),
                    device,
                    marker,
                });
            }
        }
        Ok(())
    }
}

/// A wait for the fence with the given number.
pub(crate) enum Wait {
    ForEvents(Vec<CudaTimeline>, u64),
    ForDevices(Vec<CudaDevice>, u64),
}

impl Wait {
    /// It may return before the fence has passed.
    pub(crate) fn run(&self) -> Result {
        let waited = match self {
            Self::ForEvents(timelines, fence) => {
                timelines.iter().try_for_each(|timeline| timeline.wait(*fence, LOOK_AGAIN))
            }
            Self::ForDevices(devices, _) => {
                devices.iter().try_for_each(CudaDevice::wait_for_all_streams)
            }
        };
        match waited {
            Err(StorageError::TimedOut) => Ok(()),
            waited => Ok(waited?),
        }
    }
}
