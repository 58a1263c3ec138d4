//! A runtime's side of a queue: command buffers on a stream, and the device's own clock.

use std::collections::VecDeque;

use restow_storage::{StorageError, Timeline, Wait};
use restow_vulkan::ash::vk;
use restow_vulkan::{SharedQueue, VulkanDevice, VulkanStream, VulkanTimeline};

use crate::lab::{Result, TIMEOUT};

pub(crate) type Point = Wait<VulkanTimeline>;

pub(crate) struct Commands {
    pub(crate) stream: VulkanStream,
    pool: vk::CommandPool,
    clock: vk::QueryPool,
    /// Each command buffer that was submitted, by the value that ends it.
    used: VecDeque<(u64, vk::CommandBuffer)>,
    device: VulkanDevice,
}

impl Commands {
    pub(crate) fn new(queue: &SharedQueue) -> Result<Self> {
        let device = queue.device().clone();
        let pool = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
            .queue_family_index(queue.family());
        let clock = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP);
        let stream = VulkanStream::new(queue)?;
        // SAFETY: plain objects of a live device.
        let (pool, clock) = unsafe {
            let pool = device.raw().create_command_pool(&pool, None)?;
            (pool, device.raw().create_query_pool(&clock.query_count(2), None)?)
        };
        Ok(Self { stream, pool, clock, used: VecDeque::new(), device })
    }

    /// A command buffer that is recording.
    pub(crate) fn begin(&mut self) -> Result<vk::CommandBuffer> {
        let reached = self.stream.timeline().reached()?;
        let info = vk::CommandBufferAllocateInfo::default().command_pool(self.pool);
        let once = vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT;
        let device = self.device.raw();
        // SAFETY: the command buffer is new or has finished.
        unsafe {
            let commands = match self.used.pop_front_if(|(end, _)| *end <= reached) {
                Some((_, commands)) => commands,
                None => device.allocate_command_buffers(&info.command_buffer_count(1))?[0],
            };
            device.begin_command_buffer(
                commands,
                &vk::CommandBufferBeginInfo::default().flags(once),
            )?;
            Ok(commands)
        }
    }

    /// Ends and submits what [`begin`](Self::begin) gave.
    ///
    /// # Safety
    /// What it uses stays alive until `signal` has passed.
    pub(crate) unsafe fn submit(
        &mut self,
        commands: vk::CommandBuffer,
        waits: &[Point],
        signal: &Point,
    ) -> std::result::Result<(), StorageError> {
        // SAFETY: it is recording, and the caller vouches for the rest.
        unsafe {
            self.device.raw().end_command_buffer(commands).map_err(|e| self.device.error(e))?;
            self.stream.submit(&[commands], waits, signal)?;
        }
        self.used.push_back((signal.value, commands));
        Ok(())
    }

    /// Runs what `record` records, waits for it, and gives its seconds by the device's clock.
    pub(crate) fn device_time(
        &mut self,
        record: impl FnOnce(vk::CommandBuffer, &Point) -> Result,
    ) -> Result<f64> {
        let (commands, signal) = (self.begin()?, self.stream.next_signal());
        let (device, end) = (self.device.clone(), vk::PipelineStageFlags::BOTTOM_OF_PIPE);
        let mut ticks = [0u64; 2];
        // SAFETY: the work is waited for here, and the queries are reset before they are written.
        unsafe {
            device.raw().cmd_reset_query_pool(commands, self.clock, 0, 2);
            device.raw().cmd_write_timestamp(commands, end, self.clock, 0);
            record(commands, &signal)?;
            device.raw().cmd_write_timestamp(commands, end, self.clock, 1);
            self.submit(commands, &[], &signal)?;
            signal.timeline.wait(signal.value, TIMEOUT)?;
            let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
            device.raw().get_query_pool_results(self.clock, 0, &mut ticks, flags)?;
        }
        let tick = f64::from(device.properties().limits.timestamp_period);
        Ok(ticks[1].wrapping_sub(ticks[0]) as f64 * tick / 1e9)
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        let last = self.used.back().map_or(0, |&(end, _)| end);
        if self.stream.timeline().wait(last, TIMEOUT).is_ok() {
            // SAFETY: nothing is pending.
            unsafe {
                self.device.raw().destroy_command_pool(self.pool, None);
                self.device.raw().destroy_query_pool(self.clock, None);
            }
        }
    }
}
