//! The best Vulkan device, as Burn has it and with restow on it.

use anyhow::{Context, Result};
use ash::vk;
use burn::tensor::Device;
use cubecl_common::device::Device as _;
use cubecl_environment::future::block_on;
use cubecl_runtime::runtime::Runtime;
use cubecl_wgpu::wgpu::hal::api::Vulkan;
use cubecl_wgpu::wgpu::{self, Adapter, DeviceType};
use cubecl_wgpu::{WgpuDevice, WgpuRuntime};
use restow_cubecl::Config;

use crate::compare::Bench;
use crate::driver::Driver;
use crate::measure::Side;

pub(crate) fn is_discrete() -> Result<bool> {
    let power_preference = wgpu::PowerPreference::HighPerformance;
    let best = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
    let kind = block_on(wgpu::Instance::default().request_adapter(&best))?.get_info().device_type;
    Ok(kind == DeviceType::DiscreteGpu)
}

pub(crate) fn open(config: Config) -> Result<Bench> {
    let restow = restow_cubecl::open_vulkan(&WgpuDevice::default(), config)?;
    // The stock runtime beneath restow, so that both sides run the same compiled kernels.
    let device = WgpuDevice::from_id(restow.client().service_id().device);
    let stock = Side { client: <WgpuRuntime>::client(&device), device: Device::new(device) };
    let adapter = restow.wgpu().context("it is not on wgpu")?.adapter.clone();
    let name = format!("{} on Vulkan", adapter.get_info().name);
    let driver = counts_its_memory(&adapter).then(|| Driver::new(move || held(&adapter)));
    Ok(Bench::new(name, driver, stock, restow))
}

/// Whether the device has memory of its own and counts it. Others count the whole host's.
fn counts_its_memory(adapter: &Adapter) -> bool {
    // SAFETY: the adapter is only asked a question.
    let counts = unsafe { adapter.as_hal::<Vulkan>() }.is_some_and(|raw| {
        raw.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME)
    });
    counts && adapter.get_info().device_type == DeviceType::DiscreteGpu
}

/// The device memory that the driver says this process holds.
fn held(adapter: &Adapter) -> u64 {
    let mut usage = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut memory = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut usage);
    // SAFETY: the adapter keeps its instance alive, and has the extension.
    unsafe {
        let raw = adapter.as_hal::<Vulkan>().expect("it is a Vulkan adapter");
        let instance = raw.shared_instance().raw_instance();
        instance.get_physical_device_memory_properties2(raw.raw_physical_device(), &mut memory);
    }
    let heaps = memory.memory_properties.memory_heaps;
    let on_device = |heap: &vk::MemoryHeap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL);
    heaps.iter().zip(usage.heap_usage).filter(|(it, _)| on_device(it)).map(|(_, used)| used).sum()
}
