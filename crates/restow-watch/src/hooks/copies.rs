//! The driver's many descriptions of a copy in one form, and the pointers that a small upload carries.

use super::driver;
use super::reach::{Reach, array, could_be_address, read};

/// Tables of pointers are small, and scanning every upload would slow the large ones.
const LARGEST_UPLOAD: u64 = 64 << 10;

/// `CU_POINTER_ATTRIBUTE_MEMORY_TYPE`, and the values of `CUmemorytype`.
const MEMORY_TYPE: u32 = 2;
const HOST: u32 = 1;
const DEVICE: u32 = 2;
const UNIFIED: u32 = 4;

/// Where the call says that an operand lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Side {
    Host,
    Device,
    /// The driver tells from the address.
    Either,
    /// A CUDA array, which has no address.
    #[default]
    Array,
}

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
    fn linear(side: Side, start: u64) -> Self {
        Self { side, base: start, start, ..Self::default() }
    }

    /// `kind` is a `CUmemorytype` in its lower half.
    fn pitched([kind, host, device]: [u64; 3], [x, y, z]: [u64; 3], pitch: u64, rows: u64) -> Self {
        let (side, base) = match kind as u32 {
            HOST => (Side::Host, host),
            DEVICE => (Side::Device, device),
            UNIFIED => (Side::Either, device),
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

    fn may_be_on_device(&self) -> bool {
        matches!(self.side, Side::Device | Side::Either)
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
    pub(crate) fn linear(target: (Side, u64), source: (Side, u64), size: u64) -> Self {
        let [source, target] = [source, target].map(|(side, start)| Operand::linear(side, start));
        Self { source, target, extent: [size, 1, 1] }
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
        for operand in [self.target, self.source].iter().filter(|it| it.may_be_on_device()) {
            reach.add(operand.base);
            if operand.start != operand.base {
                reach.add(operand.start);
            }
        }
    }

    /// Whether this is a small copy to the device whose source is not known to be on a device.
    pub(crate) fn may_upload_pointers(&self) -> bool {
        let size = self.extent.iter().fold(1, |size: u64, &count| size.saturating_mul(count));
        let is_on_device = |address| {
            let mut kind = 0;
            // SAFETY: the driver checks the address, and writes one integer.
            unsafe { driver::pointer_attribute(&mut kind, MEMORY_TYPE, address) }.is_ok()
                && kind == DEVICE
        };
        (self.extent[0] >= 8 && (1..=LARGEST_UPLOAD).contains(&size))
            && (self.target.may_be_on_device() && self.source.base != 0)
            && match self.source.side {
                Side::Host => true,
                Side::Either => !is_on_device(self.source.start),
                Side::Device | Side::Array => false,
            }
    }

    /// Adds the words that an upload puts at aligned addresses, and returns the first address that it
    /// writes. Only for a copy that [may upload pointers](Self::may_upload_pointers).
    ///
    /// # Safety
    /// If `is_running`, the program is handing this copy to the driver now.
    pub(crate) unsafe fn read_upload(&self, is_running: bool, words: &mut Vec<u64>) -> u64 {
        let [width, height, depth] = self.extent;
        for (row, layer) in (0..depth).flat_map(|layer| (0..height).map(move |row| (row, layer))) {
            let skipped = self.target.row(row, layer).wrapping_neg() % 8;
            let source = self.source.row(row, layer).wrapping_add(skipped);
            let count = (width - skipped) / 8;
            if is_running && self.source.side == Side::Host {
                // SAFETY: the call says that these bytes are host memory.
                let source = unsafe { array::<[u8; 8]>(source, count) };
                words.extend(source.iter().map(|&bytes| u64::from_le_bytes(bytes)));
            } else {
                read_if_mapped(source, count as usize, words);
            }
        }
        words.retain(|&word| could_be_address(word));
        self.target.start
    }
}

/// `CUDA_MEMCPY3D_BATCH_OP`.
#[repr(C)]
pub(crate) struct BatchOperation {
    operands: [[u64; 5]; 2],
    extent: [u64; 3],
    _order_and_flags: u64,
}

/// Appends `count` words from `source`, or none if the processor cannot read them. The driver takes an
/// address whose device memory is paged out for the host's, and a graph may outlive a disabled copy's
/// source. So the kernel does the reading, and nothing faults.
fn read_if_mapped(source: u64, count: usize, words: &mut Vec<u64>) {
    words.reserve(count);
    let iov_len = count * 8;
    let local = libc::iovec { iov_base: words.spare_capacity_mut().as_mut_ptr().cast(), iov_len };
    let remote = libc::iovec { iov_base: source as _, iov_len };
    // SAFETY: the kernel writes only into the spare capacity, and says how much it wrote.
    unsafe {
        if libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) == iov_len as isize {
            words.set_len(words.len() + count);
        }
    }
}
