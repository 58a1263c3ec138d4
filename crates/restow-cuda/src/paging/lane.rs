//! A stream of the pager's own.

use std::sync::Arc;

use restow_storage::StorageError;

use super::events::{CudaEvent, Events};
use crate::CudaDevice;
use crate::context::{Entered, call};
use crate::driver::{CU_STREAM_NON_BLOCKING, Raw};

/// The driver takes this for its highest priority. A fingerprint then runs as soon as one of the
/// program's blocks ends, rather than after the program's whole queue.
const HIGHEST_PRIORITY: i32 = i32::MIN;

#[derive(Debug)]
pub(super) struct Lane {
    device: CudaDevice,
    stream: Raw,
    events: Arc<Events>,
}

impl Lane {
    pub(super) fn new(device: &CudaDevice, events: &Arc<Events>) -> Result<Self, StorageError> {
        let (entered, mut stream, flags) =
            (device.context().enter()?, Raw::NULL, CU_STREAM_NON_BLOCKING);
        // SAFETY: it writes one handle.
        unsafe {
            call!(entered, cuStreamCreateWithPriority(&mut stream, flags, HIGHEST_PRIORITY))
        }?;
        Ok(Self { device: device.clone(), stream, events: events.clone() })
    }

    /// Puts work on the stream, and returns an event after it. After a failure none of it is running.
    pub(super) fn run(
        &self,
        work: impl FnOnce(&Entered<'_>, Raw) -> Result<(), StorageError>,
    ) -> Result<CudaEvent, StorageError> {
        let entered = self.device.context().enter()?;
        // SAFETY: the stream lives as long as the lane, and never captures.
        let end = work(&entered, self.stream)
            .and_then(|()| unsafe { self.events.after(&entered, self.stream) });
        // SAFETY: as above.
        end.map_err(|error| match unsafe { call!(entered, cuStreamSynchronize(self.stream)) } {
            Ok(()) => error,
            Err(_) => entered.abandon(),
        })
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // SAFETY: nothing else names the stream.
        self.device.context().give_back(|entered| unsafe {
            _ = call!(entered, cuStreamSynchronize(self.stream));
            call!(entered, cuStreamDestroy_v2(self.stream))
        });
    }
}
