//! A Vulkan device, with copies and the verifier on one queue.

use restow_vulkan::ash::vk;
use restow_vulkan::{CopyEngine, Gpu, GpuOptions, OpenError, VulkanQueue, VulkanStorage};

use super::device::{Description, Device};
use crate::args::Copier;
use crate::failure::Failure;
use crate::shader::{ShaderVerifier, vulkan::VulkanEngine};

pub(crate) fn find(name: Option<&str>) -> Result<Gpu, OpenError> {
    Gpu::open(&name.into_iter().fold(GpuOptions::new(), GpuOptions::device))
}

pub(crate) fn open(
    gpu: &Gpu,
    copy: Copier,
    verify: bool,
) -> Result<Device<VulkanStorage>, Failure> {
    let engine = match copy {
        Copier::Auto => CopyEngine::best(gpu.queue(0)),
        Copier::Transfer => CopyEngine::Transfer,
        Copier::Shader => CopyEngine::Shader,
    };
    let name = gpu.info().name.clone();
    if !engine.is_supported(gpu.queue(0)) {
        return Err(Failure::input(format!(
            "{name} has no buffer device addresses: use --copy transfer"
        )));
    }
    let description =
        Description { backend: "vulkan", device: name, copy: Some(engine.to_string()) };
    let shared = gpu.clone();
    let mut device =
        Device::new(description, gpu.storage()?, VulkanQueue::with_engine(gpu.queue(0), engine)?)
            .with_spill_queues(move || shared.spill_queues());
    device.in_host_memory = gpu.info().kind == vk::PhysicalDeviceType::CPU;
    if verify {
        device.verifier =
            Some(Box::new(ShaderVerifier::new(VulkanEngine::new(gpu)?, &mut device.storage)));
    }
    Ok(device)
}
