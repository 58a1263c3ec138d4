//! A timeline for a stream whose work restow never sees.

use std::ffi::c_void;

use restow_storage::StorageError;

use crate::driver::Raw;
use crate::stream::PER_THREAD;
use crate::{CudaDevice, CudaTimeline, require};

/// The default stream cannot be used while a stream that it would wait for is capturing.
const CUDA_ERROR_STREAM_CAPTURE_IMPLICIT: u32 = 906;

/// Marks how far a program has got on a stream that it launches on by itself. Unlike a
/// [`CudaStream`](crate::CudaStream) it takes no device memory, and dropping it never waits.
#[derive(Debug)]
pub struct CudaMarker {
    stream: Raw,
    timeline: CudaTimeline,
}

impl CudaMarker {
    /// A marker for the program's `CUstream`, which may be null for the default stream.
    ///
    /// # Safety
    /// It is a stream of the device's context, and outlives every call to [`mark`](Self::mark).
    ///
    /// # Errors
    /// [`StorageError::Invalid`] for the per-thread default stream.
    pub unsafe fn borrow(device: &CudaDevice, stream: *mut c_void) -> Result<Self, StorageError> {
        require(stream.addr() != PER_THREAD, "the per-thread default stream is not one stream")?;
        Ok(Self { stream: Raw(stream), timeline: CudaTimeline::new(device) })
    }

    /// The timeline that its marks raise.
    pub fn timeline(&self) -> &CudaTimeline {
        &self.timeline
    }

    /// Raises the timeline to `value` once the work now on the stream has finished. Never waits.
    ///
    /// # Errors
    /// [`StorageError::WouldBlock`] while the stream is capturing a graph, which is left unharmed.
    /// [`StorageError::Invalid`] for a value that would not raise the timeline, or the driver's failure.
    pub fn mark(&mut self, value: u64) -> Result<(), StorageError> {
        let is_later = self.timeline.submitted() < value && value < u64::MAX;
        require(is_later, "the mark would not raise the timeline")?;
        let (entered, mut capturing) = (self.timeline.device().context().enter()?, 0);
        // SAFETY: the stream is alive, and it writes one integer.
        let status = unsafe { (entered.driver().cuStreamIsCapturing)(self.stream, &mut capturing) };
        if capturing != 0 || status == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT {
            return Err(StorageError::WouldBlock);
        }
        entered.check("cuStreamIsCapturing", status)?;
        self.timeline.prepare(&entered)?;
        self.timeline.signal(&entered, self.stream, value)
    }
}
