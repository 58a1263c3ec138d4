//! The kernel that fingerprints a frame, and its key.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;

use restow_storage::StorageError;
use restow_storage::paging::FINGERPRINT_CHUNK;

use super::events::CudaEvent;
use super::lane::Lane;
use crate::CudaDevice;
use crate::context::call;
use crate::driver::Raw;
use crate::memory::DriverMemory;
use crate::side::Side;

/// `cargo xtask shaders` builds it, and `cargo xtask test shaders` checks it against its source.
const PTX: &str = include_str!("../../kernels/fingerprint.ptx");
const THREADS: u32 = 256;

#[derive(Debug)]
pub(super) struct Fingerprinter {
    lane: Lane,
    key: DriverMemory,
    device: CudaDevice,
    module: Raw,
    kernel: Raw,
}

impl Fingerprinter {
    pub(super) fn new(
        device: &CudaDevice,
        lane: Lane,
        key_bytes: &[u8],
    ) -> Result<Self, StorageError> {
        let key = DriverMemory::new(device, Side::Device, FINGERPRINT_CHUNK, u64::MAX)?;
        // SAFETY: the key's memory has room for these bytes, which the driver reads before it returns.
        lane.run(|entered, stream| unsafe {
            let (start, size) = (key_bytes.as_ptr().cast(), key_bytes.len());
            call!(entered, cuMemcpyHtoDAsync_v2(key.address(), start, size, stream))
        })?;
        let (entered, text) = (device.context().enter()?, CString::new(PTX).expect("PTX is text"));
        let mut module = Raw::NULL;
        // SAFETY: the text ends with a NUL, and it writes one handle.
        unsafe { call!(entered, cuModuleLoadData(&mut module, text.as_ptr().cast())) }?;
        let mut made = Self { lane, key, device: device.clone(), module, kernel: Raw::NULL };
        let name = c"restow_fingerprint".as_ptr();
        // SAFETY: the module is alive, and it writes one handle.
        unsafe { call!(entered, cuModuleGetFunction(&mut made.kernel, module, name)) }?;
        Ok(made)
    }

    /// # Safety
    /// `size` bytes at `memory` and their prints at `prints` stay mapped until the event has passed.
    pub(super) unsafe fn start(
        &self,
        memory: u64,
        size: u64,
        prints: u64,
    ) -> Result<CudaEvent, StorageError> {
        let mut values = [memory, self.key.address(), prints];
        let mut parameters =
            values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        let (chunks, parameters) = ((size / FINGERPRINT_CHUNK) as u32, parameters.as_mut_ptr());
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        self.lane.run(|entered, stream| unsafe {
            call!(
                entered,
                cuLaunchKernel(
                    self.kernel,
                    chunks,
                    1,
                    1,
                    THREADS,
                    1,
                    1,
                    0,
                    stream,
                    parameters,
                    null_mut()
                )
            )
        })
    }
}

impl Drop for Fingerprinter {
    fn drop(&mut self) {
        // SAFETY: nothing else names the module, and the driver waits for its running kernels.
        self.device
            .context()
            .give_back(|entered| unsafe { call!(entered, cuModuleUnload(self.module)) });
    }
}
