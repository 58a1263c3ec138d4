//! Opens a device for examples, tests and tools. A runtime brings its own instead.
//!
//! The device is destroyed with the last object made from it, so none of this needs `unsafe`.

mod error;
mod info;
mod instance;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use ash::vk;
use restow_storage::StorageError;

pub use error::OpenError;
use info::Candidate;
pub use info::GpuInfo;
pub use instance::Validation;
use instance::{Instance, Log};

use crate::{
    DeviceDesc, SharedQueue, StorageOptions, VulkanDevice, VulkanQueue, VulkanStorage, lock,
};

/// Which device to open, and how.
#[derive(Clone, Debug)]
#[must_use]
pub struct GpuOptions {
    device: String,
    queues: u32,
    validation: Validation,
}

impl GpuOptions {
    /// The best device, or the one that `RESTOW_DEVICE` names, with one queue. Validation is
    /// [`Validation::Abort`] if `RESTOW_VALIDATE` is set to anything but `0`, and otherwise off.
    pub fn new() -> Self {
        let variable = |name| std::env::var(name).unwrap_or_default();
        let off = matches!(&*variable("RESTOW_VALIDATE"), "" | "0");
        let validation = if off { Validation::Off } else { Validation::Abort };
        Self { device: variable("RESTOW_DEVICE"), queues: 1, validation }
    }

    /// The device, by its [index](GpuInfo::index) or a part of its name.
    pub fn device(mut self, index_or_name: &str) -> Self {
        index_or_name.clone_into(&mut self.device);
        self
    }

    /// How many compute queues to open, if the device has that many in one family.
    pub fn queues(mut self, count: u32) -> Self {
        self.queues = count;
        self
    }

    /// Overrides `RESTOW_VALIDATE`.
    pub fn validation(mut self, validation: Validation) -> Self {
        self.validation = validation;
        self
    }
}

impl Default for GpuOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// An open device, with every feature of its [`GpuInfo`] enabled. What is made from it keeps the
/// device alive, so it may be dropped first.
#[derive(Clone, Debug)]
pub struct Gpu {
    info: GpuInfo,
    queues: Vec<SharedQueue>,
    sparse_queue: Option<SharedQueue>,
    spill_queues: Option<[SharedQueue; 2]>,
    log: Arc<Log>,
}

struct Owner {
    device: ash::Device,
    instance: Instance,
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: every object and queue of the device holds its owner, so none is left in use.
        unsafe {
            let _ = self.device.device_wait_idle();
            self.device.destroy_device(None);
        }
    }
}

impl Gpu {
    /// The devices that restow can use, best first: discrete, integrated, and software last.
    ///
    /// # Errors
    /// [`OpenError::NoLoader`], [`OpenError::NoDevice`] without a driver, or the driver's failure.
    pub fn list() -> Result<Vec<GpuInfo>, OpenError> {
        let instance = Instance::new(Validation::Off)?;
        Ok(info::candidates(&instance.raw)?.into_iter().map(|one| one.info).collect())
    }

    /// Opens a device with [`GpuOptions::new`].
    ///
    /// # Errors
    /// As [`open`](Self::open).
    pub fn new() -> Result<Self, OpenError> {
        Self::open(&GpuOptions::new())
    }

    /// Opens a device, which can take a second.
    ///
    /// # Errors
    /// The [`OpenError`] says what is missing.
    pub fn open(options: &GpuOptions) -> Result<Self, OpenError> {
        let instance = Instance::new(options.validation)?;
        let chosen = info::pick(info::candidates(&instance.raw)?, &options.device)?;
        let Candidate { info, physical, family, .. } = &chosen;
        let working = options.queues.clamp(1, chosen.families[*family as usize].queue_count);
        let sparse = sparse_queue(&chosen, working);
        let mut counts = BTreeMap::from([(*family, working)]);
        let spill = spill_queues(&chosen, working, sparse);
        for (family, index) in sparse.into_iter().chain(spill.into_iter().flatten()) {
            counts.insert(family, counts.get(&family).map_or(0, |&count| count).max(index + 1));
        }

        let device = create_device(&instance.raw, &chosen, &counts)?;
        let owner = Arc::new(Owner { device, instance });
        let desc = DeviceDesc::new(*family)
            .queue_family(spill.map_or(*family, |[(family, _), _]| family))
            .device_addresses(info.device_addresses)
            .sparse_residency(info.sparse_residency)
            .keep_alive(owner.clone());
        // SAFETY: `create_device` enabled what `desc` claims, and the owner is kept alive.
        let device =
            unsafe { VulkanDevice::new(&owner.instance.raw, *physical, &owner.device, desc) }?;
        let mut opened = BTreeMap::new();
        let mut share = |(family, index)| {
            // SAFETY: the queue was asked for, and this is the only lock that it is given.
            let open = || unsafe {
                let queue = device.raw().get_device_queue(family, index);
                SharedQueue::new(&device, family, Arc::new(Mutex::new(queue)))
            };
            opened.entry((family, index)).or_insert_with(open).clone()
        };
        Ok(Self {
            info: info.clone(),
            queues: (0..working).map(|index| share((*family, index))).collect(),
            sparse_queue: sparse.map(&mut share),
            spill_queues: spill.map(|both| both.map(share)),
            log: owner.instance.log.clone(),
        })
    }

    /// What the device is and has.
    pub fn info(&self) -> &GpuInfo {
        &self.info
    }

