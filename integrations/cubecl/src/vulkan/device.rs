//! Opens the adapter that a CubeCL device names, on restow's [instance](hooks::instance).

use ash::vk;
use cubecl_environment::future::block_on;
use cubecl_wgpu::wgpu::hal::api::Vulkan;
use cubecl_wgpu::wgpu::{self, Adapter, DeviceType};
use cubecl_wgpu::{WgpuBackend, WgpuDevice, WgpuDeviceKind as Kind, WgpuInitError, WgpuSetup};

use super::hooks;

/// CubeCL's own way to say which device is the default.
const DEFAULT_DEVICE: &str = "CUBECL_WGPU_DEFAULT_DEVICE";

pub(super) fn open(wanted: &WgpuDevice) -> Result<WgpuSetup, WgpuInitError> {
    let unavailable = |message: &str| WgpuInitError::AdapterUnavailable {
        device: wanted.clone(),
        message: message.into(),
    };
    if !matches!(wanted.backend, WgpuBackend::Auto | WgpuBackend::Vulkan) {
        return Err(unavailable("it is on another API than Vulkan"));
    }
    let instance = hooks::instance().ok_or_else(|| unavailable("Vulkan cannot be loaded"))?;
    let adapter =
        choose(instance, &wanted.kind).ok_or_else(|| unavailable("Vulkan has no such adapter"))?;

    let too_old =
        || unavailable("it needs Vulkan 1.2 and SPIR-V kernels; use `RestowRuntime::open`");
    // SAFETY: the adapter is only asked a question.
    let version = unsafe { adapter.as_hal::<Vulkan>() }.map(|it| {
        let of_device = it.physical_device_capabilities().properties().api_version;
        of_device.min(it.shared_instance().instance_api_version())
    });
    if version < Some(vk::API_VERSION_1_2) {
        return Err(too_old());
    }
    let (device, queue) =
        block_on(cubecl_wgpu::vulkan::try_request_vulkan_device(&adapter))?.ok_or_else(too_old)?;
    let (instance, backend) = (instance.clone(), wgpu::Backend::Vulkan);
    Ok(WgpuSetup { instance, adapter, device, queue, backend })
}

fn choose(instance: &wgpu::Instance, kind: &Kind) -> Option<Adapter> {
    let name = match (kind, std::env::var(DEFAULT_DEVICE)) {
        (Kind::DefaultDevice, Ok(name)) => name,
        (Kind::DefaultDevice, Err(_)) => {
            let power_preference = wgpu::PowerPreference::HighPerformance;
            let best = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
            return block_on(instance.request_adapter(&best)).ok();
        }
        (named, _) => format!("{named:?}"),
    };
    let mut types = Vec::new();
    block_on(instance.enumerate_adapters(wgpu::Backends::VULKAN)).into_iter().find(|adapter| {
        let of_type = adapter.get_info().device_type;
        let index = types.iter().filter(|&&earlier| earlier == of_type).count();
        types.push(of_type);
        let kind = match of_type {
            DeviceType::DiscreteGpu => Kind::DiscreteGpu(index),
            DeviceType::IntegratedGpu => Kind::IntegratedGpu(index),
            DeviceType::VirtualGpu => Kind::VirtualGpu(index),
            DeviceType::Other => Kind::Other(index),
            DeviceType::Cpu => Kind::Cpu,
        };
        format!("{kind:?}") == name
    })
}
