//! The wrappers of a storage and of its mappings.

use alloc::sync::Arc;
use core::cell::RefCell;
use core::ops::{Deref, DerefMut};
use core::time::Duration;

use super::{Call, Faults, FaultyTimeline};
use crate::{
    Limits, MappingMut, Page, PageId, PageRequest, QueueLock, Storage, StorageError, StorageRange,
};

/// A storage whose calls may fail on cue. It costs one short lock a call.
#[derive(Debug)]
pub struct FaultyStorage<S> {
    /// In a cell because corrupting a copy takes staging, and a queue only borrows its storage.
    pub(super) inner: RefCell<S>,
    limits: Limits,
    faults: Faults,
}

impl Faults {
    /// Wraps a storage.
    pub fn storage<S: Storage>(&self, storage: S) -> FaultyStorage<S> {
        let limits = storage.limits().clone();
        FaultyStorage { inner: RefCell::new(storage), limits, faults: self.clone() }
    }
}

impl<S> FaultyStorage<S> {
    /// The storage within, whose calls are neither counted nor failed.
    pub fn inner_mut(&mut self) -> &mut S {
        self.inner.get_mut()
    }

    fn pass(&mut self, call: Call) -> Result<&mut S, StorageError> {
        self.faults.pass(call).map(|()| self.inner_mut())
    }
}

impl<S: Storage> Storage for FaultyStorage<S> {
    type Buffer = S::Buffer;
    type Timeline = FaultyTimeline<S::Timeline>;
    type Mapping = S::Mapping;
    type MappingMut = FaultyMappingMut<S::MappingMut>;

    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn allocate(&mut self, request: &PageRequest) -> Result<Page, StorageError> {
        self.pass(Call::Allocate)?.allocate(request)
    }

    fn release(&mut self, page: PageId) {
        self.inner_mut().release(page);
    }

    fn buffer(&self, page: PageId) -> Option<S::Buffer> {
        self.inner.borrow().buffer(page)
    }

    fn device_address(&self, page: PageId) -> Option<u64> {
        self.inner.borrow().device_address(page)
    }

    fn headroom(&self) -> Option<u64> {
        self.inner.borrow().headroom()
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        self.inner.borrow().queue_lock()
    }

    fn binds_after(&self, timeline: &Self::Timeline) -> bool {
        self.inner.borrow().binds_after(&timeline.inner)
    }

    fn set_timeout(&mut self, timeout: Duration) {
        self.inner_mut().set_timeout(timeout);
    }

    fn map(&mut self, range: StorageRange) -> Result<S::Mapping, StorageError> {
        self.pass(Call::Map)?.map(range)
    }

    fn map_mut(&mut self, range: StorageRange) -> Result<Self::MappingMut, StorageError> {
        let inner = self.pass(Call::Map)?.map_mut(range)?;
        Ok(FaultyMappingMut { inner, faults: self.faults.clone() })
    }

    fn create_arena(&mut self) -> Result<Page, StorageError> {
        self.pass(Call::Allocate)?.create_arena()
    }

    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result<(), StorageError> {
        self.pass(Call::Grow)?.grow(arena, pieces)
    }

    fn shrink(&mut self, arena: PageId, size: u64) -> Result<(), StorageError> {
        self.pass(Call::Shrink)?.shrink(arena, size)
    }

    fn create_span(&mut self) -> Result<Page, StorageError> {
        self.pass(Call::Allocate)?.create_span()
    }

    fn add_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        self.pass(Call::Grow)?.add_piece(piece)
    }

    fn remove_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        self.pass(Call::Shrink)?.remove_piece(piece)
    }

    fn create_view(&mut self, pieces: &[StorageRange]) -> Result<Page, StorageError> {
        self.pass(Call::Allocate)?.create_view(pieces)
    }
}

/// A mapping whose `finish` may fail on cue.
#[derive(Debug)]
pub struct FaultyMappingMut<M> {
    inner: M,
    faults: Faults,
}

impl<M: MappingMut> Deref for FaultyMappingMut<M> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.inner
    }
}

impl<M: MappingMut> DerefMut for FaultyMappingMut<M> {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.inner
    }
}

impl<M: MappingMut> MappingMut for FaultyMappingMut<M> {
    fn finish(self) -> Result<(), StorageError> {
        self.faults.pass(Call::Flush)?;
        self.inner.finish()
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.inner.write(offset, bytes);
    }
}
