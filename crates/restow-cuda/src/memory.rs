//! One allocation of the driver, on the device or pinned on the host. Dropping it never waits.

use std::ffi::c_uint;

use restow_storage::StorageError;

use crate::CudaDevice;
use crate::arena::Arena;
use crate::context::call;
use crate::reaper::Chore;

/// Every context may use it, and kernels reach it at the host's own address.
const CU_MEMHOSTALLOC_PORTABLE_DEVICEMAP: c_uint = 1 | 2;

/// Where memory lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Device,
    Host,
}

#[derive(Debug)]
pub(crate) enum DriverMemory {
    /// One piece of virtual memory, which the driver frees without waiting.
    Virtual(Arena),
    /// Memory that the reaper has to free.
    Plain { device: CudaDevice, side: Side, address: u64 },
}

impl DriverMemory {
    /// The bytes that [`new`](Self::new) takes for `size`.
    pub(crate) fn size_for(device: &CudaDevice, side: Side, size: u64) -> u64 {
        size.next_multiple_of(device.0.granularity.filter(|_| side == Side::Device).unwrap_or(1))
    }

    pub(crate) fn new(device: &CudaDevice, side: Side, size: u64) -> Result<Self, StorageError> {
        if side == Side::Host || device.0.granularity.is_none() {
            return Self::plain(device, side, size);
        }
        let size = Self::size_for(device, side, size);
        let mut arena = Arena::new(device, size)?;
        arena.grow(&[size])?;
        Ok(Self::Virtual(arena))
    }

    /// Memory that is not rounded up to the granularity of virtual memory.
    pub(crate) fn plain(device: &CudaDevice, side: Side, size: u64) -> Result<Self, StorageError> {
        let (entered, size, mut address) = (device.context().enter()?, size as usize, 0);
        match side {
            // SAFETY: it writes one address.
            Side::Device => unsafe { call!(entered, cuMemAlloc_v2(&mut address, size)) }?,
            Side::Host => {
                let (mut start, flags) = (std::ptr::null_mut(), CU_MEMHOSTALLOC_PORTABLE_DEVICEMAP);
                // SAFETY: it writes one pointer.
                unsafe { call!(entered, cuMemHostAlloc(&mut start, size, flags)) }?;
                address = start.expose_provenance() as u64;
            }
        }
        Ok(Self::Plain { device: device.clone(), side, address })
    }

    pub(crate) fn address(&self) -> u64 {
        match self {
            Self::Virtual(arena) => arena.address(),
            Self::Plain { address, .. } => *address,
        }
    }
}

impl Drop for DriverMemory {
    fn drop(&mut self) {
        if let Self::Plain { device, side, address } = self {
            device.0.reaper.send(match side {
                Side::Device => Chore::FreeDevice(*address),
                Side::Host => Chore::FreeHost(*address),
            });
        }
    }
}
