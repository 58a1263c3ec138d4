//! The runtime's own device and queues, and lending them to restow.

use std::fmt;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use ash::{khr, vk};
use restow::Layout;
use restow::storage::Storage;
use restow_vulkan::{DeviceDesc, SharedQueue, StorageOptions, VulkanDevice, VulkanStorage};

use crate::instance::{Instance, offers};
use crate::kernels::Kernels;
use crate::owner::Owner;

/// An open device, with its pipelines.
pub struct Device {
    pub(crate) lent: VulkanDevice,
    /// One for each stream. They are the same queue on a device that has only one.
    pub(crate) queues: [SharedQueue; 2],
    pub(crate) options: StorageOptions,
    pub(crate) kernels: Arc<Kernels>,
    name: String,
    kind: vk::PhysicalDeviceType,
}

/// A physical device that has all that the runtime needs.
struct Choice {
    physical: vk::PhysicalDevice,
    name: String,
    kind: vk::PhysicalDeviceType,
    family: u32,
    queues: u32,
    /// A family that only copies, and how many of its queues to take.
    transfers: Option<(u32, u32)>,
    addresses: bool,
    sparse: bool,
    is_subset: bool,
}

impl Device {
    /// Opens the best device whose name contains `name`, in any case.
    ///
    /// # Errors
    /// If none has Vulkan 1.2 and push descriptors, or the driver fails.
    pub fn open(name: &str) -> Result<Self> {
        use vk::PhysicalDeviceType as Kind;
        let instance = Instance::new()?;
        // SAFETY: the instance is alive.
        let all = unsafe { instance.raw.enumerate_physical_devices() }.context("no device")?;
        let choice = all
            .into_iter()
            .filter_map(|physical| Choice::of(&instance.raw, physical))
            .filter(|choice| choice.name.to_lowercase().contains(&name.to_lowercase()))
            .min_by_key(|choice| (choice.kind != Kind::DISCRETE_GPU, choice.kind == Kind::CPU))
            .with_context(|| {
                format!("no device with Vulkan 1.2 and push descriptors has {name:?} in its name")
            })?;

        let Choice { physical, family, queues, transfers, addresses, sparse, is_subset, .. } =
            choice;
        let queue_info = |(family, queues): (u32, u32)| {
            vk::DeviceQueueCreateInfo::default()
                .queue_family_index(family)
                .queue_priorities(&[1.0; 3][..queues as usize])
        };
        let families = [(family, queues)].into_iter().chain(transfers);
        let queue_infos: Vec<_> = families.map(queue_info).collect();
        let mut extensions = vec![khr::push_descriptor::NAME.as_ptr()];
        extensions.extend(is_subset.then_some(khr::portability_subset::NAME.as_ptr()));
        // The kernels use no addresses, but restow's fastest copies do.
        let mut features = vk::PhysicalDeviceVulkan12Features::default()
            .timeline_semaphore(true)
            .buffer_device_address(addresses);
        let arenas = vk::PhysicalDeviceFeatures::default()
            .sparse_binding(sparse)
            .sparse_residency_buffer(sparse);
        let info = vk::DeviceCreateInfo::default()
            .enabled_features(&arenas)
            .queue_create_infos(&queue_infos)
            .enabled_extension_names(&extensions)
            .push_next(&mut features);
        // SAFETY: `Choice::of` found each of these on the device.
        let raw = unsafe { instance.raw.create_device(physical, &info, None) }?;
        let owner = Arc::new(Owner { raw, instance });

        let desc = DeviceDesc::new(family)
            .queue_family(transfers.map_or(family, |(family, _)| family))
            .device_addresses(addresses)
            .sparse_residency(sparse)
            .keep_alive(owner.clone());
        // SAFETY: the device was made as `desc` says, and `desc` keeps it alive.
        let lent = unsafe { VulkanDevice::new(&owner.instance.raw, physical, &owner.raw, desc) }?;
        // SAFETY: each queue gets one lock, and is used through nothing else.
        let share = |family, index| unsafe {
            let queue = owner.raw.get_device_queue(family, index);
            SharedQueue::new(&lent, family, Arc::new(Mutex::new(queue)))
        };
        let first = share(family, 0);
        let second = if queues > 1 { share(family, 1) } else { first.clone() };
        let fetches = transfers.map_or_else(|| second.clone(), |(family, _)| share(family, 0));
        let two = transfers.filter(|&(_, queues)| queues > 1);
        let copies_out = two.map_or_else(|| fetches.clone(), |(family, _)| share(family, 1));
        let options = StorageOptions::new().spill_queues(&fetches, &copies_out);
        // An arena grows fastest on a queue that has nothing else to do.
        let binds = if queues > 2 { share(family, 2) } else { second.clone() };
        let options = if sparse { options.sparse_queue(&binds) } else { options };

        Ok(Self {
            kernels: Arc::new(Kernels::new(owner)?),
            lent,
            queues: [first, second],
            options,
            name: choice.name,
            kind: choice.kind,
        })
    }

