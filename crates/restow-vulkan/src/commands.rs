//! Command pools and global barriers.

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};
use restow_storage::StorageError;

use crate::{SharedQueue, VulkanDevice, require};

/// Some stages, and how they read and write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Scope {
    stages: Stage,
    reads: Access,
    writes: Access,
}

impl Scope {
    pub(crate) const DEVICE: Self =
        Self::new(Stage::ALL_COMMANDS, Access::MEMORY_READ, Access::MEMORY_WRITE);
    pub(crate) const HOST: Self = Self::new(Stage::HOST, Access::HOST_READ, Access::HOST_WRITE);
    pub(crate) const TRANSFER: Self =
        Self::new(Stage::TRANSFER, Access::TRANSFER_READ, Access::TRANSFER_WRITE);
    pub(crate) const SHADER: Self =
        Self::new(Stage::COMPUTE_SHADER, Access::SHADER_READ, Access::SHADER_WRITE);

    const fn new(stages: Stage, reads: Access, writes: Access) -> Self {
        Self { stages, reads, writes }
    }

    pub(crate) fn and(self, other: Self) -> Self {
        Self::new(self.stages | other.stages, self.reads | other.reads, self.writes | other.writes)
    }
}

/// Orders all that came `before` on the queue, in any command buffer, against all that comes `after`.
///
/// # Safety
/// `commands` is recording, outside a render pass, for a queue that has both scopes' stages.
pub(crate) unsafe fn barrier(
    device: &ash::Device,
    commands: vk::CommandBuffer,
    before: Scope,
    after: Scope,
) {
    let memory = [vk::MemoryBarrier::default()
        .src_access_mask(before.writes)
        .dst_access_mask(after.reads | after.writes)];
    let (from, to, flags) = (before.stages, after.stages, vk::DependencyFlags::empty());
    // SAFETY: each scope's accesses belong to its stages, and the caller vouches for the rest.
    unsafe { device.cmd_pipeline_barrier(commands, from, to, flags, &memory, &[], &[]) };
}

/// A command pool and its buffers. Its owner drops it only when none of them is pending.
#[derive(Debug)]
pub(crate) struct CommandPool {
    raw: vk::CommandPool,
    idle: Vec<vk::CommandBuffer>,
    device: VulkanDevice,
}

impl CommandPool {
    pub(crate) fn new(queue: &SharedQueue) -> Result<Self, StorageError> {
        let device = queue.device();
        let shares = device.facts().families.contains(&queue.family());
        require(shares, "the queue's family is not in the DeviceDesc")?;
        let info = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
            .queue_family_index(queue.family());
        // SAFETY: the device has a queue in this family.
        let raw = device.check(unsafe { device.raw().create_command_pool(&info, None) })?;
        Ok(Self { raw, idle: Vec::new(), device: device.clone() })
    }

    /// Begins a command buffer, lets `record` fill it, and ends it.
    pub(crate) fn record(
        &mut self,
        usage: vk::CommandBufferUsageFlags,
        record: impl FnOnce(vk::CommandBuffer),
    ) -> Result<vk::CommandBuffer, StorageError> {
        let device = self.device.raw();
        let info =
            vk::CommandBufferAllocateInfo::default().command_pool(self.raw).command_buffer_count(1);
        let commands = match self.idle.pop() {
            Some(commands) => commands,
            // SAFETY: `&mut self` is the pool's lock.
            None => self.device.check(unsafe { device.allocate_command_buffers(&info) })?[0],
        };
        let begin = vk::CommandBufferBeginInfo::default().flags(usage);
        // SAFETY: an idle buffer is not pending, and this pool's buffers reset when begun.
        let recorded = unsafe { device.begin_command_buffer(commands, &begin) }.and_then(|()| {
            record(commands);
            // SAFETY: it is recording.
            unsafe { device.end_command_buffer(commands) }
        });
        if recorded.is_err() {
            // SAFETY: it was never submitted. Its state is in doubt, so it is not used again.
            unsafe { device.free_command_buffers(self.raw, &[commands]) };
        }
        self.device.check(recorded).map(|()| commands)
    }

    /// Has `count` command buffers idle, for which the driver has already found memory.
    pub(crate) fn warm(&mut self, count: usize) -> Result<(), StorageError> {
        let device = self.device.clone();
        // SAFETY: it is recording, and every queue has these stages.
        let touch = |it| unsafe { barrier(device.raw(), it, Scope::DEVICE, Scope::DEVICE) };
        let warmed = (0..count).map(|_| self.record(vk::CommandBufferUsageFlags::empty(), touch));
        self.idle = warmed.collect::<Result<_, _>>()?;
        Ok(())
    }

    /// Takes back a command buffer.
    ///
    /// # Safety
    /// [`record`](Self::record) gave it, and it is not pending.
    pub(crate) unsafe fn recycle(&mut self, commands: vk::CommandBuffer) {
        self.idle.push(commands);
    }
}

impl Drop for CommandPool {
    fn drop(&mut self) {
        // SAFETY: none of its buffers is pending.
        unsafe { self.device.raw().destroy_command_pool(self.raw, None) };
    }
}
