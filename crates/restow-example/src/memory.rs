//! The memory glue: all that the runtime needs for two streams, moves and spilling.

use ash::vk;
use restow::{Config, Lanes, Manager, Resolved, Result};
use restow_vulkan::{VulkanQueue, VulkanStorage};

use crate::{Device, commands::Commands};

pub(crate) type Memory = Lanes<VulkanStorage, Commands>;

pub(crate) fn open(device: &Device, config: Config) -> Result<Memory> {
    let manager = Manager::new(VulkanStorage::new(&device.lent, &device.options)?, config)?;
    let [first, second] = device.queues.each_ref().map(|it| Commands::new(it, &device.kernels));
    Lanes::new(manager, VulkanQueue::new(&device.queues[0])?, [first?, second?])
}

pub(crate) fn descriptor(place: &Resolved<vk::Buffer>) -> vk::DescriptorBufferInfo {
    vk::DescriptorBufferInfo { buffer: place.buffer, offset: place.offset, range: place.size }
}
