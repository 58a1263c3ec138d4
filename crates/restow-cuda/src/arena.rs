//! An arena: a span whose pieces lie end to end from its start. A plain page in virtual memory is an
//! arena of one piece.
//!
//! The first `size` bytes are usable. A piece lies past them only if the driver refused to unmap it,
//! and the next change of size tries again.

use restow_storage::{PageId, StorageError, StorageRange};

use crate::context::Entered;
use crate::pieces::Pieces;
use crate::spans::Spans;
use crate::{CudaDevice, require};

/// The name of the only span in an arena's [`Spans`].
const SPAN: PageId = PageId(0);

#[derive(Debug)]
pub(crate) struct Arena {
    device: CudaDevice,
    spans: Spans,
    address: u64,
    max_size: u64,
    size: u64,
}

impl Arena {
    /// Reserves addresses, and no memory. `max_size` is a multiple of the pieces' unit.
    pub(crate) fn new(
        device: &CudaDevice,
        pieces: Pieces,
        max_size: u64,
    ) -> Result<Self, StorageError> {
        let mut spans = Spans::new(device, pieces);
        // The host maps pages of host memory, so it needs access to their pieces.
        spans.add_user(pieces.kind.location)?;
        let address = spans.add_span(SPAN, max_size)?;
        Ok(Self { device: device.clone(), spans, address, max_size, size: 0 })
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    /// Appends a piece of each size. After a failure the arena is as it was.
    pub(crate) fn grow(&mut self, sizes: &[u64]) -> Result<(), StorageError> {
        let grown = sizes.iter().fold(self.size, |sum, &size| sum.saturating_add(size));
        if grown > self.max_size {
            return Err(StorageError::BufferTooBig { size: grown, limit: self.max_size });
        }
        let device = self.device.clone();
        let entered = device.context().enter()?;
        self.remove_pieces_past_the_end(&entered)?;
        let added = sizes.iter().try_fold(self.size, |offset, &size| {
            let piece = StorageRange::new(SPAN, offset, size);
            self.spans.add_piece(&entered, piece).map(|()| piece.end())
        });
        self.size = added.inspect_err(|_| _ = self.remove_pieces_past_the_end(&entered))?;
        Ok(())
    }

    /// Returns the pieces from `size` on to the driver.
    pub(crate) fn shrink(&mut self, size: u64) -> Result<(), StorageError> {
        let kept_end = self.spans.last_piece_before(SPAN, size).map_or(0, |piece| piece.end());
        require(kept_end == size && size <= self.size, "no piece of the arena starts there")?;
        let device = self.device.clone();
        let entered = device.context().enter()?;
        // An unmapping cannot be undone, so the arena has shrunk even if the driver refuses a later piece.
        self.size = size;
        _ = self.remove_pieces_past_the_end(&entered);
        device.context().alive()
    }

    fn remove_pieces_past_the_end(&mut self, entered: &Entered<'_>) -> Result<(), StorageError> {
        while let Some(piece) = self.spans.last_piece_before(SPAN, self.max_size)
            && piece.offset >= self.size
        {
            self.spans.remove_piece(entered, piece)?;
        }
        Ok(())
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.spans.release(SPAN);
    }
}
