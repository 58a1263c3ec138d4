//! The device memory that the kernels work with: the `Progress` through which the blocks of a slide
//! talk, and then the rows of a long wave. It is taken beforehand, since copies are most needed when no
//! memory is left, and its stream's order lets each launch use it in turn.
//!
//! Each stream has its own. Freeing it would wait for the whole device, so that of a stream which is
//! gone is kept for the next.

use std::sync::{Arc, Mutex};

use restow_storage::StorageError;

use super::table::{LONG_ROWS, Row, SLIDE_TILES};
use crate::context::{Context, Entered, call};
use crate::driver::Raw;
use crate::fill::clear;
use crate::lock;

/// A word for the next tile, and one for each tile.
const PROGRESS_BYTES: usize = 8 * (1 + SLIDE_TILES as usize);
const BYTES: usize = PROGRESS_BYTES + LONG_ROWS * size_of::<Row>();
/// Up to this size the driver takes a copy from ordinary memory along with the command. For a larger
/// one it may wait for the stream.
const MOST_UPLOAD: usize = 64 << 10;

#[derive(Clone, Copy, Debug)]
pub(super) struct Workspace {
    pub(super) address: u64,
    /// No word of the progress is higher.
    pub(super) launches: u64,
}

impl Workspace {
    /// Puts the rows where the stream's next launch finds them, and returns that address.
    pub(super) fn upload(
        &self,
        entered: &Entered<'_>,
        stream: Raw,
        rows: &[Row],
    ) -> Result<u64, StorageError> {
        assert!(rows.len() <= LONG_ROWS);
        let (address, bytes) = (self.address + PROGRESS_BYTES as u64, size_of_val(rows));
        for done in (0..bytes).step_by(MOST_UPLOAD) {
            let (target, size) = (address + done as u64, MOST_UPLOAD.min(bytes - done));
            // SAFETY: both ranges have that size, and the driver has read the rows when it returns.
            unsafe {
                let source = rows.as_ptr().byte_add(done).cast();
                call!(entered, cuMemcpyHtoDAsync_v2(target, source, size, stream))?;
            }
        }
        Ok(address)
    }
}

#[derive(Debug)]
pub(super) struct SpareWorkspaces {
    context: Arc<Context>,
    spare: Mutex<Vec<Workspace>>,
}

impl SpareWorkspaces {
    pub(super) fn new(context: Arc<Context>) -> Self {
        Self { context, spare: Mutex::default() }
    }

    pub(super) fn take(&self) -> Result<Workspace, StorageError> {
        if let Some(workspace) = lock(&self.spare).pop() {
            return Ok(workspace);
        }
        let (entered, mut address) = (self.context.enter()?, 0);
        // SAFETY: it writes one address.
        unsafe { call!(entered, cuMemAlloc_v2(&mut address, BYTES)) }?;
        // SAFETY: the bytes are new.
        if let Err(error) = unsafe { clear(&entered, address, PROGRESS_BYTES) } {
            // SAFETY: nothing else knows the address.
            _ = unsafe { call!(entered, cuMemFree_v2(address)) };
            return Err(error);
        }
        Ok(Workspace { address, launches: 0 })
    }

    /// Takes back one that no work uses any more.
    pub(super) fn put(&self, workspace: Workspace) {
        lock(&self.spare).push(workspace);
    }
}

impl Drop for SpareWorkspaces {
    fn drop(&mut self) {
        for Workspace { address, .. } in lock(&self.spare).drain(..) {
            // SAFETY: no work uses it.
            self.context.give_back(|entered| unsafe { call!(entered, cuMemFree_v2(address)) });
        }
    }
}
