//! The device memory through which the blocks of a slide talk: the kernels' `Progress`.
//!
//! Each stream has its own. Freeing it would wait for the whole device, so that of a stream which is
//! gone is kept for the next.

use std::sync::{Arc, Mutex};

use restow_storage::StorageError;

use super::table::SLIDE_TILES;
use crate::context::{Context, Entered, call};
use crate::driver::Raw;
use crate::lock;
use crate::stream::CU_STREAM_NON_BLOCKING;

/// A word for the next tile, and one for each tile.
const BYTES: usize = 8 * (1 + SLIDE_TILES as usize);

#[derive(Clone, Copy, Debug)]
pub(super) struct Progress {
    pub(super) address: u64,
    /// No word in it is higher.
    pub(super) launches: u64,
}

#[derive(Debug)]
pub(super) struct SpareProgress {
    context: Arc<Context>,
    spare: Mutex<Vec<Progress>>,
}

impl SpareProgress {
    pub(super) fn new(context: Arc<Context>) -> Self {
        Self { context, spare: Mutex::default() }
    }

    pub(super) fn take(&self) -> Result<Progress, StorageError> {
        if let Some(progress) = lock(&self.spare).pop() {
            return Ok(progress);
        }
        let (entered, mut address) = (self.context.enter()?, 0);
        // SAFETY: it writes one address.
        unsafe { call!(entered, cuMemAlloc_v2(&mut address, BYTES)) }?;
        if let Err(error) = clear(&entered, address) {
            // SAFETY: nothing else knows the address.
            _ = unsafe { call!(entered, cuMemFree_v2(address)) };
            return Err(error);
        }
        Ok(Progress { address, launches: 0 })
    }

    /// Takes back one that no work uses any more.
    pub(super) fn put(&self, progress: Progress) {
        lock(&self.spare).push(progress);
    }
}

/// On a stream of its own, so that the wait is for nothing else.
fn clear(entered: &Entered<'_>, address: u64) -> Result<(), StorageError> {
    let mut stream = Raw::NULL;
    // SAFETY: the bytes are new, and the stream is used only between its creation and its end.
    unsafe {
        call!(entered, cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING))?;
        let cleared = call!(entered, cuMemsetD8Async(address, 0, BYTES, stream))
            .and_then(|()| call!(entered, cuStreamSynchronize(stream)));
        cleared.and(call!(entered, cuStreamDestroy_v2(stream)))
    }
}

impl Drop for SpareProgress {
    fn drop(&mut self) {
        for Progress { address, .. } in lock(&self.spare).drain(..) {
            // SAFETY: no work uses it.
            self.context.give_back(|entered| unsafe { call!(entered, cuMemFree_v2(address)) });
        }
    }
}
