//! What the driver holds beneath wgpu while the recorded traces play, beside restow's figure.
//!
//! What the process held before the manager was made is left out. A software driver has no such count.

use restow::{Bytes, Config, Handle, Layout, Manager};
use restow_bench::{Op, Workload};
use restow_storage::faults::{Call, Faults};
use restow_vulkan::ash::vk;
use restow_wgpu::{WgpuDevice, wgpu};

use crate::lab::{Lab, MIB, Result, header};

/// The bytes that this process has in the device's local heaps, as `VK_EXT_memory_budget` counts them.
pub(crate) fn driver_bytes(device: &WgpuDevice) -> Result<u64> {
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut memory = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    // SAFETY: the handles are only borrowed, for one query.
    unsafe {
        let hal = device.raw().as_hal::<wgpu::hal::api::Vulkan>().ok_or("wgpu is not on Vulkan")?;
        let instance = hal.shared_instance().raw_instance();
        instance.get_physical_device_memory_properties2(hal.raw_physical_device(), &mut memory);
    }
    let heaps = memory.memory_properties.memory_heaps.into_iter().zip(budget.heap_usage);
    let local = heaps.filter(|(heap, _)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    Ok(local.map(|(_, bytes)| bytes).sum())
}

/// The device that [`WgpuDevice::open`] gives, but with other hints.
pub(crate) fn open_with(memory_hints: wgpu::MemoryHints) -> Result<WgpuDevice> {
    let mut instance = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
    instance.flags = wgpu::InstanceFlags::empty();
    let power_preference = wgpu::PowerPreference::HighPerformance;
    let options = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
    let adapter = pollster::block_on(wgpu::Instance::new(instance).request_adapter(&options))?;
    let required_limits =
        wgpu::Limits { max_buffer_size: adapter.limits().max_buffer_size, ..Default::default() };
    let descriptor = wgpu::DeviceDescriptor { required_limits, memory_hints, ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))?;
    Ok(WgpuDevice::new(&device, &queue)?)
}

/// The most that restow reported, and how far the driver's figure was over restow's at any one time.
#[derive(Debug, Default)]
struct Figures {
    reported: u64,
    excess: u64,
    /// The largest excess as a share of what is allowed: 2% of restow's figure then, or 16 MiB.
    of_allowance: f64,
}

/// Compares the two figures after each call that made a page, and at each step and cleanup.
fn play(device: &WgpuDevice, config: Config, workload: &Workload) -> Result<Figures> {
    let (before, counter) = (driver_bytes(device)?, Faults::new());
    let manager = Manager::new(counter.storage(device.storage()), config)?;
    let mut queue = counter.queue(device.copy_queue());
    let mut handles: Vec<Option<Handle>> = vec![None; workload.slots];
    let mut bindings: Vec<_> = handles.iter().map(|_| None).collect();
    let (mut figures, mut pages) = (Figures::default(), 0);
    for &op in &workload.ops {
        match op {
            Op::Allocate { slot, size } => {
                handles[slot as usize] = Some(manager.reserve_moving(size, &mut queue)?);
            }
            Op::Free(slot) => handles[slot as usize] = None,
            Op::Bind(slot) => {
                let handle = handles[slot as usize].as_ref().ok_or("a free slot is bound")?;
                bindings[slot as usize] = Some(manager.bind(handle)?);
            }
            Op::Unbind(slot) => bindings[slot as usize] = None,
            Op::Cleanup => drop(manager.cleanup(&mut queue)?),
            Op::Step => {}
        }
        let earlier = std::mem::replace(&mut pages, counter.calls_of(Call::Allocate));
        if pages > earlier || matches!(op, Op::Step | Op::Cleanup) {
            let reported = manager.report().reserved_bytes;
            let excess = driver_bytes(device)?.saturating_sub(before + reported);
            let allowance = (reported / 50).max(16 * MIB);
            figures.reported = figures.reported.max(reported);
            figures.excess = figures.excess.max(excess);
            figures.of_allowance = figures.of_allowance.max(excess as f64 / allowance as f64);
        }
    }
    Ok(figures)
}

pub(crate) fn run(lab: &Lab) -> Result {
    println!(
        "The most by which the driver's figure was over restow's, and whether that ever passed"
    );
    println!("both 2% and 16 MiB.\n");
    header(&[
        "trace",
        "sizes divided by",
        "peak reserved",
        "`Performance`, wgpu's default",
        "the same, `exclusive` layout",
        "`MEMORY_HINTS`",
    ]);
    let cases = [
        (wgpu::MemoryHints::Performance, Layout::Compact),
        (wgpu::MemoryHints::Performance, Layout::Exclusive),
        (WgpuDevice::MEMORY_HINTS, Layout::Compact),
    ];
    // wgpu keeps some blocks for as long as its device lives, so each case has a new one.
    for divisor in [lab.scale, 32 * lab.scale] {
        for workload in Workload::six().iter().map(|workload| workload.scaled(divisor)) {
            let mut cells = Vec::new();
            for (hints, layout) in cases.clone() {
                let figures = play(&open_with(hints)?, Config::new().layout(layout), &workload)?;
                if cells.is_empty() {
                    cells.push(Bytes(figures.reported).to_string());
                }
                let verdict = if figures.of_allowance > 1.0 { ", over" } else { "" };
                cells.push(format!("{:.1} MiB{verdict}", figures.excess as f64 / MIB as f64));
            }
            println!("| {} | {divisor} | {} |", workload.name, cells.join(" | "));
        }
    }
    Ok(())
}
