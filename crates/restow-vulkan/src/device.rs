//! The caller's device, and what is known of it.
//!
//! Every object of this crate holds a [`VulkanDevice`], and every driver error passes through
//! [`VulkanDevice::failed`], so a loss seen by one object is reported by all from then on.
//!
//! A loss is never taken as proof that work has ended. Only the driver's own wait is.

use std::any::Any;
use std::ffi::CStr;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ash::vk;
use restow_storage::StorageError;
use restow_storage::parts::TimelineList;

use crate::ledger::Ledger;
use crate::queue_lock::LockOrder;
use crate::require;

/// Apple's PCI vendor id.
const APPLE: u32 = 0x106b;

/// What the caller enabled on its device. The default claims nothing optional.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceDesc {
    families: Vec<u32>,
    addresses: bool,
    sparse: bool,
    max_allocations: Option<u32>,
    owner: Option<Arc<dyn Any + Send + Sync>>,
}

impl DeviceDesc {
    /// A device whose queues of `queue_family` use the memory.
    pub fn new(queue_family: u32) -> Self {
        Self::default().queue_family(queue_family)
    }

    /// Adds a queue family that uses the memory. With two or more, buffers are `CONCURRENT`.
    pub fn queue_family(mut self, family: u32) -> Self {
        if !self.families.contains(&family) {
            self.families.push(family);
        }
        self
    }

    /// Whether `bufferDeviceAddress` is enabled. Addresses and the shader engine need it.
    pub fn device_addresses(mut self, enabled: bool) -> Self {
        self.addresses = enabled;
        self
    }

    /// Whether `sparseBinding` and `sparseResidencyBuffer` are enabled. Arenas need them.
    pub fn sparse_residency(mut self, enabled: bool) -> Self {
        self.sparse = enabled;
        self
    }

    /// Lowers restow's share of `maxMemoryAllocationCount`, for a caller that allocates too.
    pub fn max_allocations(mut self, count: u32) -> Self {
        self.max_allocations = Some(count);
        self
    }

    /// Holds `owner` until restow's last object is gone. If dropping it is what destroys the
    /// device, the device cannot be destroyed too early.
    pub fn keep_alive(mut self, owner: Arc<dyn Any + Send + Sync>) -> Self {
        self.owner = Some(owner);
        self
    }
}

/// A borrowed Vulkan device. Clones are cheap, and are the same device.
#[derive(Clone)]
pub struct VulkanDevice(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    instance: ash::Instance,
    physical: vk::PhysicalDevice,
    raw: ash::Device,
    pub(crate) facts: Facts,
    pub(crate) ledger: Ledger,
    pub(crate) timelines: TimelineList,
    pub(crate) lock_order: LockOrder,
    /// Whether the driver told restow of a loss.
    lost: AtomicBool,
    /// Whether the caller did. Safe code can say so of a device that is still running.
    said_lost: AtomicBool,
    /// Last, so that it outlives the other fields.
    _owner: Option<Arc<dyn Any + Send + Sync>>,
}

/// What never changes about a device.
pub(crate) struct Facts {
    pub(crate) properties: vk::PhysicalDeviceProperties,
    pub(crate) memory: vk::PhysicalDeviceMemoryProperties,
    pub(crate) family_flags: Vec<vk::QueueFlags>,
    /// The families that share buffers; distinct.
    pub(crate) families: Vec<u32>,
    pub(crate) addresses: bool,
    pub(crate) sparse: bool,
    pub(crate) max_allocations: u64,
    pub(crate) max_allocation_size: u64,
    pub(crate) max_buffer_size: u64,
    pub(crate) max_timeline_difference: u64,
    /// Copies are slow unless their offsets and size are multiples of this.
    pub(crate) copy_alignment: u64,
    has_budget: bool,
}

