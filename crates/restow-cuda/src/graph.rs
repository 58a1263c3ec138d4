//! Work that is captured once, as a CUDA graph, and launched many times.

use std::ffi::{c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use restow_storage::StorageError;

use crate::CudaDevice;
use crate::context::call;
use crate::driver::Raw;

/// In this capture mode the driver refuses calls that a graph could not repeat, but only on the capturing
/// thread.
const CU_STREAM_CAPTURE_MODE_THREAD_LOCAL: c_uint = 1;

/// A graph from [`CudaStream::capture`](crate::CudaStream::capture), for
/// [`Work::run_graph`](crate::Work::run_graph). It may be dropped while it runs.
#[derive(Debug)]
pub struct CudaGraph {
    pub(crate) device: CudaDevice,
    pub(crate) executable: Raw,
}

impl CudaGraph {
    pub(crate) fn capture(
        device: &CudaDevice,
        stream: Raw,
        launch: impl FnOnce(*mut c_void) -> Result<(), StorageError>,
    ) -> Result<Self, StorageError> {
        device.context().alive()?;
        let (entered, mode) = (device.context().bind()?, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
        // SAFETY: the stream is alive.
        unsafe { call!(entered, cuStreamBeginCapture_v2(stream, mode)) }?;
        // A capture that a panic left open would make the driver refuse this thread for good.
        let launched = catch_unwind(AssertUnwindSafe(|| launch(stream.0)));

        let (mut graph, mut executable) = (Raw::NULL, Raw::NULL);
        // SAFETY: this thread began the capture, and it writes one handle.
        let mut made = unsafe { call!(entered, cuStreamEndCapture(stream, &mut graph)) };
        if made.is_ok() {
            // SAFETY: the graph is alive until it is destroyed, and its executable does not need it.
            unsafe {
                made = call!(entered, cuGraphInstantiateWithFlags(&mut executable, graph, 0));
                _ = call!(entered, cuGraphDestroy(graph));
            }
        }
        let made = made.map(|()| Self { device: device.clone(), executable });
        launched.unwrap_or_else(|panic| resume_unwind(panic)).and(made)
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: nothing else names it, and the driver keeps it until its launches have finished.
        self.device
            .context()
            .give_back(|entered| unsafe { call!(entered, cuGraphExecDestroy(self.executable)) });
    }
}
