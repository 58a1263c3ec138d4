//! Finds a GPU reset that wgpu does not report.
//!
//! After Windows has reset the GPU, every fence reads `u64::MAX` and every wait succeeds. wgpu 30 hides
//! its own fence, so this keeps one that no work signals.

#![allow(unsafe_code)]

use wgpu::hal;

pub(super) trait Witness: Send + Sync {
    fn has_seen_a_reset(&self) -> bool;
}

type Make = fn(&wgpu::Device) -> Option<Box<dyn Witness>>;

/// One for each API that Windows has. On Linux, Vulkan can lie over Windows too, as it does in WSL.
const MAKERS: &[Make] = &[
    #[cfg(any(windows, target_os = "linux"))]
    |device| Some(Box::new(IdleFence::<hal::api::Vulkan>::new(device)?)),
    #[cfg(windows)]
    |device| Some(Box::new(IdleFence::<hal::api::Dx12>::new(device)?)),
];

/// `None` for a device of another graphics API.
pub(super) fn witness(device: &wgpu::Device) -> Option<Box<dyn Witness>> {
    MAKERS.iter().find_map(|make| make(device))
}

#[allow(dead_code, reason = "some platforms have no maker")]
struct IdleFence<A: hal::Api> {
    device: wgpu::Device,
    /// `None` only while it is dropped.
    fence: Option<A::Fence>,
}

#[allow(dead_code, reason = "some platforms have no maker")]
impl<A: hal::Api> IdleFence<A> {
    fn new(device: &wgpu::Device) -> Option<Self> {
        // SAFETY: the device is only borrowed, and outlives the fence.
        let fence = unsafe { hal::Device::create_fence(&*device.as_hal::<A>()?) }.ok()?;
        Some(Self { device: device.clone(), fence: Some(fence) })
    }
}

impl<A: hal::Api> Witness for IdleFence<A> {
    fn has_seen_a_reset(&self) -> bool {
        // SAFETY: the fence is this device's, and both are only read.
        let value = unsafe {
            let both = self.device.as_hal::<A>().zip(self.fence.as_ref());
            both.map(|(device, fence)| hal::Device::get_fence_value(&*device, fence))
        };
        matches!(value, Some(Ok(u64::MAX) | Err(hal::DeviceError::Lost)))
    }
}

impl<A: hal::Api> Drop for IdleFence<A> {
    fn drop(&mut self) {
        // SAFETY: the fence is this device's, and no work ever used it.
        unsafe {
            if let Some((device, fence)) = self.device.as_hal::<A>().zip(self.fence.take()) {
                hal::Device::destroy_fence(&*device, fence);
            }
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use crate::native::Native;

    #[test]
    #[ignore = "needs a Vulkan device"]
    fn a_fence_at_the_largest_value_means_that_the_device_is_lost() {
        let mut instance = wgpu::InstanceDescriptor::new_without_display_handle();
        (instance.backends, instance.flags) = (wgpu::Backends::VULKAN, wgpu::InstanceFlags::empty());
        let adapter = wgpu::Instance::new(instance).request_adapter(&Default::default());
        let requested = pollster::block_on(adapter).unwrap().request_device(&Default::default());
        let (device, queue) = pollster::block_on(requested).unwrap();
        let mut native = Native::new(&device, &queue).unwrap();
        assert!(native.witness.is_some() && !native.is_lost());

        let idle = IdleFence::<hal::api::Vulkan>::new(&device).unwrap();
        let Some(hal::vulkan::Fence::TimelineSemaphore(semaphore)) = idle.fence else { panic!() };
        let top = ash::vk::SemaphoreSignalInfo::default().semaphore(semaphore).value(u64::MAX);
        // SAFETY: the semaphore is this device's, and no signal of it is pending.
        unsafe { device.as_hal::<hal::api::Vulkan>().unwrap().raw_device().signal_semaphore(&top) }.unwrap();
        native.witness = Some(Box::new(idle));
        assert!(native.is_lost());
    }
}
