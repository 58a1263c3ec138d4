//! Finds a GPU reset that wgpu does not report.
//!
//! After Windows has reset the GPU, every fence reads `u64::MAX` and every wait succeeds. wgpu takes
//! that to mean that all work has run. Only its fence tells the difference, and only wgpu-hal reads it.

use std::sync::Arc;

use wgpu::{hal, wgc};

type Device = Arc<wgc::device::Device>;

/// Reads a device's fence. Gives `None` if the device is of another graphics API.
type ReadFence = fn(&Device) -> Option<Result<u64, hal::DeviceError>>;

/// One for each API that Windows has. On Linux, Vulkan can lie over Windows too, as it does in WSL.
const READERS: &[ReadFence] = &[
    #[cfg(any(windows, target_os = "linux"))]
    read_fence::<hal::api::Vulkan>,
    #[cfg(windows)]
    read_fence::<hal::api::Dx12>,
];

#[allow(unsafe_code)]
#[cfg(any(windows, target_os = "linux"))]
fn read_fence<A: hal::Api>(device: &Device) -> Option<Result<u64, hal::DeviceError>> {
    // SAFETY: the fence is this device's, the guards keep both alive, and they are only read.
    unsafe {
        let (raw, fence) = (device.clone().as_hal::<A>()?, device.clone().fence_as_hal::<A>()?);
        Some(hal::Device::get_fence_value(&*raw, &*fence))
    }
}

/// If the GPU was reset, loses the device in wgpu too, which runs the caller's loss callback.
pub(crate) fn lose_if_reset(device: &Device) {
    if let Some(Ok(u64::MAX) | Err(hal::DeviceError::Lost)) =
        READERS.iter().find_map(|read| read(device))
    {
        device.handle_hal_error(hal::DeviceError::Lost);
    }
}
