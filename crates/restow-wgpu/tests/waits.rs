//! One thread's wait for the device holds up no other.
//!
//! The test is not timed: it would hang, and its timeout only turns that into a failure.

#![cfg(target_os = "linux")]

use std::sync::mpsc::channel;
use std::time::Duration;

use ash::vk;
use restow_storage::{Memory, PageRequest, Storage, Timeline, Wait};
use restow_wgpu::{WgpuDevice, WgpuTimeline};
use wgpu::hal::api::Vulkan;

const HANG: Duration = Duration::from_secs(20);
/// Time for a thread to reach its wait. Less would only make the test lenient.
const HEAD_START: Duration = Duration::from_millis(500);

/// Work that does not end until it is opened. Vulkan lets wgpu submit nothing else meanwhile.
struct Gate {
    device: WgpuDevice,
    semaphore: vk::Semaphore,
    end: Wait<WgpuTimeline>,
}

impl Gate {
    fn submit(device: &WgpuDevice) -> Self {
        let mut kind =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: the handles are only borrowed, and the semaphore outlives the work that waits for it.
        let semaphore = unsafe {
            let raw = device.raw().as_hal::<Vulkan>().unwrap();
            let semaphore = raw.raw_device().create_semaphore(&info, None).unwrap();
            let queue = device.raw_queue().as_hal::<Vulkan>().unwrap();
            queue.add_wait_semaphore(semaphore, Some(1), vk::PipelineStageFlags::ALL_COMMANDS);
            semaphore
        };
        let end = Wait { timeline: device.timeline(), value: 1 };
        device.submit([], &[], &end).unwrap();
        Self { device: device.clone(), semaphore, end }
    }

    fn open(&self) {
        let signal = vk::SemaphoreSignalInfo::default().semaphore(self.semaphore).value(1);
        // SAFETY: nothing else signals the semaphore.
        unsafe {
            let raw = self.device.raw().as_hal::<Vulkan>().unwrap();
            raw.raw_device().signal_semaphore(&signal).unwrap();
        }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        if self.end.timeline.wait(self.end.value, HANG).is_ok() {
            // SAFETY: the only work that used the semaphore has ended.
            unsafe {
                let raw = self.device.raw().as_hal::<Vulkan>().unwrap();
                raw.raw_device().destroy_semaphore(self.semaphore, None);
            }
        }
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_page_is_released_while_another_thread_waits() {
    let device = WgpuDevice::open().unwrap();
    let mut storage = device.storage();
    let page = storage.allocate(&PageRequest::new(256, Memory::Device)).unwrap().id;
    let (gate, (done, is_done)) = (Gate::submit(&device), channel());
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| gate.end.timeline.wait(gate.end.value, 3 * HANG));
        std::thread::sleep(HEAD_START);
        scope.spawn(|| {
            storage.release(page);
            done.send(())
        });
        let released = is_done.recv_timeout(HANG);
        gate.open();
        assert_eq!((released, waiter.join().unwrap()), (Ok(()), Ok(())));
    });
}
