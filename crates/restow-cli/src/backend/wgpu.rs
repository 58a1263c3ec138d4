//! wgpu's fastest adapter.

use restow_wgpu::{WgpuDevice, WgpuStorage};

use super::device::{Description, Device};
use crate::failure::Failure;
use crate::shader::{ShaderVerifier, wgpu::WgpuEngine};

pub(crate) fn open(verify: bool) -> Result<Device<WgpuStorage>, Failure> {
    let gpu = WgpuDevice::open().map_err(Failure::run)?;
    let info = gpu.raw().adapter_info();
    let name = format!("{} on {}", info.name, info.backend);
    let description = Description { backend: "wgpu", device: name, copy: None };
    let mut device = Device::new(description, gpu.storage(), gpu.copy_queue());
    device.in_host_memory = info.device_type == wgpu::DeviceType::Cpu;
    if verify {
        device.verifier =
            Some(Box::new(ShaderVerifier::new(WgpuEngine::new(&gpu)?, &mut device.storage)));
    }
    Ok(device)
}
