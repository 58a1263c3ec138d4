//! The device memory that the Vulkan driver says this process holds.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use ash::vk;
use cubecl_wgpu::wgpu::hal::api::Vulkan;
use cubecl_wgpu::wgpu::{Adapter, DeviceType};

/// Shorter than the driver takes to allocate and free again, so that no peak falls between two looks.
const INTERVAL: Duration = Duration::from_micros(100);

pub(crate) struct Driver(Adapter);

impl Driver {
    /// `None` unless the device has memory of its own and counts it. Others count the whole host's.
    pub(crate) fn new(adapter: &Adapter) -> Option<Self> {
        // SAFETY: the adapter is only asked a question.
        let raw = unsafe { adapter.as_hal::<Vulkan>() }?;
        let counts =
            raw.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME);
        (counts && adapter.get_info().device_type == DeviceType::DiscreteGpu)
            .then(|| Self(adapter.clone()))
    }

    pub(crate) fn held(&self) -> u64 {
        let mut usage = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut memory = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut usage);
        // SAFETY: the adapter keeps its instance alive, and has the extension.
        unsafe {
            let raw = self.0.as_hal::<Vulkan>().expect("it is a Vulkan adapter");
            let instance = raw.shared_instance().raw_instance();
            instance.get_physical_device_memory_properties2(raw.raw_physical_device(), &mut memory);
        }
        let heaps = memory.memory_properties.memory_heaps;
        let on_device =
            |heap: &vk::MemoryHeap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL);
        heaps
            .iter()
            .zip(usage.heap_usage)
            .filter(|(heap, _)| on_device(heap))
            .map(|(_, used)| used)
            .sum()
    }

    /// Runs `work`, and also returns the most that was held meanwhile.
    pub(crate) fn peak_during<T>(&self, work: impl FnOnce() -> T) -> (T, u64) {
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            let watcher = scope.spawn(|| {
                let mut peak = self.held();
                while !is_over.load(Relaxed) {
                    thread::sleep(INTERVAL);
                    peak = peak.max(self.held());
                }
                peak
            });
            // The watcher must stop even if the work panics.
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
            is_over.store(true, Relaxed);
            let outcome = outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            (outcome, watcher.join().expect("it only asks the driver"))
        })
    }
}
