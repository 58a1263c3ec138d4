//! cubecl-server's memory manager in its default layout, driven in the order that its own server
//! uses: relocate if wanted, reserve, make room and retry once, bind to a fresh handle.

use std::sync::Arc;

use cubecl_ir::MemoryDeviceProperties;
use cubecl_server::memory_management::relocation::{
    CopyQueue, RelocatingStreams, RelocationNeed, RelocationReason, StorageCopy,
};
use cubecl_server::memory_management::{
    Cleanup, ErrorGraph, ManagedMemoryBinding, ManagedMemoryHandle, MemoryConfiguration,
    MemoryManagement, MemoryManagementOptions, PageUpdate,
};
use cubecl_server::server::{IoError, ServerError};
use cubecl_server::storage::{ComputeStorage, StorageHandle, StorageId, StorageUtilization};
use restow::storage::sim::SimStorage;
use restow_bench::{ALIGNMENT, Subject, Usage};

use crate::ledger::Ledger;

pub(crate) struct Cubecl {
    memory: MemoryManagement<Counted>,
    failures: ErrorGraph,
}

impl Cubecl {
    pub(crate) fn new(capacity: u64) -> Self {
        let largest_page = SimStorage::default_limits().max_page_size;
        let memory = MemoryManagement::from_configuration(
            Counted(Ledger::new(capacity)),
            &MemoryDeviceProperties::new(largest_page, ALIGNMENT).with_max_memory(capacity),
            MemoryConfiguration::default(),
            Arc::default(),
            MemoryManagementOptions::new("bench"),
        );
        Self { memory, failures: ErrorGraph::default() }
    }

    fn reserve(&mut self, size: u64) -> Result<ManagedMemoryHandle, IoError> {
        self.memory.reserve(size, PageUpdate::Allow, &mut self.failures)
    }
}

impl Subject for Cubecl {
    type Allocation = ManagedMemoryHandle;
    type Binding = ManagedMemoryBinding;

    fn allocate(&mut self, size: u64) -> Option<ManagedMemoryHandle> {
        self.relocate_when_wanted();
        let reserved = self.reserve(size).or_else(|error| {
            match error {
                IoError::PageSizesExhausted { .. } => self.relocate(RelocationReason::ArenaFull),
                _ if error.may_succeed_after_reclaim() => self.cleanup(),
                _ => return Err(error),
            }
            self.reserve(size)
        });
        let handle = ManagedMemoryHandle::new();
        let bound = self.memory.bind(reserved.ok()?, handle.clone(), 0, &mut self.failures);
        bound.expect("a reserved slice takes a fresh handle");
        Some(handle)
    }

    fn free(&mut self, _: ManagedMemoryHandle) {}

    fn bind(&mut self, handle: &mut ManagedMemoryHandle) -> ManagedMemoryBinding {
        handle.clone().binding()
    }

    fn cleanup(&mut self) {
        self.reclaim().expect("nothing is recording");
    }

    fn restart_peak(&mut self) {
        self.memory.storage().0.restart_peak();
    }

    fn usage(&mut self) -> Usage {
        self.memory.storage().0.usage
    }
}

impl RelocatingStreams for Cubecl {
    fn recording(&mut self) -> bool {
        false
    }

    fn has_outdated(&mut self) -> bool {
        self.memory.has_outdated()
    }

    fn relocation_need(&mut self) -> RelocationNeed {
        self.memory.relocation_need()
    }

    fn bytes_allocated(&mut self) -> u64 {
        self.memory.bytes_allocated()
    }

    fn finish(&mut self) {}

    fn relocate_memory(&mut self, reason: RelocationReason) {
        self.memory.relocate(&mut CountedCopies, reason, &mut self.failures);
    }

    fn device_has_outdated(&mut self) -> bool {
        self.has_outdated()
    }

    fn relocate_device_memory(&mut self, reason: RelocationReason) {
        self.relocate_memory(reason);
    }

    fn cleanup_memory(&mut self) {
        self.memory.cleanup(Cleanup::Explicit, &mut self.failures);
    }
}

struct Counted(Ledger<StorageId>);

impl ComputeStorage for Counted {
    type Resource = ();

    fn alignment(&self) -> usize {
        ALIGNMENT as usize
    }

    fn get(&mut self, _: &StorageHandle) -> Result<(), IoError> {
        Ok(())
    }

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        if !self.0.has_room(size) {
            // The one refusal after which it reclaims and retries.
            return Err(IoError::OutOfMemory { size, backtrace: Default::default() });
        }
        let id = StorageId::new();
        self.0.add(id, size);
        Ok(StorageHandle::new(id, StorageUtilization { offset: 0, size }))
    }

    fn dealloc(&mut self, id: StorageId) {
        self.0.remove(id);
    }

    fn flush(&mut self) {}

    fn bytes_allocated(&self) -> u64 {
        self.0.usage.reserved
    }
}

struct CountedCopies;

impl CopyQueue<Counted> for CountedCopies {
    fn wait_device(&mut self) -> Result<(), ServerError> {
        Ok(())
    }

    fn copy(&mut self, storage: &mut Counted, copy: &StorageCopy) -> Result<(), IoError> {
        storage.0.usage.moved += copy.source.size();
        Ok(())
    }

    fn wait_copies(&mut self) -> Result<(), ServerError> {
        Ok(())
    }
}
