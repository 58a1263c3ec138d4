//! The driver's many descriptions of a copy, in one form.

use std::ops::Range;

use super::driver;
use super::reach::{Reach, read};
use super::uploads::{Row, Upload};

/// Tables of pointers are small, and scanning every upload would slow the large ones.
const LARGEST_UPLOAD: u64 = 64 << 10;

/// The values of `CUmemorytype`.
const HOST: u32 = 1;
const DEVICE: u32 = 2;
const UNIFIED: u32 = 4;

/// Where the call says that an operand lies. The driver goes by the address, so the call may be wrong.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Side {
    Host,
    #[default]
    Either,
}

/// All zeros for a CUDA array, which has no address.
#[derive(Clone, Copy, Debug, Default)]
struct Operand {
    side: Side,
    /// The pointer that the program gave, and the first byte of the copy.
    base: u64,
    start: u64,
    /// The bytes from one row to the next, and from one layer to the next.
    row_pitch: u64,
    layer_pitch: u64,
}

impl Operand {
    /// `kind` is a `CUmemorytype` in its lower half.
    fn pitched([kind, host, device]: [u64; 3], [x, y, z]: [u64; 3], pitch: u64, rows: u64) -> Self {
        let (side, base) = match kind as u32 {
            HOST => (Side::Host, host),
            DEVICE | UNIFIED => (Side::Either, device),
            _ => return Self::default(),
        };
        let (row_pitch, layer_pitch) = (pitch, pitch.wrapping_mul(rows));
        let operand = Self { side, base, start: base.wrapping_add(x), row_pitch, layer_pitch };
        Self { start: operand.row(y, z), ..operand }
    }

    fn row(&self, row: u64, layer: u64) -> u64 {
        let offset = row.wrapping_mul(self.row_pitch);
        self.start.wrapping_add(offset).wrapping_add(layer.wrapping_mul(self.layer_pitch))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    source: Operand,
    target: Operand,
    /// The bytes of a row, the rows of a layer, and the layers.
    extent: [u64; 3],
}

impl Transfer {
    pub(crate) fn linear(target: u64, side: Side, source: u64, size: u64) -> Self {
        let operand = |side, start| Operand { side, base: start, start, ..Operand::default() };
        Self {
            source: operand(side, source),
            target: operand(Side::Either, target),
            extent: [size, 1, 1],
        }
    }

    /// # Safety
    /// `address` is null, or a `CUDA_MEMCPY2D` lies there.
    pub(crate) unsafe fn in_2d(address: u64) -> Option<Self> {
        #[repr(C)]
        struct Layout([[u64; 7]; 2], [u64; 2]);
        // SAFETY: the caller's promise.
        let Layout(operands, [width, height]) = unsafe { read(address) }?;
        let [source, target] = operands.map(|[x, y, kind, host, device, _array, pitch]| {
            Operand::pitched([kind, host, device], [x, y, 0], pitch, 0)
        });
        Some(Self { source, target, extent: [width, height, 1] })
    }

    /// # Safety
    /// `address` is null, or a `CUDA_MEMCPY3D` or `CUDA_MEMCPY3D_PEER` lies there.
    pub(crate) unsafe fn in_3d(address: u64) -> Option<Self> {
        #[repr(C)]
        struct Layout([[u64; 11]; 2], [u64; 3]);
        // SAFETY: the caller's promise.
        let Layout(operands, extent) = unsafe { read(address) }?;
        let [source, target] = operands.map(|[x, y, z, _, kind, host, device, .., pitch, rows]| {
            Operand::pitched([kind, host, device], [x, y, z], pitch, rows)
        });
        Some(Self { source, target, extent })
    }

    /// Reads a `CUDA_MEMCPY3D_BATCH_OP`. Between two pointers, its elements are bytes.
    pub(crate) fn in_batch(operation: &BatchOperation) -> Self {
        const POINTER: u32 = 1;
        let extent @ [width, height, _] = operation.extent;
        let [source, target] = operation.operands.map(|[kind, start, pitch, rows, _hint]| {
            // Zero means that there are no gaps.
            let [pitch, rows] = [pitch.max(width), rows.max(height)];
            let kind = if kind as u32 == POINTER { UNIFIED.into() } else { 0 };
            Operand::pitched([kind, 0, start], [0; 3], pitch, rows)
        });
        Self { source, target, extent }
    }

    pub(crate) fn add_to(&self, reach: &mut Reach) {
        for operand in [self.target, self.source] {
            reach.add(operand.base);
            if operand.start != operand.base {
                reach.add(operand.start);
            }
        }
    }

    /// The source and the start of the target, if the copy is linear and its source may be on a device.
    pub(crate) fn as_linear_from_device(&self) -> Option<(Range<u64>, u64)> {
        let ([size, 1, 1], Side::Either) = (self.extent, self.source.side) else { return None };
        Some((self.source.start..self.source.start.checked_add(size)?, self.target.start))
    }

    /// The copy, if it is a small one to the device whose source is not known to be on a device.
    pub(crate) fn as_upload(&self) -> Option<Upload> {
        let [width, height, depth] = self.extent;
        let size = width.saturating_mul(height).saturating_mul(depth);
        let is_small = width >= 8 && (1..=LARGEST_UPLOAD).contains(&size);
        let is_to_device = self.target.side != Side::Host && self.target.base != 0;
        (is_small && is_to_device && self.source.base != 0).then_some(())?;
        let kind = driver::memory_type(self.source.start);
        (kind != DEVICE).then_some(())?;
        let rows = (0..depth).flat_map(|layer| (0..height).map(move |row| (row, layer)));
        let aligned_part = |(row, layer)| {
            let skipped = self.target.row(row, layer).wrapping_neg() % 8;
            let [source, target] =
                [self.source, self.target].map(|it| it.row(row, layer).wrapping_add(skipped));
            Row { source, target, count: (width - skipped) as usize / 8 }
        };
        Some(Upload {
            rows: rows.map(aligned_part).collect(),
            is_said_host: self.source.side == Side::Host,
            is_pinned: kind == HOST,
        })
    }
}

/// `CUDA_MEMCPY3D_BATCH_OP`.
#[repr(C)]
pub(crate) struct BatchOperation {
    operands: [[u64; 5]; 2],
    extent: [u64; 3],
    _order_and_flags: u64,
}
