//! How bytes cross between the device and the host, and the way that every stock runtime offers.

use std::ptr::NonNull;

use cubecl_common::bytes::Bytes;
use cubecl_environment::future::block_on;
use cubecl_runtime::server::{BufferBinding, CopyDescriptor};
use restow::Access;
use restow::storage::{ArenaLimits, PageId, StorageError, StorageRange};

use crate::host_pages::{HostPage, HostPages};
use crate::stock_server::{StockServer, slice, storage_error};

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

/// A place that a piece of work uses, and how.
pub(crate) type Claim<'a> = (&'a BufferBinding, Access);

/// The methods that have defaults matter only to a link whose copies outlast [`carry`](Self::carry).
pub(crate) trait Link: Send + Sync {
    /// Host memory that this link can copy to and from.
    fn allocate(&self, size: u64) -> Result<HostPage, StorageError>;

    /// Starts a copy. It comes after all earlier work on its bytes, and before all later work.
    ///
    /// # Safety
    /// No mapping conflicts with it, and none is made of its bytes before [`settle`](Self::settle).
    unsafe fn carry(
        &self,
        stock: &StockServer,
        pages: &HostPages,
        crossing: &Crossing,
    ) -> Result<(), StorageError>;

    /// Whether it pays to fetch and save ahead of need.
    fn runs_beside_kernels(&self) -> bool {
        false
    }

    /// Runs `make`, in which the stock runtime allocates one page on this thread.
    fn making_page(&self, make: &mut dyn FnMut()) {
        make();
    }

    /// Arenas of up to this size that it can copy to and from, if the device has any.
    fn arenas(&self, _: u64) -> Result<Option<Box<dyn Arenas>>, StorageError> {
        Ok(None)
    }

    /// Names all that one piece of work uses. It must be handed over before the next claim or copy.
    fn claim(&self, _: &StockServer, _: &mut dyn Iterator<Item = Claim<'_>>) {}

    /// Says that places which were claimed once may be used again at any time, without a claim.
    fn expect_unseen_work(&self) {}

    /// Waits until no copy touches these bytes of the host's, and it can see what they wrote.
    fn settle(&self, _: StorageRange) -> Result<(), StorageError> {
        Ok(())
    }

    /// Waits until a device page can be released.
    fn forget_on_device(&self, _: &BufferBinding) {}

    /// Waits until a host page can be released.
    fn forget_on_host(&self, _: PageId) {}

    /// Waits for all copies.
    fn finish(&self) -> Result<(), StorageError> {
        Ok(())
    }
}

/// Allocations of the stock runtime's that have memory only up to a size, which changes.
pub(crate) trait Arenas: Send {
    fn limits(&self) -> ArenaLimits;

    fn create(&mut self, stock: &StockServer) -> Result<BufferBinding, StorageError>;

    fn grow(&mut self, arena: &BufferBinding, pieces: &[u64]) -> Result<(), StorageError>;

    /// # Safety
    /// No unfinished work uses the bytes from `size` on.
    unsafe fn shrink(&mut self, arena: &BufferBinding, size: u64) -> Result<(), StorageError>;

    /// Takes back one that has shrunk to nothing.
    fn release(&mut self, arena: BufferBinding);
}

/// The stock runtime's reads and writes. The host copies each byte, and is done when a call returns.
pub(crate) struct StockLink;

impl Link for StockLink {
    fn allocate(&self, size: u64) -> Result<HostPage, StorageError> {
        let (mut bytes, size) = (Vec::new(), size.try_into().unwrap_or(usize::MAX));
        bytes.try_reserve_exact(size).map_err(|_| StorageError::OutOfMemory)?;
        bytes.resize(size, 0u8);
        // SAFETY: a vector's bytes stay in place when it moves, and nothing else uses this one.
        Ok(unsafe { HostPage::new(NonNull::from(&mut bytes[..]), Box::new(bytes)) })
    }

    unsafe fn carry(
        &self,
        stock: &StockServer,
        pages: &HostPages,
        Crossing { device, host, direction }: &Crossing,
    ) -> Result<(), StorageError> {
        for start in (0..host.size).step_by(TRANSFER_BYTES as usize) {
            let size = TRANSFER_BYTES.min(host.size - start);
            let place = slice(device, start..start + size);
            let part = StorageRange::new(host.page, host.offset + start, size);
            // SAFETY: this link leaves no copy running.
            unsafe {
                match direction {
                    Direction::ToHost => pages.map_mut(part)?.copy_from_slice(&read(stock, place)?),
                    Direction::ToDevice => write(stock, place, &pages.map(part)?)?,
                }
            }
        }
        Ok(())
    }
}

fn read(stock: &StockServer, place: BufferBinding) -> Result<Bytes, StorageError> {
    let read = stock.call(|server, stream| server.read(vec![as_bytes(place)], stream));
    Ok(block_on(read).map_err(storage_error)?.remove(0))
}

fn write(stock: &StockServer, place: BufferBinding, bytes: &[u8]) -> Result<(), StorageError> {
    let upload = vec![(as_bytes(place.clone()), Bytes::from_bytes_vec(bytes.to_vec()))];
    stock.call(|server, stream| server.write(upload, stream));
    stock.check(vec![place]).map_err(storage_error)
}

fn as_bytes(place: BufferBinding) -> CopyDescriptor {
    let len = place.size_in_used() as usize;
    CopyDescriptor::new(place, [len].into(), [1].into(), 1)
}
