//! The same device behind a function table that counts its host waits and times its allocator.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use restow_vulkan::ash::{self, vk};
use restow_vulkan::{
    DeviceDesc, Gpu, QueueLock, SharedQueue, StorageOptions, VulkanDevice, VulkanStorage,
};

use crate::lab::Result;

static REAL: OnceLock<ash::Device> = OnceLock::new();
static ALLOCATOR_NANOSECONDS: AtomicU64 = AtomicU64::new(0);
static WAITS: AtomicU64 = AtomicU64::new(0);

/// The seconds spent in `vkAllocateMemory` and `vkFreeMemory` so far.
pub(crate) fn allocator_time() -> f64 {
    ALLOCATOR_NANOSECONDS.load(Relaxed) as f64 / 1e9
}

/// The calls of `vkWaitSemaphores` so far, which is the only way that the back end waits.
pub(crate) fn waits() -> u64 {
    WAITS.load(Relaxed)
}

fn real() -> &'static ash::Device {
    REAL.get().expect("it is set before the table is made")
}

fn charged<T>(call: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = call();
    ALLOCATOR_NANOSECONDS.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
    result
}

unsafe extern "system" fn allocate(
    device: vk::Device,
    info: *const vk::MemoryAllocateInfo<'_>,
    callbacks: *const vk::AllocationCallbacks<'_>,
    memory: *mut vk::DeviceMemory,
) -> vk::Result {
    // SAFETY: the arguments are passed on as they came.
    charged(|| unsafe { (real().fp_v1_0().allocate_memory)(device, info, callbacks, memory) })
}

unsafe extern "system" fn free(
    device: vk::Device,
    memory: vk::DeviceMemory,
    callbacks: *const vk::AllocationCallbacks<'_>,
) {
    // SAFETY: the arguments are passed on as they came.
    charged(|| unsafe { (real().fp_v1_0().free_memory)(device, memory, callbacks) });
}

unsafe extern "system" fn wait(
    device: vk::Device,
    info: *const vk::SemaphoreWaitInfo<'_>,
    timeout: u64,
) -> vk::Result {
    WAITS.fetch_add(1, Relaxed);
    // SAFETY: the arguments are passed on as they came.
    unsafe { (real().fp_v1_2().wait_semaphores)(device, info, timeout) }
}

pub(crate) struct Metered {
    pub(crate) queues: [SharedQueue; 2],
    options: StorageOptions,
}

impl Metered {
    /// A process meters one device only.
    pub(crate) fn new(gpu: &Gpu) -> Result<Self> {
        let (info, plain) = (gpu.info(), gpu.device());
        let real = REAL.get_or_init(|| plain.raw().clone());
        let table = ash::Device::from_parts_1_3(
            real.handle(),
            ash::DeviceFnV1_0 { allocate_memory: allocate, free_memory: free, ..*real.fp_v1_0() },
            real.fp_v1_1().clone(),
            ash::DeviceFnV1_2 { wait_semaphores: wait, ..*real.fp_v1_2() },
            real.fp_v1_3().clone(),
        );
        let desc = DeviceDesc::new(gpu.queue(0).family())
            .sparse_residency(info.sparse_residency)
            .device_addresses(info.device_addresses);
        // SAFETY: these are the helper's device and queues. Each queue keeps both alive, and locks.
        unsafe {
            let desc = desc.keep_alive(Arc::new(plain.clone()));
            let device = VulkanDevice::new(plain.instance(), plain.physical(), &table, desc)?;
            let share = |queue: &SharedQueue| {
                let lock: Arc<dyn QueueLock> = Arc::new(queue.clone());
                SharedQueue::new(&device, queue.family(), lock)
            };
            let options = match gpu.sparse_queue() {
                Some(queue) => StorageOptions::new().sparse_queue(&share(queue)),
                None => StorageOptions::new(),
            };
            Ok(Self { queues: [0, 1].map(|index| share(gpu.queue(index))), options })
        }
    }

    pub(crate) fn storage(&self) -> Result<VulkanStorage> {
        Ok(VulkanStorage::new(self.queues[0].device(), &self.options)?)
    }
}