impl VulkanDevice {
    /// Borrows a device. Asks the driver for its properties, and makes no Vulkan object.
    ///
    /// # Safety
    /// - `device` was made from `physical` and `instance`, all for Vulkan 1.2 or later, with
    ///   `timelineSemaphore` and every feature that `desc` claims enabled, and with a queue in
    ///   each of its families.
    /// - They outlive everything made from the result, mappings and timelines included.
    ///   [`DeviceDesc::keep_alive`] can see to that.
    ///
    /// # Errors
    /// [`StorageError::Unsupported`] before Vulkan 1.2, [`StorageError::Invalid`] without a queue
    /// family or with one that the device lacks, or the driver's failure.
    pub unsafe fn new(
        instance: &ash::Instance,
        physical: vk::PhysicalDevice,
        device: &ash::Device,
        desc: DeviceDesc,
    ) -> Result<Self, StorageError> {
        // SAFETY: the caller vouches for the instance and the physical device.
        let facts = unsafe { Facts::query(instance, physical, &desc) }?;
        Ok(Self(Arc::new(Shared {
            ledger: Ledger::new(instance, physical, device, desc.addresses)?,
            instance: instance.clone(),
            physical,
            raw: device.clone(),
            facts,
            timelines: TimelineList::default(),
            lock_order: LockOrder::default(),
            lost: AtomicBool::new(false),
            said_lost: AtomicBool::new(false),
            _owner: desc.owner,
        })))
    }

    /// The instance.
    pub fn instance(&self) -> &ash::Instance {
        &self.0.instance
    }

    /// The physical device.
    pub fn physical(&self) -> vk::PhysicalDevice {
        self.0.physical
    }

    /// The logical device.
    pub fn raw(&self) -> &ash::Device {
        &self.0.raw
    }

    /// The physical device's properties.
    pub fn properties(&self) -> &vk::PhysicalDeviceProperties {
        &self.0.facts.properties
    }

    /// Whether any call has reported the device lost.
    pub fn is_lost(&self) -> bool {
        self.0.lost.load(Ordering::Acquire) || self.0.said_lost.load(Ordering::Acquire)
    }

    /// Translates a driver's error, and remembers a device loss. Pass the errors of your own calls
    /// through it: on a lost device a wait may succeed, so restow might not find out by itself.
    ///
    /// restow cannot check such a loss. So a storage then keeps its released pages until it is
    /// dropped, and every drop still waits for the work that restow submitted.
    pub fn error(&self, result: vk::Result) -> StorageError {
        let error = translate(result);
        if error == StorageError::DeviceLost {
            self.0.said_lost.store(true, Ordering::Release);
        }
        error
    }

    /// Whether the device counts as lost on the caller's word alone.
    pub(crate) fn is_only_said_lost(&self) -> bool {
        self.0.said_lost.load(Ordering::Acquire) && !self.0.lost.load(Ordering::Acquire)
    }

    /// Translates the failure of one of restow's own calls, and remembers a device loss.
    pub(crate) fn failed(&self, result: vk::Result) -> StorageError {
        let error = translate(result);
        if error == StorageError::DeviceLost {
            self.0.lost.store(true, Ordering::Release);
        }
        error
    }

    pub(crate) fn facts(&self) -> &Facts {
        &self.0.facts
    }

    pub(crate) fn check<T>(&self, result: Result<T, vk::Result>) -> Result<T, StorageError> {
        result.map_err(|result| self.failed(result))
    }

    pub(crate) fn alive(&self) -> Result<(), StorageError> {
        if self.is_lost() { Err(StorageError::DeviceLost) } else { Ok(()) }
    }

    pub(crate) fn same_as(&self, other: &Self) -> Result<(), StorageError> {
        require(Arc::ptr_eq(&self.0, &other.0), "an object belongs to another device")
    }

    /// The driver's estimate of the bytes left in a heap.
    pub(crate) fn headroom(&self, heap: usize) -> Option<u64> {
        self.facts().has_budget.then(|| {
            let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            let mut memory = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            // SAFETY: a physical-device query needs its extension supported, not enabled.
            unsafe {
                self.instance().get_physical_device_memory_properties2(self.physical(), &mut memory)
            };
            budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap])
        })
    }
}

impl fmt::Debug for VulkanDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.properties().device_name_as_c_str().unwrap_or_default();
        f.debug_tuple("VulkanDevice").field(&name).finish()
    }
}

