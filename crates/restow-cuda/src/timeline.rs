//! A counter made of events, since CUDA has no timeline semaphore.
//!
//! Each submission records one event, which stands for its value. They are all on one stream, so they
//! finish in order. The counter only ever takes the value of such an event, and so never passes what
//! was submitted.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use restow_storage::parts::{Drain, LastSeen};
use restow_storage::{StorageError, Timeline};

use crate::context::{Entered, call};
use crate::driver::{CU_EVENT_DISABLE_TIMING, NOT_READY, Raw};
use crate::{CudaDevice, lock, require};

/// The timeout of a wait whose caller has given none.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
/// The driver has no wait with a timeout, so a wait polls. It does so without a pause for this long,
/// as the driver's own waits do, since a sleep would add its length to a short copy.
const SPIN: Duration = Duration::from_millis(5);
const NAP: Duration = Duration::from_micros(50);
/// With this many events pending, a submission polls for a finished one before it makes another.
const EVENTS_BEFORE_POLLING: usize = 32;

/// How far a [`CudaStream`](crate::CudaStream) has got. Clones are the same counter.
#[derive(Clone, Debug)]
pub struct CudaTimeline(Arc<Counter>);

#[derive(Debug)]
struct Counter {
    device: CudaDevice,
    /// The value of the last event seen to have finished.
    seen: AtomicU64,
    /// The value of the last event recorded. Both change only under the lock.
    submitted: AtomicU64,
    events: Mutex<Events>,
}

#[derive(Debug, Default)]
struct Events {
    /// Recorded and not yet seen to finish, by rising value.
    pending: VecDeque<(u64, Raw)>,
    spare: Vec<Raw>,
}

impl CudaTimeline {
    pub(crate) fn new(device: &CudaDevice) -> Self {
        let (seen, submitted, events) = Default::default();
        let counter = Arc::new(Counter { device: device.clone(), seen, submitted, events });
        device.0.timelines.add(&counter);
        Self(counter)
    }

    pub(crate) fn submitted(&self) -> u64 {
        self.0.submitted.load(Ordering::Acquire)
    }

    /// Waits for all that was submitted. False if some of it may still be running.
    pub(crate) fn drain(&self, timeout: Duration) -> bool {
        let start = Instant::now();
        loop {
            match self.wait(self.submitted(), timeout.saturating_sub(start.elapsed())) {
                Ok(()) | Err(StorageError::DeviceLost) => return true,
                Err(_) if start.elapsed() >= timeout => return false,
                // If the driver refused the poll, the work may still be running.
                Err(_) => std::thread::sleep(NAP),
            }
        }
    }

    /// Obtains the event for the next [`signal`](Self::signal) now, so that a failure comes before any work is
    /// launched.
    pub(crate) fn prepare(&self, entered: &Entered<'_>) -> Result<(), StorageError> {
        let events = &mut *lock(&self.0.events);
        if events.spare.is_empty() && events.pending.len() >= EVENTS_BEFORE_POLLING {
            self.poll(entered, events)?;
        }
        if events.spare.is_empty() {
            let mut event = Raw::NULL;
            // SAFETY: it writes one handle.
            unsafe { call!(entered, cuEventCreate(&mut event, CU_EVENT_DISABLE_TIMING)) }?;
            events.spare.push(event);
        }
        Ok(())
    }

    /// Raises the counter to `value` once the work now on `stream` has finished.
    pub(crate) fn signal(
        &self,
        entered: &Entered<'_>,
        stream: Raw,
        value: u64,
    ) -> Result<(), StorageError> {
        // SAFETY: both are alive. Earlier waits on this event keep the work that it stood for then.
        self.signal_with(value, |event| unsafe { call!(entered, cuEventRecord(event, stream)) })
    }

    /// Raises the counter to `value` once the event that `record` is given has finished.
    pub(crate) fn signal_with(
        &self,
        value: u64,
        record: impl FnOnce(Raw) -> Result<(), StorageError>,
    ) -> Result<(), StorageError> {
        let events = &mut *lock(&self.0.events);
        let event = *events.spare.last().expect("each signal is prepared");
        record(event)?;
        events.spare.pop();
        events.pending.push_back((value, event));
        self.0.submitted.store(value, Ordering::Release);
        Ok(())
    }

    /// Raises the counter to `value` now, with no event.
    pub(crate) fn raise(&self, value: u64) {
        let events = &mut *lock(&self.0.events);
        while let Some((_, event)) = events.pending.pop_front_if(|&mut (at, _)| at <= value) {
            events.spare.push(event);
        }
        self.0.submitted.fetch_max(value, Ordering::Release);
        self.0.seen.fetch_max(value, Ordering::Release);
    }

    /// Makes later work on `stream` wait until the counter is at least `value`.
    pub(crate) fn hold_back(
        &self,
        entered: &Entered<'_>,
        stream: Raw,
        value: u64,
    ) -> Result<(), StorageError> {
        let events = lock(&self.0.events);
        require(value <= self.submitted(), "a wait is for a value that was never submitted")?;
        if value <= self.last_seen() {
            return Ok(());
        }
        let (_, event) = events.pending[events.pending.partition_point(|&(at, _)| at < value)];
        // SAFETY: both are alive, and the lock keeps the event from being recorded again meanwhile.
        unsafe { call!(entered, cuStreamWaitEvent(stream, event, 0)) }
    }

    pub(crate) fn device(&self) -> &CudaDevice {
        &self.0.device
    }

    fn poll(&self, entered: &Entered<'_>, events: &mut Events) -> Result<(), StorageError> {
        while let Some(&(value, event)) = events.pending.front() {
            // SAFETY: the event is alive.
            match unsafe { (entered.driver().cuEventQuery)(event) } {
                NOT_READY => break,
                status => entered.check("cuEventQuery", status)?,
            }
            events.pending.pop_front();
            events.spare.push(event);
            self.0.seen.store(value, Ordering::Release);
        }
        Ok(())
    }
}

impl Timeline for CudaTimeline {
    fn reached(&self) -> Result<u64, StorageError> {
        let context = self.0.device.context();
        context.alive()?;
        if self.last_seen() < self.submitted() {
            self.poll(&context.enter()?, &mut lock(&self.0.events))?;
        }
        Ok(self.last_seen())
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<(), StorageError> {
        let start = Instant::now();
        while self.last_seen() < value && self.reached()? < value {
            match start.elapsed() {
                waited if waited >= timeout => return Err(StorageError::TimedOut),
                waited if waited < SPIN => std::thread::yield_now(),
                _ => std::thread::sleep(NAP),
            }
        }
        self.0.device.context().alive()
    }
}

impl LastSeen for CudaTimeline {
    fn last_seen(&self) -> u64 {
        self.0.seen.load(Ordering::Acquire)
    }
}

impl PartialEq for CudaTimeline {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for CudaTimeline {}

impl Drop for Counter {
    fn drop(&mut self) {
        let Events { pending, spare } = std::mem::take(&mut *lock(&self.events));
        self.device.context().give_back(|entered| {
            let mut all = pending.into_iter().map(|(_, event)| event).chain(spare);
            // SAFETY: nothing else names them, and the driver keeps a pending one until it finishes.
            all.try_for_each(|event| unsafe { call!(entered, cuEventDestroy_v2(event)) })
        });
    }
}

impl Drain for Counter {
    fn drain(self: Arc<Self>, timeout: Duration) -> bool {
        CudaTimeline(self).drain(timeout)
    }
}
