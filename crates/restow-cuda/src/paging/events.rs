//! Events that are used again once nothing refers to them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use restow_storage::StorageError;

use crate::context::{Entered, call};
use crate::driver::{CU_EVENT_DISABLE_TIMING, NOT_READY, Raw};
use crate::{CudaDevice, lock};

#[derive(Debug)]
pub(super) struct Events {
    pub(super) device: CudaDevice,
    spare: Mutex<Vec<Raw>>,
}

/// The end of the work that a stream had at some moment. Clones are the same event.
#[derive(Clone, Debug)]
pub struct CudaEvent(Arc<Recorded>);

#[derive(Debug)]
struct Recorded {
    raw: Raw,
    has_passed: AtomicBool,
    home: Arc<Events>,
}

impl Events {
    pub(super) fn new(device: &CudaDevice) -> Arc<Self> {
        Arc::new(Self { device: device.clone(), spare: Mutex::default() })
    }

    /// An event after the work that is now on a stream. If the driver refuses the event, as it does for
    /// a stream of another context, this waits for that work instead.
    ///
    /// # Safety
    /// The stream exists, and is not capturing.
    pub(super) unsafe fn after(
        self: &Arc<Self>,
        entered: &Entered<'_>,
        stream: Raw,
    ) -> Result<CudaEvent, StorageError> {
        // SAFETY: the caller vouches for the stream, and nothing else refers to the event.
        let record = |raw| unsafe { call!(entered, cuEventRecord(raw, stream)) };
        // SAFETY: as above.
        self.record(entered, record).or_else(|_| unsafe { self.after_waiting(entered, stream) })
    }

    /// Waits for the work that is now on a stream, and returns an event that has passed.
    ///
    /// # Safety
    /// As [`after`](Self::after).
    pub(super) unsafe fn after_waiting(
        self: &Arc<Self>,
        entered: &Entered<'_>,
        stream: Raw,
    ) -> Result<CudaEvent, StorageError> {
        // SAFETY: the caller vouches for the stream.
        unsafe { call!(entered, cuStreamSynchronize(stream)) }?;
        let passed = Recorded { raw: Raw::NULL, has_passed: true.into(), home: self.clone() };
        Ok(CudaEvent(Arc::new(passed)))
    }

    /// A spare or new event, which `record` places after some work.
    pub(super) fn record(
        self: &Arc<Self>,
        entered: &Entered<'_>,
        record: impl FnOnce(Raw) -> Result<(), StorageError>,
    ) -> Result<CudaEvent, StorageError> {
        let mut raw = lock(&self.spare).pop().unwrap_or(Raw::NULL);
        if raw == Raw::NULL {
            // SAFETY: it writes one handle.
            unsafe { call!(entered, cuEventCreate(&mut raw, CU_EVENT_DISABLE_TIMING)) }?;
        }
        let event = Recorded { raw, has_passed: false.into(), home: self.clone() };
        record(raw).map(|()| CudaEvent(Arc::new(event)))
    }
}

impl CudaEvent {
    pub(super) fn has_passed(&self) -> Result<bool, StorageError> {
        if !self.0.has_passed.load(Relaxed) {
            let entered = self.0.home.device.context().enter()?;
            // SAFETY: the event is alive.
            match unsafe { (entered.driver().cuEventQuery)(self.0.raw) } {
                NOT_READY => return Ok(false),
                status => entered.check("cuEventQuery", status)?,
            }
            self.0.has_passed.store(true, Relaxed);
        }
        Ok(true)
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        lock(&self.home.spare).extend(Some(self.raw).filter(|&raw| raw != Raw::NULL));
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        let spare = std::mem::take(&mut *lock(&self.spare));
        self.device.context().give_back(|entered| {
            // SAFETY: nothing else names them, and the driver keeps a pending one until it finishes.
            spare.into_iter().try_for_each(|raw| unsafe { call!(entered, cuEventDestroy_v2(raw)) })
        });
    }
}
