//! One way across the link: a queue of copies, and the timeline semaphore that counts them.
//!
//! A device is never closed, so nothing here is destroyed.

use std::collections::VecDeque;

use ash::prelude::VkResult;
use ash::vk;

/// A timeline semaphore, and a value of it.
pub(super) type Moment = (vk::Semaphore, u64);

/// A buffer, and an offset in it.
pub(super) type Address = (vk::Buffer, u64);

pub(super) struct Lane {
    device: ash::Device,
    queue: vk::Queue,
    pool: vk::CommandPool,
    pub(super) timeline: vk::Semaphore,
    /// The value that its last copy signals.
    pub(super) submitted: u64,
    /// Each with the value at which it is idle again, oldest first.
    commands: VecDeque<(u64, vk::CommandBuffer)>,
}

pub(super) fn new_timeline(device: &ash::Device) -> VkResult<vk::Semaphore> {
    let mut kind =
        vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
    let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
    // SAFETY: wgpu enables timeline semaphores on every device of Vulkan 1.2.
    unsafe { device.create_semaphore(&info, None) }
}

impl Lane {
    /// # Safety
    /// The device has that queue, and its submissions take a lock.
    pub(super) unsafe fn new(device: &ash::Device, family: u32, index: u32) -> VkResult<Self> {
        let info = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
            .queue_family_index(family);
        // SAFETY: the caller vouches for the queue.
        let (queue, pool) = unsafe {
            (device.get_device_queue(family, index), device.create_command_pool(&info, None)?)
        };
        let (device, timeline) = (device.clone(), new_timeline(device)?);
        Ok(Self { device, queue, pool, timeline, submitted: 0, commands: VecDeque::new() })
    }

    /// Submits a copy, to run after the moments and after this lane's earlier copies. Returns its value.
    ///
    /// # Safety
    /// Both ranges lie in buffers that this lane's family may use and that outlive the copy. The moments
    /// have been submitted, and cover all other use that conflicts with it.
    pub(super) unsafe fn copy(
        &mut self,
        [source, target]: [Address; 2],
        size: u64,
        after: [Moment; 2],
    ) -> VkResult<u64> {
        let (commands, value) = (self.idle_commands()?, self.submitted + 1);
        self.commands.push_back((value, commands));
        let once = vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT;
        let region = vk::BufferCopy { src_offset: source.1, dst_offset: target.1, size };
        use vk::{AccessFlags as Access, PipelineStageFlags as Stage};
        let written = vk::MemoryBarrier::default()
            .src_access_mask(Access::TRANSFER_WRITE)
            .dst_access_mask(Access::TRANSFER_READ | Access::TRANSFER_WRITE | Access::HOST_READ);

        let (semaphores, values) = (after.map(|it| it.0), after.map(|it| it.1));
        let (buffers, signal, signal_value) = ([commands], [self.timeline], [value]);
        let mut counts = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&values)
            .signal_semaphore_values(&signal_value);
        let submission = vk::SubmitInfo::default()
            .wait_semaphores(&semaphores)
            .wait_dst_stage_mask(&[Stage::ALL_COMMANDS; 2])
            .command_buffers(&buffers)
            .signal_semaphores(&signal)
            .push_next(&mut counts);
        // SAFETY: the command buffer is idle, and the caller vouches for the copy.
        unsafe {
            let (device, later) = (&self.device, Stage::TRANSFER | Stage::HOST);
            device.begin_command_buffer(
                commands,
                &vk::CommandBufferBeginInfo::default().flags(once),
            )?;
            device.cmd_copy_buffer(commands, source.0, target.0, &[region]);
            let flags = vk::DependencyFlags::empty();
            device.cmd_pipeline_barrier(
                commands,
                Stage::TRANSFER,
                later,
                flags,
                &[written],
                &[],
                &[],
            );
            device.end_command_buffer(commands)?;
            device.queue_submit(self.queue, &[submission], vk::Fence::null())?;
        }
        self.submitted = value;
        Ok(value)
    }

    /// The value of the last copy that has run.
    pub(super) fn reached(&self) -> VkResult<u64> {
        // SAFETY: the semaphore is this device's.
        unsafe { self.device.get_semaphore_counter_value(self.timeline) }
    }

    /// Blocks until the copy of that value has run.
    pub(super) fn wait(&self, value: u64) -> VkResult<()> {
        let (semaphores, values) = ([self.timeline], [value]);
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        // SAFETY: the semaphore is this device's.
        unsafe { self.device.wait_semaphores(&info, u64::MAX) }
    }

    fn idle_commands(&mut self) -> VkResult<vk::CommandBuffer> {
        let one = vk::CommandBufferAllocateInfo::default().command_buffer_count(1);
        let reached = self.reached()?;
        // SAFETY: the pool is this device's, and only this lane uses it.
        unsafe {
            match self.commands.pop_front_if(|(busy_until, _)| *busy_until <= reached) {
                Some((_, commands)) => Ok(commands),
                None => Ok(self.device.allocate_command_buffers(&one.command_pool(self.pool))?[0]),
            }
        }
    }
}