    /// The device.
    pub fn device(&self) -> &VulkanDevice {
        self.queues[0].device()
    }

    /// A compute queue. Indices wrap around, so code for two queues also runs on a device with one.
    pub fn queue(&self, index: usize) -> &SharedQueue {
        &self.queues[index % self.queues.len()]
    }

    /// The queue for sparse binds, if the device has sparse residency.
    pub fn sparse_queue(&self) -> Option<&SharedQueue> {
        self.sparse_queue.as_ref()
    }

    /// The default options, with arenas and queues for spilling if the device has them.
    pub fn storage_options(&self) -> StorageOptions {
        let options =
            self.sparse_queue.iter().fold(StorageOptions::new(), StorageOptions::sparse_queue);
        self.spill_queues
            .iter()
            .fold(options, |options, [fetch, out]| options.spill_queues(fetch, out))
    }

    /// A new storage with [`storage_options`](Self::storage_options).
    ///
    /// # Errors
    /// As [`VulkanStorage::new`].
    pub fn storage(&self) -> Result<VulkanStorage, StorageError> {
        VulkanStorage::new(self.device(), &self.storage_options())
    }

    /// A new copy queue on queue 0, with the best engine.
    ///
    /// # Errors
    /// As [`VulkanQueue::new`].
    pub fn copy_queue(&self) -> Result<VulkanQueue, StorageError> {
        VulkanQueue::new(self.queue(0))
    }

    /// Two new copy queues to fetch and to copy out on, on the device's copy engines if it has any. A manager
    /// that spills takes such a pair from [`storage`](Self::storage) by itself.
    ///
    /// # Errors
    /// As [`VulkanQueue::new`].
    pub fn spill_queues(&self) -> Result<[VulkanQueue; 2], StorageError> {
        let shared = || [0, 0].map(|index| self.queue(index).clone());
        SharedQueue::for_spilling(&self.spill_queues.clone().unwrap_or_else(shared))
    }

    /// The warnings and errors so far, under [`Validation::Collect`].
    pub fn validation_messages(&self) -> Vec<String> {
        lock(&self.log.messages).clone()
    }
}

/// The family and index of the queue for binds: one that does no other work, if there is any.
fn sparse_queue(chosen: &Candidate, working: u32) -> Option<(u32, u32)> {
    let binding = (0..).zip(&chosen.families).filter(|(_, properties)| {
        chosen.info.sparse_residency
            && properties.queue_flags.contains(vk::QueueFlags::SPARSE_BINDING)
    });
    let choices = binding.map(|(family, properties)| {
        let taken = if family == chosen.family { working } else { 0 };
        let busy = taken == properties.queue_count;
        (busy, family, if busy { 0 } else { taken })
    });
    choices.min().map(|(_, family, index)| (family, index))
}

/// The family and index of the queues for spilling: of a family that only copies, or else spare compute queues,
/// or else the only queue. One of several working queues will not do: a runtime may hold its lock and call the
/// manager, which takes the spill queues' locks after the copy queue's.
fn spill_queues(
    chosen: &Candidate,
    working: u32,
    sparse: Option<(u32, u32)>,
) -> Option<[(u32, u32); 2]> {
    use vk::QueueFlags as Can;
    let copiers = (0..)
        .zip(&chosen.families)
        .filter(|(_, properties)| (properties.queue_flags & !Can::SPARSE_BINDING) == Can::TRANSFER);
    let compute = (chosen.family, &chosen.families[chosen.family as usize]);
    let mut spare = copiers.chain([compute]).map(|(family, properties)| {
        let first = if family == chosen.family { working } else { 0 };
        (first..properties.queue_count)
            .map(move |index| (family, index))
            .filter(|&it| Some(it) != sparse)
    });
    let own = spare
        .find_map(|mut queues| queues.next().map(|fetch| [fetch, queues.next().unwrap_or(fetch)]));
    own.or((working == 1).then_some([(chosen.family, 0); 2]))
}

fn create_device(
    instance: &ash::Instance,
    chosen: &Candidate,
    queue_counts: &BTreeMap<u32, u32>,
) -> Result<ash::Device, OpenError> {
    let priorities = vec![1.0; queue_counts.values().sum::<u32>() as usize];
    let queues = queue_counts.iter().map(|(&family, &count)| {
        let info = vk::DeviceQueueCreateInfo::default().queue_family_index(family);
        info.queue_priorities(&priorities[..count as usize])
    });
    let queues: Vec<_> = queues.collect();
    let subset = chosen.subset.then_some(ash::khr::portability_subset::NAME.as_ptr());
    let features = vk::PhysicalDeviceFeatures::default()
        .shader_int64(chosen.info.shader_int64)
        .sparse_binding(chosen.info.sparse_residency)
        .sparse_residency_buffer(chosen.info.sparse_residency);
    let mut newer = vk::PhysicalDeviceVulkan12Features::default()
        .timeline_semaphore(true)
        .buffer_device_address(chosen.info.device_addresses);
    let info = vk::DeviceCreateInfo::default()
        .queue_create_infos(&queues)
        .enabled_extension_names(subset.as_slice())
        .enabled_features(&features)
        .push_next(&mut newer);
    // SAFETY: the device listed every queue, feature and extension that is asked for.
    Ok(unsafe { instance.create_device(chosen.physical, &info, None) }?)
}
