//! The kernel that fingerprints a frame, and its key.

use std::ops::Range;

use restow_storage::StorageError;
use restow_storage::paging::FINGERPRINT_CHUNK;

use super::lane::Lane;
use crate::CudaDevice;
use crate::context::{Entered, call};
use crate::driver::Raw;
use crate::memory::DriverMemory;
use crate::module::{Module, launch, pointer_to};
use crate::side::Side;

const PTX: &str = include_str!("../../kernels/fingerprint.ptx");
const THREADS: u32 = 256;

#[derive(Debug)]
pub(super) struct Fingerprinter {
    key: DriverMemory,
    kernel: Raw,
    _module: Module,
}

impl Fingerprinter {
    /// The key is uploaded on the lane that the kernel will run on.
    pub(super) fn new(
        device: &CudaDevice,
        lane: &Lane,
        key_bytes: &[u8],
    ) -> Result<Self, StorageError> {
        let key = DriverMemory::new(device, Side::Device, FINGERPRINT_CHUNK, u64::MAX)?;
        // SAFETY: the key's memory has room for these bytes, which the driver reads before it returns.
        lane.run(|entered, stream| unsafe {
            let (start, size) = (key_bytes.as_ptr().cast(), key_bytes.len());
            call!(entered, cuMemcpyHtoDAsync_v2(key.address(), start, size, stream))
        })?;
        let module = Module::load(&device.0.context, PTX)?;
        Ok(Self { key, kernel: module.kernel(c"restow_fingerprint")?, _module: module })
    }

    /// # Safety
    /// The stream exists, and the memory and its prints at `prints` stay mapped until the kernel has ended.
    pub(super) unsafe fn start(
        &self,
        entered: &Entered<'_>,
        stream: Raw,
        memory: Range<u64>,
        prints: u64,
    ) -> Result<(), StorageError> {
        let mut values = [memory.start, self.key.address(), prints];
        let shape = (((memory.end - memory.start) / FINGERPRINT_CHUNK) as u32, THREADS);
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe {
            launch(entered, stream, self.kernel, shape, &mut values.each_mut().map(pointer_to))
        }
    }
}
