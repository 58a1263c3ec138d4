//! How bytes cross between the device and the host, and the way that every stock runtime offers.

use std::ptr::NonNull;

use cubecl_common::bytes::Bytes;
use cubecl_environment::future::block_on;
use cubecl_runtime::server::{BufferBinding, CopyDescriptor};
use restow::storage::{StorageError, StorageRange};

use crate::host_pages::{HostPage, HostPages};
use crate::kernels;
use crate::stock::{Stock, slice, storage_error};

/// The most that is read or written at once. The stock runtime stages that much, and keeps it.
const TRANSFER_BYTES: u64 = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    ToHost,
    ToDevice,
}

/// A copy between two places of one size.
pub(crate) struct Crossing {
    pub(crate) device: BufferBinding,
    pub(crate) host: StorageRange,
    pub(crate) direction: Direction,
}

pub(crate) trait Link: Send {
    /// Host memory that this link can copy to and from.
    fn allocate(&self, size: u64) -> Result<HostPage, StorageError>;

    /// Puts copies in the stock runtime's queue, in their order. They may still run when it returns.
    ///
    /// # Safety
    /// No mapping conflicts with them, and none is made of their pages before [`settle`](Self::settle).
    unsafe fn carry(&self, host: &HostPages, crossings: &[Crossing]) -> Result<(), StorageError>;

    /// Waits until no copy touches a page, and the host can see what they wrote.
    fn settle(&self, page: &HostPage) -> Result<(), StorageError>;
}

/// The stock runtime's reads and writes. The host copies each byte, and is done when a call returns.
pub(crate) struct StockLink(pub(crate) Stock);

impl StockLink {
    fn read(&self, place: BufferBinding) -> Result<Bytes, StorageError> {
        let read = self.0.call(|server, stream| server.read(vec![as_bytes(place)], stream));
        Ok(block_on(read).map_err(storage_error)?.remove(0))
    }

    fn write(&self, place: BufferBinding, bytes: &[u8]) -> Result<(), StorageError> {
        let upload = vec![(as_bytes(place.clone()), Bytes::from_bytes_vec(bytes.to_vec()))];
        self.0.call(|server, stream| server.write(upload, stream));
        self.0.check(vec![place.clone()]).map_err(|error| {
            // The manager takes the range for unused again, so its next owner must find it clean.
            kernels::clear_failures(&self.0, place);
            storage_error(error)
        })
    }
}

impl Link for StockLink {
    fn allocate(&self, size: u64) -> Result<HostPage, StorageError> {
        let (mut bytes, size) = (Vec::new(), size.try_into().unwrap_or(usize::MAX));
        bytes.try_reserve_exact(size).map_err(|_| StorageError::OutOfMemory)?;
        bytes.resize(size, 0u8);
        // SAFETY: a vector's bytes stay in place when it moves, and nothing else uses this one.
        Ok(unsafe { HostPage::new(NonNull::from(&mut bytes[..]), Box::new(bytes)) })
    }

    unsafe fn carry(&self, host: &HostPages, crossings: &[Crossing]) -> Result<(), StorageError> {
        for Crossing { device, host: range, direction } in crossings {
            for start in (0..range.size).step_by(TRANSFER_BYTES as usize) {
                let size = TRANSFER_BYTES.min(range.size - start);
                let place = slice(device, start..start + size);
                let part = StorageRange::new(range.page, range.offset + start, size);
                // SAFETY: this link leaves no copy running.
                unsafe {
                    match direction {
                        Direction::ToHost => {
                            host.map_mut(part)?.copy_from_slice(&self.read(place)?)
                        }
                        Direction::ToDevice => self.write(place, &host.map(part)?)?,
                    }
                }
            }
        }
        Ok(())
    }

    fn settle(&self, _: &HostPage) -> Result<(), StorageError> {
        Ok(())
    }
}

fn as_bytes(place: BufferBinding) -> CopyDescriptor {
    let len = place.size_in_used() as usize;
    CopyDescriptor::new(place, [len].into(), [1].into(), 1)
}