impl Facts {
    /// # Safety
    /// `physical` belongs to `instance`, which was made for Vulkan 1.2 or later.
    unsafe fn query(
        instance: &ash::Instance,
        physical: vk::PhysicalDevice,
        desc: &DeviceDesc,
    ) -> Result<Self, StorageError> {
        // SAFETY: plain queries of a valid physical device.
        let (properties, memory, families, extensions) = unsafe {
            (
                instance.get_physical_device_properties(physical),
                instance.get_physical_device_memory_properties(physical),
                instance.get_physical_device_queue_family_properties(physical),
                instance.enumerate_device_extension_properties(physical).map_err(translate)?,
            )
        };
        if properties.api_version < vk::API_VERSION_1_2 {
            return Err(StorageError::Unsupported("a device older than Vulkan 1.2"));
        }
        require(!desc.families.is_empty(), "no queue family was named")?;
        let known = |&family: &u32| (family as usize) < families.len();
        require(desc.families.iter().all(known), "no such queue family")?;

        let mut allocation = vk::PhysicalDeviceMaintenance3Properties::default();
        let mut timeline = vk::PhysicalDeviceTimelineSemaphoreProperties::default();
        let mut driver = vk::PhysicalDeviceDriverProperties::default();
        // Before Vulkan 1.3 and without the extension, the driver states no limit on a buffer.
        let mut buffer =
            vk::PhysicalDeviceMaintenance4Properties::default().max_buffer_size(u64::MAX);
        let mut chain = vk::PhysicalDeviceProperties2::default()
            .push_next(&mut allocation)
            .push_next(&mut timeline)
            .push_next(&mut driver);
        if properties.api_version >= vk::API_VERSION_1_3
            || lists(&extensions, ash::khr::maintenance4::NAME)
        {
            chain = chain.push_next(&mut buffer);
        }
        // SAFETY: each structure in the chain is core on this device, or its extension is supported.
        unsafe { instance.get_physical_device_properties2(physical, &mut chain) };

        // Metal copies only whole words on Intel's and AMD's GPUs. MoltenVK gives any other copy to
        // a shader with one thread, which is slow enough to trip the system's watchdog.
        let whole_words =
            driver.driver_id == vk::DriverId::MOLTENVK && properties.vendor_id != APPLE;
        let allocations = properties.limits.max_memory_allocation_count;
        Ok(Self {
            properties,
            memory,
            family_flags: families.iter().map(|family| family.queue_flags).collect(),
            families: desc.families.clone(),
            addresses: desc.addresses,
            sparse: desc.sparse,
            max_allocations: allocations.min(desc.max_allocations.unwrap_or(u32::MAX)).into(),
            max_allocation_size: allocation.max_memory_allocation_size,
            max_buffer_size: buffer.max_buffer_size,
            max_timeline_difference: timeline.max_timeline_semaphore_value_difference,
            copy_alignment: if whole_words { 4 } else { 1 },
            has_budget: lists(&extensions, ash::ext::memory_budget::NAME),
        })
    }

    /// The size of the heap behind a memory type.
    pub(crate) fn heap_size(&self, memory_type: u32) -> u64 {
        self.memory.memory_heaps[self.memory_type(memory_type).heap_index as usize].size
    }

    pub(crate) fn memory_type(&self, index: u32) -> vk::MemoryType {
        self.memory.memory_types[index as usize]
    }
}

pub(crate) fn translate(result: vk::Result) -> StorageError {
    match result {
        vk::Result::ERROR_DEVICE_LOST => StorageError::DeviceLost,
        vk::Result::TIMEOUT => StorageError::TimedOut,
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
        | vk::Result::ERROR_OUT_OF_HOST_MEMORY
        | vk::Result::ERROR_TOO_MANY_OBJECTS
        | vk::Result::ERROR_MEMORY_MAP_FAILED => StorageError::OutOfMemory,
        other => StorageError::Driver(format!("{other:?}")),
    }
}

pub(crate) fn lists(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name))
}
