//! A timeline for work that restow never sees: that of one of the program's streams, or of them all.

use std::ffi::c_void;

use restow_storage::StorageError;

use crate::context::{Entered, call};
use crate::driver::Raw;
use crate::stream::PER_THREAD;
use crate::{CudaDevice, CudaTimeline, require};

const CUDA_ERROR_NOT_SUPPORTED: u32 = 801;
/// The default stream cannot be used while a stream that it would wait for is capturing.
const CUDA_ERROR_STREAM_CAPTURE_IMPLICIT: u32 = 906;

/// Marks how far a program has got with work that it launches by itself. Unlike a
/// [`CudaStream`](crate::CudaStream) it takes no device memory, and dropping it never waits.
#[derive(Debug)]
pub struct CudaMarker {
    /// `None` stands for every stream of the context.
    stream: Option<Raw>,
    timeline: CudaTimeline,
}

impl CudaMarker {
    /// A marker for the program's `CUstream`, which may be null for the default stream.
    ///
    /// # Safety
    /// It is a stream of the device, and outlives every call to [`mark`](Self::mark).
    ///
    /// # Errors
    /// [`StorageError::Invalid`] for the per-thread default stream.
    pub unsafe fn borrow(device: &CudaDevice, stream: *mut c_void) -> Result<Self, StorageError> {
        require(stream.addr() != PER_THREAD, "the per-thread default stream is not one stream")?;
        Ok(Self { stream: Some(Raw(stream)), timeline: CudaTimeline::new(device) })
    }

    /// A marker for every stream of the device's context and of its green contexts, whoever made them.
    ///
    /// The driver ruins any capture that is under way when this marker [marks](Self::mark), and has no
    /// call that tells whether there is one. The caller must know that by other means.
    pub fn for_all_streams(device: &CudaDevice) -> Self {
        Self { stream: None, timeline: CudaTimeline::new(device) }
    }

    /// The timeline that its marks raise.
    pub fn timeline(&self) -> &CudaTimeline {
        &self.timeline
    }

    /// Raises the timeline to `value` once the work launched so far has finished. Never waits.
    ///
    /// # Errors
    /// - [`StorageError::WouldBlock`] while a borrowed stream is capturing. The capture is unharmed.
    /// - [`StorageError::Unsupported`] for a borrowed stream of a green context, or for all streams on
    ///   a driver before CUDA 12.5.
    /// - [`StorageError::Invalid`] for a value that would not raise the timeline, or the driver's failure.
    pub fn mark(&mut self, value: u64) -> Result<(), StorageError> {
        let is_later = self.timeline.submitted() < value && value < u64::MAX;
        require(is_later, "the mark would not raise the timeline")?;
        let context = self.timeline.device().context();
        let entered = context.enter()?;
        self.timeline.prepare(&entered)?;
        self.timeline.signal_with(value, |event| match self.stream {
            Some(stream) => record_on_stream(&entered, context.raw, stream, event),
            None => record_on_context(&entered, context.raw, event),
        })
    }

    /// Raises the timeline to `value` now, for a caller that knows by other means that the work has
    /// finished. A lower value changes nothing.
    pub fn mark_finished(&mut self, value: u64) {
        self.timeline.raise(value);
    }
}

pub(crate) fn record_on_context(
    entered: &Entered<'_>,
    context: Raw,
    event: Raw,
) -> Result<(), StorageError> {
    // SAFETY: both are alive, and the event was made in that context.
    match entered.driver().cuCtxRecordEvent.map(|record| unsafe { record(context, event) }) {
        None | Some(CUDA_ERROR_NOT_SUPPORTED) => {
            Err(StorageError::Unsupported("marking all streams at once"))
        }
        Some(status) => entered.check("cuCtxRecordEvent", status),
    }
}

fn record_on_stream(
    entered: &Entered<'_>,
    context: Raw,
    stream: Raw,
    event: Raw,
) -> Result<(), StorageError> {
    let mut owner = Raw::NULL;
    refuse_if_capturing(entered, stream)?;
    // SAFETY: the marker's maker vouched for the stream, and it writes one handle.
    unsafe { call!(entered, cuStreamGetCtx(stream, &mut owner)) }?;
    if owner != context {
        // An event must belong to its stream's own context, which may be destroyed before the event.
        return Err(StorageError::Unsupported("marking a stream of another context"));
    }
    // SAFETY: as above, and the event is alive.
    unsafe { call!(entered, cuEventRecord(event, stream)) }?;
    // Another thread may have begun a capture since the first check. Recording the event has not
    // harmed that capture, but polling the event would, so the mark is given up.
    refuse_if_capturing(entered, stream)
}

fn refuse_if_capturing(entered: &Entered<'_>, stream: Raw) -> Result<(), StorageError> {
    let mut capturing = 0;
    // SAFETY: the marker's maker vouched for the stream, and it writes one integer.
    let status = unsafe { (entered.driver().cuStreamIsCapturing)(stream, &mut capturing) };
    if capturing != 0 || status == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT {
        return Err(StorageError::WouldBlock);
    }
    entered.check("cuStreamIsCapturing", status)
}
