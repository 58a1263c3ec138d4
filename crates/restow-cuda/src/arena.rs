//! A range of addresses, with pieces of memory mapped end to end from its start.
//!
//! The first `size` bytes are usable. A piece lies past them only if the driver refused to unmap it,
//! and the next change tries again.

use restow_storage::StorageError;

use crate::context::{Entered, call};
use crate::driver::{Access, Location, PieceKind};
use crate::side::Pieces;
use crate::{CudaDevice, require};

#[derive(Debug)]
pub(crate) struct Arena {
    device: CudaDevice,
    kind: Pieces,
    address: u64,
    max_size: u64,
    size: u64,
    /// Where each mapped piece ends.
    ends: Vec<u64>,
}

impl Arena {
    /// Reserves addresses, and no memory. `max_size` is a multiple of the pieces' unit.
    pub(crate) fn new(
        device: &CudaDevice,
        kind: Pieces,
        max_size: u64,
    ) -> Result<Self, StorageError> {
        let (entered, mut address) = (device.context().enter()?, 0);
        // SAFETY: it writes one address.
        unsafe { call!(entered, cuMemAddressReserve(&mut address, max_size as usize, 0, 0, 0)) }?;
        Ok(Self { device: device.clone(), kind, address, max_size, size: 0, ends: Vec::new() })
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    pub(crate) fn grow(&mut self, pieces: &[u64]) -> Result<(), StorageError> {
        let grown = pieces.iter().fold(self.size, |sum, &size| sum.saturating_add(size));
        if grown > self.max_size {
            return Err(StorageError::BufferTooBig { size: grown, limit: self.max_size });
        }

        let whole = |&size: &u64| size > 0 && size.is_multiple_of(self.kind.unit);
        require(pieces.iter().all(whole), "a piece is not a whole number of blocks")?;

        let device = self.device.clone();
        let entered = device.context().enter()?;
        self.trim(&entered)?;
        let mapped = pieces.iter().try_for_each(|&size| self.map_piece(&entered, size));
        let usable = mapped.and_then(|()| self.allow_access(&entered, grown));
        match usable {
            Ok(()) => self.size = grown,
            Err(_) => _ = self.trim(&entered),
        }
        usable
    }

    pub(crate) fn shrink(&mut self, size: u64) -> Result<(), StorageError> {
        let starts_there = size == 0 || self.ends.binary_search(&size).is_ok();
        require(starts_there && size <= self.size, "no piece of the arena starts there")?;
        let device = self.device.clone();
        let entered = device.context().enter()?;
        // An unmapping cannot be taken back, so the arena has shrunk even if a piece has to wait.
        self.size = size;
        _ = self.trim(&entered);
        device.context().alive()
    }

    fn mapped_size(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    fn map_piece(&mut self, entered: &Entered<'_>, size: u64) -> Result<(), StorageError> {
        let (start, kind, mut piece) = (self.mapped_size(), PieceKind::at(self.kind.location), 0);
        // SAFETY: the range is reserved and unmapped. The mapping keeps the memory alive, so the
        // piece's name is given up at once, and unmapping alone will free it.
        unsafe {
            call!(entered, cuMemCreate(&mut piece, size as usize, &kind, 0))?;
            let mapped = call!(entered, cuMemMap(self.address + start, size as usize, 0, piece, 0));
            self.ends.extend(mapped.is_ok().then_some(start + size));
            mapped.and(call!(entered, cuMemRelease(piece)))
        }
    }

    /// Lets the device use the pieces between `size` and `end`, and the host too if they are its own.
    fn allow_access(&self, entered: &Entered<'_>, end: u64) -> Result<(), StorageError> {
        let (start, bytes) = (self.address + self.size, (end - self.size) as usize);
        if bytes == 0 {
            return Ok(());
        }
        let users = [Location::device(self.device.0.id), self.kind.location];
        let (count, access) =
            (if users[0] == users[1] { 1 } else { 2 }, users.map(Access::read_write));
        // SAFETY: the range is whole mapped pieces, and it reads `count` descriptions.
        unsafe { call!(entered, cuMemSetAccess(start, bytes, access.as_ptr(), count)) }
    }

    /// Unmaps the pieces past `size`. The driver does not wait for work on them.
    fn trim(&mut self, entered: &Entered<'_>) -> Result<(), StorageError> {
        while self.mapped_size() > self.size {
            let start = self.ends.iter().nth_back(1).copied().unwrap_or(0);
            let bytes = (self.mapped_size() - start) as usize;
            // SAFETY: the range is one whole piece, and no host reference points into it.
            unsafe { call!(entered, cuMemUnmap(self.address + start, bytes)) }?;
            self.ends.pop();
        }
        Ok(())
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.size = 0;
        self.device.clone().context().give_back(|entered| {
            self.trim(entered)?;
            // SAFETY: this is the range that was reserved, and nothing is mapped in it.
            unsafe { call!(entered, cuMemAddressFree(self.address, self.max_size as usize)) }
        });
    }
}