    /// The layout with the smallest footprint that it can have.
    ///
    /// # Errors
    /// The driver's.
    pub fn best_layout(&self) -> Result<Layout> {
        Ok(Layout::best(VulkanStorage::new(&self.lent, &self.options)?.limits()))
    }

    /// The bytes of a discrete card's own memory, and 0 for any other kind of device.
    pub fn own_memory(&self) -> u64 {
        let (instance, physical) = (self.lent.instance(), self.lent.physical());
        // SAFETY: a query of a live device.
        let memory = unsafe { instance.get_physical_device_memory_properties(physical) };
        let own = memory.memory_heaps_as_slice().iter().filter(|heap| {
            self.kind == vk::PhysicalDeviceType::DISCRETE_GPU
                && heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL)
        });
        own.map(|heap| heap.size).max().unwrap_or(0)
    }

    /// The driver's name for it.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.name)
    }
}

impl Choice {
    fn of(instance: &ash::Instance, physical: vk::PhysicalDevice) -> Option<Self> {
        // SAFETY: queries of one of the instance's devices.
        let (properties, extensions, families) = unsafe {
            (
                instance.get_physical_device_properties(physical),
                instance.enumerate_device_extension_properties(physical).ok()?,
                instance.get_physical_device_queue_family_properties(physical),
            )
        };
        // Every device of Vulkan 1.2 has timeline semaphores.
        if properties.api_version < vk::API_VERSION_1_2
            || !offers(&extensions, khr::push_descriptor::NAME)
        {
            return None;
        }
        let mut features = vk::PhysicalDeviceVulkan12Features::default();
        let mut chain = vk::PhysicalDeviceFeatures2::default().push_next(&mut features);
        // SAFETY: the device knows the structures of 1.2.
        unsafe { instance.get_physical_device_features2(physical, &mut chain) };
        let core = chain.features;
        let family =
            families.iter().position(|one| one.queue_flags.contains(vk::QueueFlags::COMPUTE))?;
        let only_copies = |one: &vk::QueueFamilyProperties| {
            let (copies, others) = (vk::QueueFlags::TRANSFER, vk::QueueFlags::SPARSE_BINDING);
            one.queue_flags & !others == copies
        };
        let transfers = families.iter().position(only_copies);
        Some(Self {
            physical,
            name: properties.device_name_as_c_str().ok()?.to_string_lossy().into_owned(),
            kind: properties.device_type,
            family: family as u32,
            queues: families[family].queue_count.min(3),
            transfers: transfers.map(|it| (it as u32, families[it].queue_count.min(2))),
            addresses: features.buffer_device_address == vk::TRUE,
            sparse: core.sparse_binding & core.sparse_residency_buffer == vk::TRUE
                && families[family].queue_flags.contains(vk::QueueFlags::SPARSE_BINDING),
            is_subset: offers(&extensions, khr::portability_subset::NAME),
        })
    }
}
