//! The copies that VMA's defragmentation leaves to its user.
//!
//! They are made as cheap as `vkCmdCopyBuffer` allows: one buffer for each block that a pass
//! touches, not one for each allocation, and one submission for the pass.

use std::collections::hash_map::{Entry, HashMap};

use ash::prelude::VkResult;
use ash::vk;
use restow_vulkan::SharedQueue;

use crate::driver::buffer_info;
use crate::subjects::Move;

/// A command buffer and the queue that it goes to.
pub(super) struct BlockCopier {
    device: ash::Device,
    queue: SharedQueue,
    pool: vk::CommandPool,
    commands: vk::CommandBuffer,
}

impl BlockCopier {
    pub(super) fn new(queue: &SharedQueue) -> VkResult<Self> {
        let (device, queue) = (queue.device().raw(), queue.clone());
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(queue.family());
        // SAFETY: the device has this family.
        let pool = unsafe { device.create_command_pool(&info, None) }?;
        let mut copier = Self { device: device.clone(), queue, pool, commands: Default::default() };
        let info = vk::CommandBufferAllocateInfo::default().command_pool(pool);
        // SAFETY: the pool is this device's, and only this value uses it.
        copier.commands =
            unsafe { device.allocate_command_buffers(&info.command_buffer_count(1)) }?[0];
        Ok(copier)
    }

    /// The memory types that its buffers can be bound to.
    pub(super) fn memory_types(&self) -> VkResult<u32> {
        let buffer = self.buffer(1)?;
        // SAFETY: the buffer is this device's, and nothing else has seen it.
        unsafe {
            let types = self.device.get_buffer_memory_requirements(buffer).memory_type_bits;
            self.device.destroy_buffer(buffer, None);
            Ok(types)
        }
    }

    fn buffer(&self, size: u64) -> VkResult<vk::Buffer> {
        // SAFETY: the size is not 0, and the usage needs no feature.
        unsafe { self.device.create_buffer(&buffer_info(size), None) }
    }

    /// Copies one pass and waits for it. After an error the process is expected to end.
    pub(super) fn copy(&mut self, moves: &[Move]) -> VkResult<()> {
        let (device, commands) = (&self.device, self.commands);
        let mut buffers = HashMap::new();
        for end in moves.iter().flatten() {
            let memory = end.allocation_info.device_memory;
            if let Entry::Vacant(entry) = buffers.entry(memory) {
                let buffer = *entry.insert(self.buffer(end.block_size)?);
                // SAFETY: the block is live, as large as the buffer, and of one of `memory_types`.
                unsafe { device.bind_buffer_memory(buffer, memory, 0) }?;
            }
        }
        let earlier_passes = vk::MemoryBarrier::default()
            .src_access_mask(vk::AccessFlags::TRANSFER_WRITE)
            .dst_access_mask(vk::AccessFlags::TRANSFER_READ | vk::AccessFlags::TRANSFER_WRITE);
        let (stage, flags) = (vk::PipelineStageFlags::TRANSFER, vk::DependencyFlags::empty());
        // SAFETY: the last submission has finished. Both ends of every move are live allocations,
        // so no target overlaps any other range. The buffers are destroyed once the queue is idle.
        unsafe {
            device.reset_command_pool(self.pool, vk::CommandPoolResetFlags::empty())?;
            device.begin_command_buffer(commands, &vk::CommandBufferBeginInfo::default())?;
            device.cmd_pipeline_barrier(commands, stage, stage, flags, &[earlier_passes], &[], &[]);
            for [source, target] in moves {
                let (source, target) = (&source.allocation_info, &target.allocation_info);
                let region = vk::BufferCopy {
                    src_offset: source.offset,
                    dst_offset: target.offset,
                    size: source.size,
                };
                let (from, to) = (buffers[&source.device_memory], buffers[&target.device_memory]);
                device.cmd_copy_buffer(commands, from, to, &[region]);
            }
            device.end_command_buffer(commands)?;
            let submit = vk::SubmitInfo::default().command_buffers(std::slice::from_ref(&commands));
            let run = |queue| {
                device.queue_submit(queue, &[submit], vk::Fence::null())?;
                device.queue_wait_idle(queue)
            };
            self.queue.with(run).map_err(|_| vk::Result::ERROR_UNKNOWN)??;
            buffers.into_values().for_each(|buffer| device.destroy_buffer(buffer, None));
        }
        Ok(())
    }
}

impl Drop for BlockCopier {
    fn drop(&mut self) {
        // SAFETY: `copy` waits for each submission, and the queue keeps the device alive.
        unsafe { self.device.destroy_command_pool(self.pool, None) }
    }
}
