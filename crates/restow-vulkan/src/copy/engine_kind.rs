//! The two ways to copy, and which of them suits a queue.

use std::fmt;

use ash::vk;

use crate::SharedQueue;

/// How a [`VulkanQueue`](crate::VulkanQueue) copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CopyEngine {
    /// `vkCmdCopyBuffer`. It works everywhere, but a GPU pays microseconds for each region.
    Transfer,
    /// One compute dispatch for each wave, through device addresses. Copies to or from staging,
    /// and bytes that are not whole 16-byte vectors on both sides, still use `vkCmdCopyBuffer`.
    Shader,
}

impl CopyEngine {
    /// The faster engine on this queue: the shader on a GPU that can run it.
    pub fn best(queue: &SharedQueue) -> Self {
        let software = queue.device().properties().device_type == vk::PhysicalDeviceType::CPU;
        if Self::Shader.is_supported(queue) && !software { Self::Shader } else { Self::Transfer }
    }

    /// Whether it can run on this queue.
    pub fn is_supported(self, queue: &SharedQueue) -> bool {
        use vk::QueueFlags as Can;
        match self {
            Self::Transfer => {
                queue.flags().intersects(Can::TRANSFER | Can::COMPUTE | Can::GRAPHICS)
            }
            Self::Shader => {
                queue.device().facts().addresses && queue.flags().contains(Can::COMPUTE)
            }
        }
    }
}

impl fmt::Display for CopyEngine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Transfer => "transfer",
            Self::Shader => "shader",
        })
    }
}
