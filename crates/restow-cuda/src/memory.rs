//! One allocation of the driver, on the device or pinned on the host. Dropping it never waits.

use std::ffi::c_uint;

use restow_storage::StorageError;

use crate::CudaDevice;
use crate::arena::Arena;
use crate::context::call;
use crate::side::Side;

/// Every context may use it, and kernels reach it at the host's own address.
const CU_MEMHOSTALLOC_PORTABLE_DEVICEMAP: c_uint = 1 | 2;

#[derive(Debug)]
pub(crate) enum DriverMemory {
    /// One piece of virtual memory, which the driver frees without waiting.
    Virtual(Box<Arena>),
    /// Memory whose free is [deferred](crate::deferred).
    Plain { device: CudaDevice, side: Side, address: u64, size: u64 },
}

impl DriverMemory {
    /// Takes at least `size` bytes from the driver, and at most `room`.
    pub(crate) fn new(
        device: &CudaDevice,
        side: Side,
        size: u64,
        room: u64,
    ) -> Result<Self, StorageError> {
        match device.pieces(side).map(|pieces| (pieces, size.next_multiple_of(pieces.unit))) {
            Some((pieces, rounded)) if rounded <= room => {
                let mut arena = Arena::new(device, pieces, rounded)?;
                arena.grow(&[rounded])?;
                Ok(Self::Virtual(Box::new(arena)))
            }
            // Plain device memory would only hide that the driver takes a whole unit for it.
            Some(_) if side == Side::Device => Err(StorageError::OutOfMemory),
            _ if size > room => Err(StorageError::OutOfMemory),
            _ => Self::plain(device, side, size),
        }
    }

    /// Takes exactly `size` bytes that are not virtual memory.
    pub(crate) fn plain(device: &CudaDevice, side: Side, size: u64) -> Result<Self, StorageError> {
        // The caller counts what it has released as free, so that must be true before it takes more.
        device.0.deferred.run_unless_postponed();
        let (entered, mut address) = (device.context().enter()?, 0);
        match side {
            // SAFETY: it writes one address.
            Side::Device => unsafe { call!(entered, cuMemAlloc_v2(&mut address, size as usize)) }?,
            Side::Host => {
                let (mut start, flags) = (std::ptr::null_mut(), CU_MEMHOSTALLOC_PORTABLE_DEVICEMAP);
                // SAFETY: it writes one pointer.
                unsafe { call!(entered, cuMemHostAlloc(&mut start, size as usize, flags)) }?;
                address = start.expose_provenance() as u64;
            }
        }
        Ok(Self::Plain { device: device.clone(), side, address, size })
    }

    pub(crate) fn address(&self) -> u64 {
        match self {
            Self::Virtual(arena) => arena.address(),
            Self::Plain { address, .. } => *address,
        }
    }

    pub(crate) fn size(&self) -> u64 {
        match self {
            Self::Virtual(arena) => arena.size(),
            Self::Plain { size, .. } => *size,
        }
    }
}

impl CudaDevice {
    /// Waits for the work that every stream of the context has now. Unlike `cuCtxSynchronize` it leaves
    /// captures unharmed. It waits by freeing a little pinned memory, and the driver holds up other
    /// threads' calls meanwhile, as it does during any `cudaFree`.
    ///
    /// # Errors
    /// The driver's.
    pub fn wait_for_all_streams(&self) -> Result<(), StorageError> {
        let (entered, mut start) = (self.context().enter()?, std::ptr::null_mut());
        // SAFETY: the first call writes one pointer, which only the second uses.
        unsafe {
            call!(entered, cuMemHostAlloc(&mut start, 1, 0))?;
            call!(entered, cuMemFreeHost(start))
        }
    }

    /// From now on, memory whose free would wait for the device goes back only in
    /// [`run_postponed_frees`](Self::run_postponed_frees), so that the caller can wait with no lock held.
    pub fn postpone_waiting_frees(&self) {
        self.0.deferred.postpone();
    }

    /// Frees the released pages that are not virtual memory. If there are any, it waits for the device.
    pub fn run_postponed_frees(&self) {
        self.0.deferred.run();
    }
}

impl Drop for DriverMemory {
    fn drop(&mut self) {
        if let Self::Plain { device, side, address, .. } = self {
            device.0.deferred.push(*side, *address);
        }
    }
}
