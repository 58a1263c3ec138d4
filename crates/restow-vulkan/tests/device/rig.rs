//! A storage and a copy queue, with ways to put bytes in and get them out.

use std::time::Duration;

use restow_storage::{
    CopyList, CopyQueue, MappingMut, Memory, PageId, PageRequest, Storage, StorageCopy,
    StorageError, StorageRange, Timeline, Wait,
};
use restow_vulkan::ash::vk;
use restow_vulkan::{
    CopyEngine, Gpu, SharedQueue, VulkanDevice, VulkanQueue, VulkanStorage, VulkanTimeline,
};

pub(crate) const ENGINES: [CopyEngine; 2] = [CopyEngine::Transfer, CopyEngine::Shader];
pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const LONG: Duration = Duration::from_secs(60);

pub(crate) fn gpu() -> Gpu {
    Gpu::new().unwrap_or_else(|error| panic!("{error}"))
}

/// Bytes that differ with the seed and repeat nowhere.
pub(crate) fn noise(seed: u64, size: u64) -> Vec<u8> {
    let mut bytes = vec![0; size as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub(crate) fn copy(source: (PageId, u64), target: (PageId, u64), size: u64) -> StorageCopy {
    let [source, target] = [source, target].map(|(page, at)| StorageRange::new(page, at, size));
    StorageCopy { source, target }
}

pub(crate) struct Rig {
    pub(crate) storage: VulkanStorage,
    pub(crate) queue: VulkanQueue,
}

impl Rig {
    pub(crate) fn new(gpu: &Gpu, engine: CopyEngine) -> Self {
        let queue = VulkanQueue::with_engine(gpu.queue(0), engine).unwrap();
        Self { storage: gpu.storage().unwrap(), queue }
    }

    pub(crate) fn page(&mut self, size: u64, memory: Memory) -> Result<PageId, StorageError> {
        Ok(self.storage.allocate(&PageRequest::new(size.next_multiple_of(256), memory))?.id)
    }

    /// A page of device memory that holds `bytes`.
    pub(crate) fn filled(&mut self, bytes: &[u8]) -> PageId {
        let page = self.page(bytes.len() as u64, Memory::Device).unwrap();
        self.write(page, 0, bytes).unwrap();
        page
    }

    /// `size`, rounded up to what the device can copy.
    pub(crate) fn whole_words(&self, size: u64) -> u64 {
        size.next_multiple_of(self.storage.limits().copy_alignment)
    }

    pub(crate) fn run(&mut self, list: &CopyList) -> Result<(), StorageError> {
        let end = self.queue.submit(&self.storage, list, &[])?;
        self.queue.timeline().wait(end, LONG)
    }

    pub(crate) fn write(
        &mut self,
        page: PageId,
        at: u64,
        bytes: &[u8],
    ) -> Result<(), StorageError> {
        let size = bytes.len() as u64;
        let staging = self.page(size, Memory::Upload)?;
        let mut mapping = self.storage.map_mut(StorageRange::new(staging, 0, size))?;
        mapping.copy_from_slice(bytes);
        mapping.finish()?;
        self.run(&CopyList::from_iter([copy((staging, 0), (page, at), self.whole_words(size))]))?;
        self.storage.release(staging);
        Ok(())
    }

    pub(crate) fn read(
        &mut self,
        page: PageId,
        at: u64,
        size: u64,
    ) -> Result<Vec<u8>, StorageError> {
        let staging = self.page(size, Memory::Readback)?;
        self.run(&CopyList::from_iter([copy((page, at), (staging, 0), self.whole_words(size))]))?;
        let bytes = self.storage.map(StorageRange::new(staging, 0, size))?.to_vec();
        self.storage.release(staging);
        Ok(bytes)
    }

    #[track_caller]
    pub(crate) fn assert_holds(&mut self, page: PageId, at: u64, expected: &[u8]) {
        let bytes = self.read(page, at, expected.len() as u64).unwrap();
        let wrong = bytes.iter().zip(expected).position(|(byte, expected)| byte != expected);
        assert_eq!(wrong, None, "the first wrong byte, with the {} engine", self.queue.engine());
    }
}

/// Holds back the work that waits for it, until it is opened or dropped.
pub(crate) struct Gate(pub(crate) [Wait<VulkanTimeline>; 1], VulkanDevice);

impl Gate {
    pub(crate) fn new(device: &VulkanDevice) -> Self {
        Self([Wait { timeline: VulkanTimeline::new(device).unwrap(), value: 1 }], device.clone())
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        let signal =
            vk::SemaphoreSignalInfo::default().semaphore(self.0[0].timeline.raw()).value(1);
        // SAFETY: nothing else signals this timeline.
        unsafe { self.1.raw().signal_semaphore(&signal) }.unwrap();
    }
}

/// Command buffers as a runtime would make them.
pub(crate) struct Commands(vk::CommandPool, SharedQueue);

impl Commands {
    pub(crate) fn new(queue: &SharedQueue) -> Self {
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(queue.family());
        // SAFETY: the family is the device's.
        let pool = unsafe { queue.device().raw().create_command_pool(&info, None) };
        Self(pool.unwrap(), queue.clone())
    }

    pub(crate) fn record<T>(
        &mut self,
        record: impl FnOnce(vk::CommandBuffer) -> T,
    ) -> (vk::CommandBuffer, T) {
        let device = self.1.device().raw();
        let info = vk::CommandBufferAllocateInfo::default().command_pool(self.0);
        // SAFETY: a new command buffer of a pool that only this thread uses.
        unsafe {
            let commands =
                device.allocate_command_buffers(&info.command_buffer_count(1)).unwrap()[0];
            device.begin_command_buffer(commands, &Default::default()).unwrap();
            let result = record(commands);
            device.end_command_buffer(commands).unwrap();
            (commands, result)
        }
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        let device = self.1.device().raw();
        // SAFETY: the queue is locked while it is waited for, and then nothing is pending.
        unsafe {
            self.1.with(|queue| device.queue_wait_idle(queue)).unwrap().unwrap();
            device.destroy_command_pool(self.0, None);
        }
    }
}
