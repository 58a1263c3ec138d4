//! All that differs between versions of wgpu. This is for wgpu 31, and restow-wgpu30 has its own.
//!
//! wgpu's own `Device::poll` panics when the driver loses the device, and wgpu reports a loss only to
//! one callback, which belongs to the caller. wgpu-core returns both as errors, so this goes to it.

mod reset;

use std::sync::Arc;

use restow_storage::StorageError;
use wgpu::{PollError, wgc, wgt};

/// Names a submission, to wait for it.
#[derive(Clone, Debug)]
pub(crate) struct Submission(u64);

pub(crate) struct Native {
    device: Arc<wgc::device::Device>,
    queue: Arc<wgc::device::queue::Queue>,
}

impl Native {
    pub(crate) fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self, StorageError> {
        use wgc::resource::ParentDevice;
        let (device, queue) = device
            .as_core()
            .zip(queue.as_core())
            .ok_or(StorageError::Unsupported("a device that the host cannot wait for"))?;
        if !Arc::ptr_eq(queue.device(), &device) {
            return Err(StorageError::Invalid("the queue belongs to another device"));
        }
        Ok(Self { device, queue })
    }

    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.device, &other.device)
    }

    /// Fails only if the work will never run.
    pub(crate) fn submit(
        &self,
        queue: &wgpu::Queue,
        commands: Vec<wgpu::CommandBuffer>,
    ) -> Result<(), StorageError> {
        queue
            .submit(commands)
            .map(drop)
            .ok_or_else(|| StorageError::Driver("wgpu refused a submission".into()))
    }

    /// Calls `done` once all work so far has finished. Returns the last submission, unless it has.
    pub(crate) fn when_done(&self, done: impl FnOnce() + Send + 'static) -> Option<Submission> {
        self.queue.on_submitted_work_done(Box::new(done)).map(Submission)
    }

    pub(crate) fn poll(&self, how: wgt::PollType<Submission>) -> Result<(), StorageError> {
        let polled = self.device.poll(how.map_index(|submission| submission.0));
        polled.map(drop).map_err(|error| match error.to_poll_error() {
            Some(PollError::Timeout) => StorageError::TimedOut,
            _ => StorageError::Driver(error.to_string()),
        })
    }

    pub(crate) fn is_lost(&self) -> bool {
        if self.device.is_valid() {
            reset::lose_if_reset(&self.device);
        }
        !self.device.is_valid()
    }
}

/// Hands a resource of Direct3D 12 to wgpu-hal.
///
/// # Safety
/// The resource is a buffer of at least `size` bytes.
#[cfg(windows)]
#[allow(unsafe_code)]
pub(crate) unsafe fn dx12_buffer(
    resource: windows::Win32::Graphics::Direct3D12::ID3D12Resource,
    size: u64,
) -> wgpu::hal::dx12::Buffer {
    // SAFETY: the caller's promise.
    unsafe { wgpu::hal::dx12::Device::buffer_from_raw(resource, size, None) }
}
