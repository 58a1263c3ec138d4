//! The runtime's command buffers for one stream: recording, submitting and reusing them.
//!
//! Nothing here knows of handles. restow calls it to submit, and gives buffers and offsets.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ash::vk;
use restow::Submit;
use restow::storage::{StorageError, Timeline, Wait};
use restow_vulkan::{SharedQueue, VulkanDevice, VulkanStorage, VulkanStream, VulkanTimeline};

use crate::kernels::{Kernels, Launch};

type Result<T> = std::result::Result<T, StorageError>;

/// How far the host may run ahead of the device, in submissions. Two would keep the device busy if
/// all were of one length.
const IN_FLIGHT: usize = 16;
/// The same as the manager's default.
const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Commands {
    stream: VulkanStream,
    device: VulkanDevice,
    kernels: Arc<Kernels>,
    pool: vk::CommandPool,
    open: Option<vk::CommandBuffer>,
    /// Oldest first, each with the timeline value that ends it.
    submitted: VecDeque<(u64, vk::CommandBuffer)>,
}

impl Commands {
    pub(crate) fn new(queue: &SharedQueue, kernels: &Arc<Kernels>) -> Result<Self> {
        let (stream, device) = (VulkanStream::new(queue)?, queue.device().clone());
        let info = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
            .queue_family_index(queue.family());
        // SAFETY: the device has that family.
        let pool = unsafe { device.raw().create_command_pool(&info, None) };
        let pool = pool.map_err(|error| device.error(error))?;
        let (kernels, submitted) = (kernels.clone(), VecDeque::new());
        Ok(Self { stream, device, kernels, pool, open: None, submitted })
    }

    /// # Safety
    /// The launch touches nothing outside `buffers`, which stay valid until it has run.
    pub(crate) unsafe fn dispatch(
        &mut self,
        launch: Launch<'_>,
        buffers: &[vk::DescriptorBufferInfo; 3],
    ) -> Result<()> {
        let commands = self.current()?;
        // SAFETY: it is recording, and the caller vouches for the rest.
        unsafe { self.kernels.record(commands, launch, buffers) };
        Ok(())
    }

    /// Records into a reusable command buffer until [`end`](Self::end). It lasts as long as the pool.
    pub(crate) fn begin_reusable(&mut self) -> Result<()> {
        assert!(self.open.is_none(), "what was recorded before is submitted first");
        let commands = self.allocate(vk::CommandBufferLevel::SECONDARY)?;
        self.begin(commands, vk::CommandBufferUsageFlags::SIMULTANEOUS_USE).map(drop)
    }

    /// # Safety
    /// `reusable` came from this pool, and its buffers stay valid until it has run.
    pub(crate) unsafe fn execute(&mut self, reusable: vk::CommandBuffer) -> Result<()> {
        let commands = self.current()?;
        // SAFETY: it is recording, and `reusable` may be pending many times over.
        unsafe { self.device.raw().cmd_execute_commands(commands, &[reusable]) };
        Ok(())
    }

    pub(crate) fn end(&mut self) -> Result<vk::CommandBuffer> {
        let commands = self.current()?;
        self.open = None;
        // SAFETY: it is recording.
        let ended = unsafe { self.device.raw().end_command_buffer(commands) };
        ended.map(|()| commands).map_err(|error| self.device.error(error))
    }

    fn current(&mut self) -> Result<vk::CommandBuffer> {
        if let Some(commands) = self.open {
            return Ok(commands);
        }
        let commands = match self.submitted.front() {
            Some(&(end, oldest)) if self.submitted.len() == IN_FLIGHT => {
                self.timeline().wait(end, TIMEOUT)?;
                self.submitted.pop_front();
                oldest
            }
            _ => self.allocate(vk::CommandBufferLevel::PRIMARY)?,
        };
        self.begin(commands, vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT)
    }

    fn allocate(&mut self, level: vk::CommandBufferLevel) -> Result<vk::CommandBuffer> {
        let info = vk::CommandBufferAllocateInfo::default().command_pool(self.pool).level(level);
        // SAFETY: `&mut self` gives the pool to this thread alone.
        let made =
            unsafe { self.device.raw().allocate_command_buffers(&info.command_buffer_count(1)) };
        made.map(|made| made[0]).map_err(|error| self.device.error(error))
    }

    fn begin(
        &mut self,
        commands: vk::CommandBuffer,
        usage: vk::CommandBufferUsageFlags,
    ) -> Result<vk::CommandBuffer> {
        let nothing = vk::CommandBufferInheritanceInfo::default();
        let info = vk::CommandBufferBeginInfo::default().flags(usage).inheritance_info(&nothing);
        // SAFETY: it is new, or its work has ended and the pool lets it be reset.
        let begun = unsafe { self.device.raw().begin_command_buffer(commands, &info) };
        begun.map_err(|error| self.device.error(error))?;
        Ok(*self.open.insert(commands))
    }
}

impl Submit<VulkanStorage> for Commands {
    fn timeline(&self) -> &VulkanTimeline {
        self.stream.timeline()
    }

    fn submit(&mut self, waits: &[Wait<VulkanTimeline>], end: &Wait<VulkanTimeline>) -> Result<()> {
        let commands = self.end()?;
        // SAFETY: those who recorded vouched for the buffers, and `drop` waits for the rest.
        unsafe { self.stream.submit(&[commands], waits, end) }?;
        self.submitted.push_back((end.value, commands));
        Ok(())
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        let last = self.submitted.back().map_or(0, |&(end, _)| end);
        match self.timeline().wait(last, TIMEOUT) {
            // SAFETY: none of its command buffers is pending.
            Ok(()) | Err(StorageError::DeviceLost) => unsafe {
                self.device.raw().destroy_command_pool(self.pool, None);
            },
            // The work may still be running, so its pipelines and its device must stay.
            Err(_) => std::mem::forget(self.kernels.clone()),
        }
    }
}
