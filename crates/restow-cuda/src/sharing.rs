//! Pieces that one process exports as file descriptors, and another maps.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use restow_storage::{PageId, StorageError, StorageRange};

use crate::context::call;
use crate::driver::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR as DESCRIPTOR;
use crate::frame::CudaFrame;
use crate::side::Side;
use crate::spans::{SharedSpans, Spans};
use crate::{CudaDevice, PeerAccess, SpanMap};

/// The name of the only span of an import.
const SPAN: PageId = PageId(0);

impl SpanMap {
    /// A file descriptor for the piece that starts at an address of a span. Takes about a millisecond.
    /// The piece's memory goes back to the driver only once the descriptor and its imports are gone.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] if no piece starts there, or the driver's.
    pub fn export(&self, piece: u64) -> Result<OwnedFd, StorageError> {
        let spans = self.0.read();
        let (entered, name, mut file) =
            (spans.device.context().enter()?, spans.name_at(piece)?, -1);
        // SAFETY: the lock keeps the piece alive. The driver writes a new descriptor, which is ours.
        unsafe {
            call!(entered, cuMemExportToShareableHandle(&mut file, name, DESCRIPTOR, 0))?;
            Ok(OwnedFd::from_raw_fd(file))
        }
    }
}

/// Pieces of another process, mapped end to end. Dropping it unmaps them, and does not wait for work.
#[derive(Debug)]
pub struct CudaImport {
    spans: SharedSpans,
    address: u64,
    /// The bytes that have pieces behind them so far.
    filled: u64,
}

impl CudaImport {
    /// Reserves addresses for pieces of `size` bytes in all.
    ///
    /// # Errors
    /// [`StorageError::Unsupported`] without virtual memory, or the driver's.
    pub fn new(device: &CudaDevice, size: u64) -> Result<Self, StorageError> {
        let unsupported = StorageError::Unsupported("an import without virtual memory");
        let mut spans = Spans::new(device, device.pieces(Side::Device).ok_or(unsupported)?);
        let address = spans.add_span(SPAN, size)?;
        Ok(Self { spans: SharedSpans::new(spans), address, filled: 0 })
    }

    /// Maps an [exported](SpanMap::export) piece of `size` bytes after the ones before it.
    ///
    /// # Errors
    /// [`StorageError::Invalid`] if the piece does not fit, or the driver's.
    pub fn append(&mut self, file: OwnedFd, size: u64) -> Result<(), StorageError> {
        let mut spans = self.spans.write();
        let (device, piece) = (spans.device.clone(), StorageRange::new(SPAN, self.filled, size));
        let (entered, file) = (device.context().enter()?, file.as_raw_fd() as isize);
        spans.add_piece_from(&entered, piece, |_| {
            let mut name = 0;
            // SAFETY: the descriptor is open until `append` returns, and the driver writes one name.
            unsafe { call!(entered, cuMemImportFromShareableHandle(&mut name, file, DESCRIPTOR)) }?;
            Ok(Some(CudaFrame::adopt(&device, name, size)))
        })?;
        self.filled = piece.end();
        Ok(())
    }

    /// Where the first piece starts.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The way to open the pieces to other devices.
    pub fn peer_access(&self) -> PeerAccess {
        PeerAccess(self.spans.clone())
    }
}

impl Drop for CudaImport {
    fn drop(&mut self) {
        self.spans.write().release(SPAN);
    }
}
