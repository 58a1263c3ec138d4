//! The work that a pager gives the simulated device. It visits only the chunks that have been written,
//! so that a test can page many MiB quickly. For the same reason it packs into a format of its own.

use alloc::vec::Vec;

use super::memory::{CHUNK, Pages};
use crate::StorageRange;
use crate::paging::FINGERPRINT_CHUNK;
use crate::unpinned::write_findings;

const INDEX_BYTES: usize = size_of::<u32>();

/// All ranges are whole chunks, in frames or slabs.
#[derive(Clone, Debug)]
pub(super) enum FrameJob {
    Copy {
        source: StorageRange,
        target: StorageRange,
    },
    /// `results` are the parts of slabs that lie at the two addresses.
    Examine {
        frame: StorageRange,
        results: Vec<StorageRange>,
        prints: u64,
        /// Where the packed size goes, and the eighths that it is chosen from.
        measure: Option<(u64, Vec<u64>)>,
    },
    Pack {
        plain: StorageRange,
        packed: StorageRange,
        eighths: Vec<u64>,
    },
    Unpack {
        packed: StorageRange,
        plain: StorageRange,
    },
}

impl FrameJob {
    /// The range that it reads, and those that it writes.
    pub(super) fn touches(&self) -> (StorageRange, &[StorageRange]) {
        match self {
            Self::Examine { frame, results, .. } => (*frame, results),
            Self::Copy { source, target }
            | Self::Pack { plain: source, packed: target, .. }
            | Self::Unpack { packed: source, plain: target } => {
                (*source, core::slice::from_ref(target))
            }
        }
    }

    pub(super) fn run(self, pages: &mut Pages) {
        match self {
            Self::Copy { source, target } => pages.copy_chunks(source, target),
            Self::Examine { frame, results, prints, measure } => {
                let is_pinned = results.iter().all(|range| pages.get(range.page).is_ok());
                results.into_iter().for_each(|range| pages.clear(range));
                let print = |offset| {
                    let part = StorageRange::new(frame.page, offset, FINGERPRINT_CHUNK);
                    pages.written(part).fold(0, mix_in)
                };
                let all = (0..frame.size).step_by(FINGERPRINT_CHUNK as usize).map(print);
                let packed_size =
                    measure.map(|(at, eighths)| (at, packed_size(pages, frame, &eighths)));
                if is_pinned {
                    // SAFETY: both addresses lie in slabs that still exist, and the pager has promised
                    // that nothing else uses them.
                    unsafe { write_findings(prints, all, packed_size) };
                }
            }
            Self::Pack { plain, packed, eighths } => pack(pages, plain, packed, &eighths),
            Self::Unpack { packed, plain } => unpack(pages, packed, plain),
        }
    }
}

/// Adds a chunk to a print. Each step is reversible, so a change to any one word changes the print.
fn mix_in(print: u128, (index, chunk): (u64, &[u8; CHUNK])) -> u128 {
    const ODD: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835;
    let mix = |print: u128, word: u128| (print ^ word).wrapping_mul(ODD).rotate_left(47);
    let words = chunk.as_chunks().0.iter().map(|&word| u128::from_le_bytes(word));
    words.fold(mix(print, u128::from(index) + 1), mix)
}

/// A packed frame starts with a list: its own size in chunks, the count of written chunks, and the index of
/// each. Those chunks lie at its end, so that a copy which stops short loses some.
fn packed_size(pages: &Pages, plain: StorageRange, eighths: &[u64]) -> u64 {
    let count = pages.written(plain).count();
    let needed = ((2 + count) * INDEX_BYTES).next_multiple_of(CHUNK) + count * CHUNK;
    let choice = pages.written(plain).next().map_or(0, |(_, chunk)| usize::from(chunk[0]));
    let claimed = plain.size / 8 * eighths.get(choice % eighths.len().max(1)).unwrap_or(&8);
    claimed.next_multiple_of(CHUNK as u64).max(needed as u64)
}

fn chunk_of(range: StorageRange, index: u32) -> StorageRange {
    StorageRange::new(range.page, range.offset + u64::from(index) * CHUNK as u64, CHUNK as u64)
}

fn pack(pages: &mut Pages, plain: StorageRange, packed: StorageRange, eighths: &[u64]) {
    let indices: Vec<_> = pages.written(plain).map(|(index, _)| index as u32).collect();
    let head = [(packed_size(pages, plain, eighths) / CHUNK as u64) as u32, indices.len() as u32];
    let list: Vec<_> = head.iter().chain(&indices).flat_map(|it| it.to_le_bytes()).collect();
    pages.clear(packed);
    pages.write(packed.page, packed.offset, &list);
    for (place, index) in (0..head[0]).rev().zip(indices) {
        pages.copy_chunks(chunk_of(plain, index), chunk_of(packed, place));
    }
}

fn unpack(pages: &mut Pages, packed: StorageRange, plain: StorageRange) {
    let numbers = |count: u64| -> Vec<_> {
        let size = (count * INDEX_BYTES as u64).min(packed.size);
        let bytes = pages.read(StorageRange { size, ..packed });
        bytes.as_chunks().0.iter().map(|&number| u32::from_le_bytes(number)).collect()
    };
    let list = numbers(2 + u64::from(numbers(2)[1]));
    pages.clear(plain);
    for (place, &index) in (0..list[0]).rev().zip(&list[2..]) {
        pages.copy_chunks(chunk_of(packed, place), chunk_of(plain, index));
    }
}
