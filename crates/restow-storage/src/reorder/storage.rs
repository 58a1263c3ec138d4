//! The simulated device as a back end.
//!
//! A mapping is a snapshot, which one for writing stores back when it ends. So no misuse can alias
//! a slice, and a write that is never flushed is never seen.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::{Deref, DerefMut, Range};
use core::time::Duration;

use super::device::State;
use super::{Options, ReorderDevice, ReorderQueue, ReorderTimeline, Violation};
use crate::ledger::check_mapping;
use crate::{
    Lease, Limits, MappingMut, Page, PageId, PageRequest, QueueLock, SpillQueues, Storage,
    StorageError, StorageRange,
};

/// The memory of a simulated device. A page costs host memory only where it is written.
#[derive(Debug)]
pub struct ReorderStorage {
    options: Options,
    device: ReorderDevice,
}

impl ReorderStorage {
    /// A device with [`Options::new`].
    pub fn new() -> Self {
        Self::with_options(Options::new())
    }

    /// A device with these options.
    pub fn with_options(options: Options) -> Self {
        Self { device: ReorderDevice::new(&options), options }
    }

    /// The test's hold on the device.
    pub fn device(&self) -> ReorderDevice {
        self.device.clone()
    }

    /// A new queue, which is ordered against no other.
    pub fn queue(&self) -> ReorderQueue {
        self.device.queue()
    }

    fn mapping(&self, range: StorageRange, writes: bool) -> Result<ReorderMapping, StorageError> {
        let mut state = self.device.alive()?;
        let (limits, page) = (&self.options.limits, state.pages.get(range.page)?);
        check_mapping(limits, range, page.size, page.memory)?;
        let behind = state.pages.ledger.behind(range)?;
        let atom = if self.options.non_coherent && range.size > 0 { limits.alignment } else { 1 };
        let skip = range.offset % atom;
        let size = (skip + range.size).next_multiple_of(atom);
        let atoms = StorageRange::new(range.page, range.offset - skip, size);
        let lease = if writes { state.leases.write(atoms) } else { state.leases.read(atoms) }?;
        if let Some(range) = [atoms].iter().chain(&behind).find_map(|&it| state.in_use(it, writes))
        {
            state.report(Violation::MappedInUse { range });
        }
        let shown = skip as usize..(skip + range.size) as usize;
        Ok(ReorderMapping { atoms: state.pages.read(atoms), shown, lease })
    }
}

/// Reports unfinished work on the bytes of `page` from `offset` on.
fn check_idle(state: &mut State, page: PageId, offset: u64) {
    if let Some(range) = state.in_use(StorageRange::new(page, offset, u64::MAX), true) {
        state.report(Violation::ReleasedInUse { range });
    }
}

impl Default for ReorderStorage {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for ReorderStorage {
    fn drop(&mut self) {
        let mut state = self.device.state();
        while let Some(page) = state.pages.first() {
            check_idle(&mut state, page, 0);
            state.pages.release(page);
        }
    }
}

impl Storage for ReorderStorage {
    type Buffer = PageId;
    type Timeline = ReorderTimeline;
    type Mapping = ReorderMapping;
    type MappingMut = ReorderMappingMut;

    fn limits(&self) -> &Limits {
        &self.options.limits
    }

    fn allocate(&mut self, request: &PageRequest) -> Result<Page, StorageError> {
        self.device.alive()?.pages.allocate(request)
    }

    fn release(&mut self, page: PageId) {
        let mut state = self.device.state();
        check_idle(&mut state, page, 0);
        state.pages.release(page);
    }

    fn buffer(&self, page: PageId) -> Option<PageId> {
        self.device.state().pages.get(page).is_ok().then_some(page)
    }

    fn device_address(&self, page: PageId) -> Option<u64> {
        self.device.state().pages.ledger.spans.address(page)
    }

    fn headroom(&self) -> Option<u64> {
        self.options.headroom.then(|| self.device.state().pages.ledger.headroom())?
    }

    fn queue_lock(&self) -> Option<Arc<dyn QueueLock>> {
        None
    }

    fn spill_queues(&self) -> Result<Option<SpillQueues<Self>>, StorageError> {
        Ok(self.options.spill_queues.then(|| [(); 2].map(|()| Box::new(self.queue()) as _)))
    }

    fn set_timeout(&mut self, _: Duration) {}

    fn map(&mut self, range: StorageRange) -> Result<ReorderMapping, StorageError> {
        self.mapping(range, false)
    }

    fn map_mut(&mut self, range: StorageRange) -> Result<ReorderMappingMut, StorageError> {
        Ok(ReorderMappingMut { mapping: self.mapping(range, true)?, device: self.device() })
    }

    fn create_arena(&mut self) -> Result<Page, StorageError> {
        self.device.alive()?.pages.create_arena()
    }

    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result<(), StorageError> {
        let mut state = self.device.alive()?;
        state.pages.ledger.grow(arena, pieces)?;
        state.pages.resize(arena);
        Ok(())
    }

    fn shrink(&mut self, arena: PageId, size: u64) -> Result<(), StorageError> {
        let mut state = self.device.alive()?;
        state.pages.ledger.shrink(arena, size)?;
        check_idle(&mut state, arena, size);
        state.pages.resize(arena);
        Ok(())
    }

    fn create_span(&mut self) -> Result<Page, StorageError> {
        self.device.alive()?.pages.create_span()
    }

    fn add_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        self.device.alive()?.pages.ledger.add_piece(piece)
    }

    fn remove_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        let mut state = self.device.alive()?;
        state.pages.remove_piece(piece)?;
        if let Some(range) = state.in_use(piece, true) {
            state.report(Violation::ReleasedInUse { range });
        }
        Ok(())
    }

    fn create_view(&mut self, pieces: &[StorageRange]) -> Result<Page, StorageError> {
        self.device.alive()?.pages.create_view(pieces)
    }
}

/// The bytes that a range held when it was mapped.
#[derive(Debug)]
pub struct ReorderMapping {
    atoms: Vec<u8>,
    shown: Range<usize>,
    lease: Lease,
}

impl Deref for ReorderMapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.atoms[self.shown.clone()]
    }
}

/// Bytes that reach the device when the mapping ends, and no sooner.
#[derive(Debug)]
pub struct ReorderMappingMut {
    mapping: ReorderMapping,
    device: ReorderDevice,
}

impl Deref for ReorderMappingMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.mapping
    }
}

impl DerefMut for ReorderMappingMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.mapping.atoms[self.mapping.shown.clone()]
    }
}

impl MappingMut for ReorderMappingMut {
    fn finish(self) -> Result<(), StorageError> {
        self.device.alive().map(drop)
    }
}

impl Drop for ReorderMappingMut {
    fn drop(&mut self) {
        let range = self.mapping.lease.range();
        self.device.state().pages.write(range.page, range.offset, &self.mapping.atoms);
    }
}
