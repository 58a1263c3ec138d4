//! Measures, packs and unpacks ranges of addresses. Each call is one launch, and never waits.

use std::ops::Range;
use std::sync::Arc;

use restow_storage::StorageError;
use restow_storage::packing::{MOST_PLAIN, PACKED_ALIGNMENT, TILE};

use super::PackingKernels;
use crate::context::Entered;
use crate::driver::Raw;
use crate::fill::clear;
use crate::memory::DriverMemory;
use crate::module::{launch, pointer_to};
use crate::side::Side;
use crate::{CudaDevice, require};

/// As in kernels/packing.cu, where each warp of 32 threads handles a tile.
const THREADS: u32 = 128;
const BLOCK_BYTES: u64 = THREADS as u64 / 32 * TILE;

/// Launches the kernels. Its launches that measure or pack share a counter, so they must all go to one
/// stream. It may be dropped while they run.
#[derive(Debug)]
pub(crate) struct Packer {
    kernels: Arc<PackingKernels>,
    /// Each launch leaves it at 0.
    counter: DriverMemory,
}

impl Packer {
    pub(crate) fn new(device: &CudaDevice) -> Result<Self, StorageError> {
        let kernels = device.packing_kernels()?;
        let counter = DriverMemory::plain(device, Side::Device, size_of::<u64>() as u64)?;
        // SAFETY: the counter is new, and has this size.
        unsafe { clear(&device.context().enter()?, counter.address(), size_of::<u64>()) }?;
        Ok(Self { kernels, counter })
    }

    /// Writes the packed size of `plain` to the `u64` at `size_at`.
    ///
    /// # Safety
    /// The stream exists, and the device can reach all the addresses until the kernel has ended.
    pub(crate) unsafe fn measure(
        &self,
        entered: &Entered<'_>,
        stream: Raw,
        plain: Range<u64>,
        size_at: u64,
    ) -> Result<(), StorageError> {
        let rest = [self.counter.address(), size_at];
        // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
        unsafe { start(entered, stream, self.kernels.measure, plain, rest) }
    }

    /// Packs `plain`, and writes its packed size to `size_at`. If that is more than `packed` has, the bytes
    /// there are unspecified.
    ///
    /// # Safety
    /// As [`measure`](Self::measure), and nothing else uses `packed` meanwhile.
    pub(crate) unsafe fn pack(
        &self,
        entered: &Entered<'_>,
        stream: Raw,
        plain: Range<u64>,
        packed: Range<u64>,
        size_at: Option<u64>,
    ) -> Result<(), StorageError> {
        let [packed, words] = in_words(packed)?;
        let rest = [self.counter.address(), size_at.unwrap_or(0), packed, words];
        // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
        unsafe { start(entered, stream, self.kernels.pack, plain, rest) }
    }

    /// Fills `plain`, which has the length that was packed. It may go to any stream.
    ///
    /// # Safety
    /// As [`measure`](Self::measure), and nothing else uses `plain` meanwhile.
    pub(crate) unsafe fn unpack(
        &self,
        entered: &Entered<'_>,
        stream: Raw,
        packed: Range<u64>,
        plain: Range<u64>,
    ) -> Result<(), StorageError> {
        // SAFETY: these are the kernel's parameters, and the caller vouches for the addresses.
        unsafe { start(entered, stream, self.kernels.unpack, plain, in_words(packed)?) }
    }
}

/// A packed range as its start and its count of whole words.
fn in_words(packed: Range<u64>) -> Result<[u64; 2], StorageError> {
    require(packed.start.is_multiple_of(PACKED_ALIGNMENT), "packed bytes are not aligned")?;
    Ok([packed.start, packed.end.saturating_sub(packed.start) / PACKED_ALIGNMENT])
}

/// Launches a kernel over `plain`.
///
/// # Safety
/// The kernel's parameters are the start and the length of `plain`, and then `rest`.
unsafe fn start<const REST: usize>(
    entered: &Entered<'_>,
    stream: Raw,
    kernel: Raw,
    plain: Range<u64>,
    mut rest: [u64; REST],
) -> Result<(), StorageError> {
    let length = plain.end.saturating_sub(plain.start);
    require((1..=MOST_PLAIN).contains(&length), "a range to pack is empty or over 8 GiB")?;
    let mut first = [plain.start, length];
    let mut parameters: Vec<_> = first.iter_mut().chain(&mut rest).map(pointer_to).collect();
    let shape = (length.div_ceil(BLOCK_BYTES) as u32, THREADS);
    // SAFETY: the caller's promise.
    unsafe { launch(entered, stream, kernel, shape, &mut parameters) }
}
