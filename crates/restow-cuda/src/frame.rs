//! The memory of one piece, apart from the addresses at which a span or view shows it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use restow_storage::StorageError;

use crate::CudaDevice;
use crate::context::{Entered, call};
use crate::driver::{Access, Location, PieceKind};

/// The bytes of some frames, and their highest sum since the peak was last taken.
#[derive(Debug)]
pub(crate) struct FrameBytes {
    now: AtomicU64,
    peak: AtomicU64,
    /// No frame is made that would take the sum past this.
    pub(crate) limit: AtomicU64,
}

impl Default for FrameBytes {
    fn default() -> Self {
        Self { now: 0.into(), peak: 0.into(), limit: u64::MAX.into() }
    }
}

impl FrameBytes {
    /// A frame that counts here for as long as it lives.
    pub(crate) fn create(
        self: &Arc<Self>,
        device: (&CudaDevice, &Entered<'_>),
        kind: &PieceKind,
        size: u64,
    ) -> Result<CudaFrame, StorageError> {
        let add = |now: u64| now.checked_add(size).filter(|&it| it <= self.limit.load(Relaxed));
        let before = self.now.fetch_update(Relaxed, Relaxed, add);
        let before = before.map_err(|_| StorageError::OutOfMemory)?;
        let mut frame = CudaFrame::create(device, kind, size)
            .inspect_err(|_| _ = self.now.fetch_sub(size, Relaxed))?;
        self.peak.fetch_max(before + size, Relaxed);
        frame.counted_in = Some(self.clone());
        Ok(frame)
    }

    /// How many more bytes the limit allows.
    pub(crate) fn room(&self) -> u64 {
        self.limit.load(Relaxed).saturating_sub(self.now())
    }

    pub(crate) fn now(&self) -> u64 {
        self.now.load(Relaxed)
    }

    pub(crate) fn take_peak(&self) -> u64 {
        self.peak.swap(self.now(), Relaxed)
    }
}

/// Memory from the driver. The driver frees it once this is dropped and its last mapping is gone.
#[derive(Debug)]
pub struct CudaFrame {
    device: CudaDevice,
    /// The driver's handle.
    pub(crate) name: u64,
    pub(crate) size: u64,
    location: Location,
    /// An address that only restow knows, from the frame's first trip to or from the host.
    own_address: Option<u64>,
    counted_in: Option<Arc<FrameBytes>>,
}

impl CudaFrame {
    pub(crate) fn create(
        (device, entered): (&CudaDevice, &Entered<'_>),
        kind: &PieceKind,
        size: u64,
    ) -> Result<Self, StorageError> {
        let mut name = 0;
        // SAFETY: it reads the kind and writes one name.
        unsafe { call!(entered, cuMemCreate(&mut name, size as usize, kind, 0)) }?;
        let mut frame = Self::adopt(device, name, size);
        frame.location = kind.location;
        Ok(frame)
    }

    /// Takes over a handle of the driver.
    pub(crate) fn adopt(device: &CudaDevice, name: u64, size: u64) -> Self {
        let location = Location::device(device.0.id);
        Self { device: device.clone(), name, size, location, own_address: None, counted_in: None }
    }

    /// Maps the frame at an address of its own, unless it has one, for the device and the frame's side.
    pub(crate) fn map_privately(&mut self, entered: &Entered<'_>) -> Result<(), StorageError> {
        if self.own_address.is_some() {
            return Ok(());
        }
        let (mut start, size) = (0, self.size as usize);
        let mut users = vec![Location::device(self.device.0.id), self.location];
        users.dedup();
        let access: Vec<_> = users.into_iter().map(Access::read_write).collect();
        // SAFETY: the whole frame is mapped at addresses that were just reserved for it.
        unsafe {
            call!(entered, cuMemAddressReserve(&mut start, size, 0, 0, 0))?;
            call!(entered, cuMemMap(start, size, 0, self.name, 0))
                .and_then(|()| {
                    call!(entered, cuMemSetAccess(start, size, access.as_ptr(), access.len()))
                })
                .inspect_err(|_| give_back_addresses(entered, start, size))?;
        }
        self.own_address = Some(start);
        Ok(())
    }

    /// # Panics
    /// If the frame has not been [mapped privately](Self::map_privately).
    pub(crate) fn own_addresses(&self) -> Range<u64> {
        let start = self.own_address.expect("a pager is only given frames with an address");
        start..start + self.size
    }
}

/// # Safety
/// The range is one reservation, which no work uses.
unsafe fn give_back_addresses(entered: &Entered<'_>, start: u64, size: usize) {
    // SAFETY: the caller's promise. A failure can only leak.
    unsafe {
        _ = call!(entered, cuMemUnmap(start, size));
        _ = call!(entered, cuMemAddressFree(start, size));
    }
}

impl Drop for CudaFrame {
    fn drop(&mut self) {
        self.counted_in.iter().for_each(|bytes| _ = bytes.now.fetch_sub(self.size, Relaxed));
        // SAFETY: a pager drops a frame only after its copies. The name is not used again.
        self.device.context().give_back(|entered| unsafe {
            if let Some(start) = self.own_address {
                give_back_addresses(entered, start, self.size as usize);
            }
            call!(entered, cuMemRelease(self.name))
        });
    }
}
