//! restow's signals, waits and submissions on the queue that the stock runtime submits to through wgpu.

use ash::vk;
use cubecl_wgpu::wgpu::hal::api::Vulkan;
use cubecl_wgpu::wgpu::{self, hal};
use restow::storage::packing::{PackJob, PackSubmission};
use restow::storage::{CopyList, CopyQueue, StorageError, Wait};
use restow_vulkan::{VulkanQueue, VulkanStorage, VulkanTimeline};

use crate::order::{AnyTimeline, Lane, Queues};
use crate::stock_server::{StockServer, storage_error};

type Result<T = ()> = std::result::Result<T, StorageError>;

/// The stock runtime submits this many launches at once, so a signal after them costs no extra flush.
const LAUNCHES_PER_SIGNAL: u32 = 32;

#[derive(Clone)]
pub(super) struct StockQueue {
    pub(super) stock: StockServer,
    pub(super) queue: wgpu::Queue,
}

impl StockQueue {
    /// Submits all that the stock runtime has been handed, and the semaphore that `add` adds after that.
    fn submit_with(&self, add: impl FnOnce(&hal::vulkan::Queue)) -> Result {
        self.stock.call(|server, stream| server.flush(stream)).map_err(storage_error)?;
        // SAFETY: the queue is only given semaphores.
        add(&unsafe { self.queue.as_hal::<Vulkan>() }.expect("it is on Vulkan"));
        // This also takes the writes that wgpu has staged, which a flush with no launch leaves behind.
        self.queue.submit([]);
        Ok(())
    }

    /// Runs `submit`, which goes to the `VkQueue` directly, after all that the stock runtime has been handed.
    fn between_submissions<T>(&self, submit: impl FnOnce() -> Result<T>) -> Result<T> {
        self.submit_with(|_| {})?;
        // wgpu waits only for its own submissions, so one of those must follow.
        submit().inspect(|_| _ = self.queue.submit([]))
    }
}

pub(super) struct VulkanQueues {
    pub(super) stock: StockQueue,
    pub(super) signals: VulkanTimeline,
    pub(super) lanes: [VulkanTimeline; 2],
}

impl Queues for VulkanQueues {
    fn launches_per_signal(&self) -> u32 {
        LAUNCHES_PER_SIGNAL
    }

    fn signal(&mut self, value: u64) -> Result {
        self.stock.submit_with(|queue| queue.add_signal_semaphore(self.signals.raw(), Some(value)))
    }

    fn hold_back(&mut self, lane: Lane, value: u64) -> Result {
        let (lane, all) = (self.lanes[lane as usize].raw(), vk::PipelineStageFlags::ALL_COMMANDS);
        self.stock.submit_with(|queue| queue.add_wait_semaphore(lane, Some(value), all))
    }

    fn timeline(&self, lane: Option<Lane>) -> &dyn AnyTimeline {
        lane.map_or(&self.signals, |lane| &self.lanes[lane as usize])
    }
}

/// restow's copy queue on the stock runtime's own `VkQueue`. Its barriers order it against wgpu's work.
pub(super) struct InOrder {
    pub(super) stock: StockQueue,
    pub(super) own: VulkanQueue,
}

impl CopyQueue<VulkanStorage> for InOrder {
    fn timeline(&self) -> &VulkanTimeline {
        self.own.timeline()
    }

    fn submit(
        &mut self,
        storage: &VulkanStorage,
        list: &CopyList,
        waits: &[Wait<VulkanTimeline>],
    ) -> Result<u64> {
        self.stock.between_submissions(|| self.own.submit(storage, list, waits))
    }

    fn start_packing(&mut self) -> Result<bool> {
        self.own.start_packing()
    }

    fn submit_packing(
        &mut self,
        storage: &VulkanStorage,
        jobs: &[PackJob],
        waits: &[Wait<VulkanTimeline>],
    ) -> Result<PackSubmission> {
        self.stock.between_submissions(|| self.own.submit_packing(storage, jobs, waits))
    }
}
