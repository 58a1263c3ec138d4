//! Clears the device memory that kernels count in, before any stream uses it.

use restow_storage::StorageError;

use crate::context::{Entered, call};
use crate::driver::{CU_STREAM_NON_BLOCKING, Raw};

/// Writes zeros and waits. It uses a stream of its own, so that the wait is for nothing else.
///
/// # Safety
/// The range is device memory that nothing else uses.
pub(crate) unsafe fn clear(
    entered: &Entered<'_>,
    address: u64,
    size: usize,
) -> Result<(), StorageError> {
    let mut stream = Raw::NULL;
    // SAFETY: the caller vouches for the bytes, and the stream is used only between its creation and its end.
    unsafe {
        call!(entered, cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING))?;
        let cleared = call!(entered, cuMemsetD8Async(address, 0, size, stream))
            .and_then(|()| call!(entered, cuStreamSynchronize(stream)));
        cleared.and(call!(entered, cuStreamDestroy_v2(stream)))
    }
}
