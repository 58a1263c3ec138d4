//! The bytes that a verified replay keeps in each allocation.

use restow::storage::packing::Contents;

use crate::Allocation;

/// The bytes expected in one allocation. They depend on its id, on its index (so a reused id gets
/// new ones), on how often it was written and on the offset, so bytes that are stale, shifted or a neighbour's all show.
///
/// They are little-endian 32-bit words. With `[a, b]` the [keys](Self::keys) and `i` the low 32 bits
/// of the word's index, a word is computed so, and a shader can do the same:
///
/// ```text
/// x = i * 0x9e3779b1 + a;  x = (x ^ (x >> 15)) * 0x85ebca77 + b;  word = x ^ (x >> 13)
/// ```
///
/// [`Contents::word`] then turns that word into one of the pattern's [contents](Self::contents).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    index: usize,
    id: u64,
    size: u64,
    /// How many operations have written it.
    writes: u64,
    contents: Contents,
}

impl Pattern {
    /// The keys change after this many bytes, where the word's index wraps.
    pub const SPAN: u64 = 4 << 32;

    /// The pattern of an allocation, in random bytes.
    pub fn of(allocation: &Allocation<'_>) -> Self {
        let &Allocation { index, id, size, .. } = allocation;
        Self { index, id, size, writes: 0, contents: Contents::Random }
    }

    /// The same pattern in other contents. A pattern of zeros cannot show a stale or misplaced byte.
    #[must_use]
    pub fn holding(self, contents: Contents) -> Self {
        Self { contents, ..self }
    }

    /// The kind of bytes that it is made of.
    pub fn contents(&self) -> Contents {
        self.contents
    }

    /// What it holds once so many operations have written it.
    pub(crate) fn after(self, writes: u64) -> Self {
        Self { writes, ..self }
    }

    /// The allocation's size.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub(crate) fn index(&self) -> usize {
        self.index
    }

    /// The keys of the [span](Self::SPAN) that holds this offset.
    pub fn keys(&self, offset: u64) -> [u32; 2] {
        // Odd multipliers from the fractions of the golden ratio and of the square root of 3.
        let key = [self.id, self.index as u64, self.writes << 32 | (offset / Self::SPAN)]
            .iter()
            .fold(1, |key: u64, part| {
                let key = (key ^ part).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                (key ^ (key >> 32)).wrapping_mul(0xbb67_ae85_84ca_a73b).rotate_left(29)
            });
        [key as u32, (key >> 32) as u32]
    }

    /// Puts in `bytes` what the allocation should hold from `offset` on.
    pub fn fill(&self, mut offset: u64, mut bytes: &mut [u8]) {
        while !bytes.is_empty() {
            let (keys, first, skip) =
                (self.keys(offset), (offset / 4) as u32, (offset % 4) as usize);
            let in_span = usize::try_from(Self::SPAN - offset % Self::SPAN).unwrap_or(usize::MAX);
            let whole = bytes.len().min(in_span) & !3;
            let done = if skip > 0 || whole == 0 {
                let count = bytes.len().min(4 - skip);
                bytes[..count]
                    .copy_from_slice(&word(keys, first, self.contents)[skip..skip + count]);
                count
            } else {
                for (nth, target) in bytes[..whole].as_chunks_mut().0.iter_mut().enumerate() {
                    *target = word(keys, first.wrapping_add(nth as u32), self.contents);
                }
                whole
            };
            bytes = &mut bytes[done..];
            offset = offset.wrapping_add(done as u64);
        }
    }
}

#[inline]
fn word([a, b]: [u32; 2], index: u32, contents: Contents) -> [u8; 4] {
    let x = index.wrapping_mul(0x9e37_79b1).wrapping_add(a);
    let x = (x ^ (x >> 15)).wrapping_mul(0x85eb_ca77).wrapping_add(b);
    contents.word(x ^ (x >> 13)).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(id: u64, index: usize, offset: u64, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        Pattern { index, id, size: u64::MAX, writes: 0, contents: Contents::Random }
            .fill(offset, &mut bytes);
        bytes
    }

    #[test]
    fn any_piece_agrees_with_the_whole_also_across_a_span() {
        let start = Pattern::SPAN - 16;
        let whole = bytes(7, 3, start, 32);
        for from in 0..32 {
            for to in from..32 {
                assert_eq!(bytes(7, 3, start + from as u64, to - from), whole[from..to]);
            }
        }
    }

    #[test]
    fn another_id_index_or_offset_changes_nearly_every_byte() {
        let base = bytes(7, 3, 0, 4096);
        let others =
            [(8, 3, 0), (7, 4, 0), (3, 7, 0), (7, 3, 256), (7, 3, 1 << 32), (7, 3, Pattern::SPAN)];
        for (id, index, offset) in others {
            let other = bytes(id, index, offset, 4096);
            let same = base.iter().zip(&other).filter(|(a, b)| a == b).count();
            // Chance alone gives 16.
            assert!(same < 48, "{same} bytes are the same for {id}, {index}, {offset}");
        }
    }
}
