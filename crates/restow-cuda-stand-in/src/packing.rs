//! The kernels of restow-cuda's kernels/packing.cu, done by the host's version of their format.

use std::ffi::c_void;
use std::slice;

use restow_packing::TILE;

use crate::memory::Memory;
use crate::status::{ILLEGAL_ADDRESS, LAUNCH_FAILED, Outcome, require};

pub(crate) const THREADS: u32 = 128;
const BLOCK_BYTES: usize = THREADS as usize / 32 * TILE as usize;

#[derive(Clone, Copy)]
pub(crate) enum Pass {
    Measure,
    Pack,
    Unpack,
}

/// One launch. An address that its kernel does not have is 0.
#[derive(Clone, Copy)]
pub(crate) struct Launch {
    pass: Pass,
    plain: usize,
    length: usize,
    counter: usize,
    size_at: usize,
    packed: usize,
    packed_words: usize,
}

impl Launch {
    /// `None` unless the launch has the blocks that its length needs, and its addresses are aligned.
    ///
    /// # Safety
    /// `parameters` are those of the pass's kernel.
    pub(crate) unsafe fn new(
        pass: Pass,
        parameters: *const *const c_void,
        blocks: u32,
    ) -> Option<Self> {
        // SAFETY: the caller's promise. Every parameter has 64 bits.
        let get = |index| unsafe { *(*parameters.add(index)).cast::<usize>() };
        let [counter, size_at, packed, packed_words] = match pass {
            Pass::Measure => [get(2), get(3), 0, 0],
            Pass::Pack => [2, 3, 4, 5].map(get),
            Pass::Unpack => [0, 0, get(2), get(3)],
        };
        let (plain, length) = (get(0), get(1));
        let is_aligned = (counter | size_at) % 8 == 0 && packed % 4 == 0;
        (is_aligned && blocks as usize == length.div_ceil(BLOCK_BYTES)).then_some(Self {
            pass,
            plain,
            length,
            counter,
            size_at,
            packed,
            packed_words,
        })
    }

    pub(crate) fn run(self, memory: &Memory) -> Outcome {
        let reach = |start: usize, size| {
            require(memory.is_usable(start, size), ILLEGAL_ADDRESS)?;
            // SAFETY: the range is checked, and the lock keeps it mapped. A launch's ranges are disjoint.
            Ok::<_, u32>(unsafe { slice::from_raw_parts_mut(start as *mut u8, size) })
        };
        let plain = reach(self.plain, self.length)?;
        let packed = match self.packed_words {
            0 => &mut [],
            words => reach(self.packed, 4 * words)?,
        };
        let size = match self.pass {
            Pass::Measure => restow_packing::measure(plain),
            Pass::Pack => restow_packing::pack(plain, packed)
                .unwrap_or_else(|_| restow_packing::measure(plain)),
            // The kernel does not report malformed bytes either.
            Pass::Unpack => return restow_packing::unpack(packed, plain).or(Ok(())),
        };
        require(reach(self.counter, 8)? == [0; 8], LAUNCH_FAILED)?;
        if self.size_at != 0 {
            reach(self.size_at, 8)?.copy_from_slice(&size.to_ne_bytes());
        }
        Ok(())
    }
}
