//! The backing of a sparse buffer that grows and shrinks at its end.
//!
//! `pieces` are bound end to end from offset 0 up to `size`. `strays` lie past it: the driver may
//! still have them bound, so each is freed only once an unbind of it has been seen to finish. Every
//! change starts by clearing them, which also means that two binds are never in flight at once.

use std::sync::Arc;
use std::time::Duration;

use ash::vk;
use restow_storage::{ArenaLimits, StorageError, Timeline, Wait};

use crate::buffer::Buffer;
use crate::memory::DriverMemory;
use crate::{SharedQueue, VulkanTimeline, lock, require};

/// A buffer that may be used while only partly backed needs both.
pub(crate) const SPARSE: vk::BufferCreateFlags = vk::BufferCreateFlags::from_raw(
    vk::BufferCreateFlags::SPARSE_BINDING.as_raw()
        | vk::BufferCreateFlags::SPARSE_RESIDENCY.as_raw(),
);

/// What every arena of one storage has in common.
#[derive(Clone, Debug)]
pub(crate) struct ArenaSource {
    pub(crate) queue: Arc<SharedQueue>,
    pub(crate) limits: ArenaLimits,
    pub(crate) memory_type: u32,
}

#[derive(Debug)]
pub(crate) struct Arena {
    source: ArenaSource,
    binds: VulkanTimeline,
    size: u64,
    pieces: Vec<DriverMemory>,
    strays: Vec<DriverMemory>,
    /// Whether the last bind submitted was the one that unbinds `strays`.
    unbinding: bool,
}

impl Arena {
    pub(crate) fn new(
        source: &ArenaSource,
        usage: vk::BufferUsageFlags,
    ) -> Result<(Buffer, Self), StorageError> {
        let device = source.queue.device();
        let binds = VulkanTimeline::new(device)?;
        let mut used = lock(&device.0.ledger.sparse_space);
        if source.limits.max_size > device.properties().limits.sparse_address_space_size - *used {
            return Err(StorageError::OutOfMemory);
        }
        let mut buffer = Buffer::new(device, source.limits.max_size, usage, SPARSE)?;
        buffer.find_address();
        *used += source.limits.max_size;
        let (source, pieces, strays) = (source.clone(), Vec::new(), Vec::new());
        Ok((buffer, Self { source, binds, size: 0, pieces, strays, unbinding: false }))
    }

    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    /// Whether no bind can still be running. Waits for one that is.
    pub(crate) fn is_quiet(&self, timeout: Duration) -> bool {
        self.binds.drain_to(self.binds.submitted(), timeout)
    }

    pub(crate) fn grow(
        &mut self,
        buffer: vk::Buffer,
        sizes: &[u64],
        timeout: Duration,
    ) -> Result<(), StorageError> {
        let ArenaLimits { block_size, max_size, .. } = self.source.limits;
        let device = self.binds.device().clone();
        let grown = sizes.iter().fold(self.size, |sum, &size| sum.saturating_add(size));
        if grown > max_size {
            return Err(StorageError::BufferTooBig { size: grown, limit: max_size });
        }
        let whole = |&size: &u64| size > 0 && size % block_size == 0;
        require(sizes.iter().all(whole), "a piece is not a whole number of blocks")?;
        if sizes.is_empty() {
            return Ok(());
        }
        self.clear_strays(buffer, timeout)?;

        let (mut pieces, mut binds, mut end) = (Vec::new(), Vec::new(), self.size);
        for &size in sizes {
            let piece =
                DriverMemory::new(&device, size, self.source.memory_type, vk::Buffer::null())?;
            let bind = vk::SparseMemoryBind::default().resource_offset(end).size(size);
            binds.push(bind.memory(piece.raw()));
            pieces.push(piece);
            end += size;
        }
        self.bind(buffer, &binds)?;
        if let Err(error) = self.finish(timeout) {
            self.strays = pieces;
            return Err(error);
        }
        self.pieces.append(&mut pieces);
        self.size = grown;
        Ok(())
    }

    pub(crate) fn shrink(
        &mut self,
        buffer: vk::Buffer,
        size: u64,
        timeout: Duration,
    ) -> Result<(), StorageError> {
        let (mut kept, mut end) = (self.pieces.len(), self.size);
        while end > size {
            kept -= 1;
            end -= self.pieces[kept].size();
        }
        require(end == size, "no piece of the arena starts there")?;
        self.clear_strays(buffer, timeout)?;
        if size == self.size {
            return Ok(());
        }
        self.unbind(buffer, size, self.size - size)?;
        // The unbind cannot be taken back, so from here on the arena has shrunk, even if the
        // pieces have to wait for the next call to be freed.
        self.strays = self.pieces.split_off(kept);
        self.size = size;
        match self.clear_strays(buffer, timeout) {
            Err(StorageError::DeviceLost) => Err(StorageError::DeviceLost),
            _ => Ok(()),
        }
    }

    fn clear_strays(&mut self, buffer: vk::Buffer, timeout: Duration) -> Result<(), StorageError> {
        if !self.strays.is_empty() {
            if !self.unbinding {
                self.finish(timeout)?;
                self.unbind(buffer, self.size, self.strays.iter().map(DriverMemory::size).sum())?;
            }
            self.finish(timeout)?;
            self.strays.clear();
        }
        Ok(())
    }

    fn unbind(&mut self, buffer: vk::Buffer, offset: u64, size: u64) -> Result<(), StorageError> {
        self.bind(buffer, &[vk::SparseMemoryBind::default().resource_offset(offset).size(size)])?;
        self.unbinding = true;
        Ok(())
    }

    fn bind(
        &mut self,
        buffer: vk::Buffer,
        binds: &[vk::SparseMemoryBind],
    ) -> Result<(), StorageError> {
        let signal = Wait { timeline: self.binds.clone(), value: self.binds.submitted() + 1 };
        let (semaphores, values) = ([self.binds.raw()], [signal.value]);
        let mut timeline =
            vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&values);
        let buffers = [vk::SparseBufferMemoryBindInfo::default().buffer(buffer).binds(binds)];
        let batch = vk::BindSparseInfo::default()
            .buffer_binds(&buffers)
            .signal_semaphores(&semaphores)
            .push_next(&mut timeline);
        self.source.queue.signalling(&signal, |queue| {
            let device = self.binds.device().raw();
            // SAFETY: the lock is held, the queue binds sparse memory, and the ranges are distinct
            // whole blocks of the buffer, which no unfinished work touches.
            unsafe { device.queue_bind_sparse(queue, &[batch], vk::Fence::null()) }
        })?;
        self.unbinding = false;
        Ok(())
    }

    /// Waits for the last bind.
    fn finish(&self, timeout: Duration) -> Result<(), StorageError> {
        if self.is_quiet(timeout) {
            return self.binds.device().alive();
        }
        // One more look gives the reason.
        self.binds.wait(self.binds.submitted(), Duration::ZERO)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        *lock(&self.binds.device().0.ledger.sparse_space) -= self.source.limits.max_size;
    }
}
