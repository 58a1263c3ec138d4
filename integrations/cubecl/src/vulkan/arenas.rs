//! Arenas: restow-vulkan's sparse buffers, each lent to the stock runtime as one of its allocations.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use ash::vk;
use cubecl_runtime::memory_management::ManagedMemoryId;
use cubecl_runtime::server::BufferBinding;
use cubecl_wgpu::wgpu::hal::vulkan::Device;
use restow::storage::{ArenaLimits, PageId, Storage, StorageError};
use restow_vulkan::{DeviceDesc, SharedQueue, StorageOptions, VulkanDevice, VulkanStorage};

use super::hooks::{self, Making, STOCK_FAMILY};
use crate::link::Arenas;
use crate::stock_server::{self, StockServer};

pub(super) struct SparseArenas {
    /// The stock runtime takes each buffer for its own, and would destroy it a second time.
    storage: ManuallyDrop<VulkanStorage>,
    limits: ArenaLimits,
    pages: HashMap<ManagedMemoryId, PageId>,
    /// Released arenas, which have no memory. They are kept for the same reason.
    spare: Vec<BufferBinding>,
}

impl SparseArenas {
    /// Arenas of up to `size` bytes that queues of `family` may use too, if the device can have them.
    ///
    /// # Safety
    /// The device is of restow's [instance](hooks::instance), and has a queue in `family`.
    pub(super) unsafe fn new(
        device: &Device,
        family: u32,
        size: u64,
    ) -> Result<Option<Self>, StorageError> {
        let (instance, raw) = (device.shared_instance().raw_instance(), device.raw_device());
        let physical = device.raw_physical_device();
        // SAFETY: these are plain queries. CubeCL enables every core feature that a device has, and
        // addresses. A device is never closed.
        let (features, families, lent) = unsafe {
            let desc = DeviceDesc::new(STOCK_FAMILY).queue_family(family).device_addresses(true);
            let features = instance.get_physical_device_features(physical);
            let desc = desc.sparse_residency(features.sparse_residency_buffer == vk::TRUE);
            let families = instance.get_physical_device_queue_family_properties(physical);
            (features, families, VulkanDevice::new(instance, physical, raw, desc)?)
        };
        // On an integrated device CubeCL maps each of its buffers, which a sparse one does not allow.
        let is_possible = features.sparse_residency_buffer == vk::TRUE
            && lent.properties().device_type != vk::PhysicalDeviceType::INTEGRATED_GPU;
        let binds =
            |it: &u32| families[*it as usize].queue_flags.contains(vk::QueueFlags::SPARSE_BINDING);
        let Some(binder) = [family, STOCK_FAMILY].into_iter().find(binds).filter(|_| is_possible)
        else {
            return Ok(None);
        };
        // SAFETY: the device has that queue, and all its submissions take the hooks' lock.
        let queue = unsafe {
            SharedQueue::new(&lent, binder, Arc::new(hooks::Queue(raw.get_device_queue(binder, 0))))
        };
        let options = StorageOptions::new().sparse_queue(&queue).arena_size(size);
        let storage = ManuallyDrop::new(VulkanStorage::new(&lent, &options)?);
        let (limits, pages, spare) = (storage.limits().arena, HashMap::new(), Vec::new());
        Ok(limits.map(|limits| Self { storage, limits, pages, spare }))
    }
}

impl Arenas for SparseArenas {
    fn limits(&self) -> ArenaLimits {
        self.limits
    }

    fn create(&mut self, stock: &StockServer) -> Result<BufferBinding, StorageError> {
        if let Some(arena) = self.spare.pop() {
            return Ok(arena);
        }
        let page = self.storage.create_arena()?.id;
        let buffer = self.storage.buffer(page).expect("it was just made");
        let lend = |make: &mut dyn FnMut()| hooks::making(Making::Arena(buffer), make);
        let arena = stock.allocate_dedicated(self.limits.max_size, lend);
        let arena = arena.map_err(stock_server::storage_error)?;
        self.pages.insert(arena.memory.id(), page);
        Ok(arena)
    }

    fn grow(&mut self, arena: &BufferBinding, pieces: &[u64]) -> Result<(), StorageError> {
        self.storage.grow(self.pages[&arena.memory.id()], pieces)
    }

    unsafe fn shrink(&mut self, arena: &BufferBinding, size: u64) -> Result<(), StorageError> {
        self.storage.shrink(self.pages[&arena.memory.id()], size)
    }

    fn release(&mut self, arena: BufferBinding) {
        self.spare.push(arena);
    }
}
