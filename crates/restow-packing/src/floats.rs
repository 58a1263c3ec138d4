//! Splits a tile of floats into exponents and kept bits, and joins those again. Both only move bits,
//! so they undo each other whatever the tile holds.

use crate::head::{Float, LANES, Row, TILE_BYTES, WORD};

/// The bits of a word that are the exponents of two bf16 values.
const EXPONENT_BITS: u32 = 0x7f80_7f80;
/// The lowest bit of each byte.
const EACH: u32 = 0x0101_0101;
/// An fp16 exponent has five bits, so a bf16 exponent's byte also holds three of its mantissa.
const F16_EXTRA_BITS: usize = 3;

#[derive(Default)]
pub(crate) struct Floats {
    /// A row for each group. Each word has four exponents.
    pub(crate) exponents: [Row; 8],
    /// A row for each group. Then for f32 the low halves, and for fp16 a row for each extra bit.
    pub(crate) kept: [Row; 12],
}

impl Floats {
    pub(crate) fn split(float: Float, tile: &[u8; TILE_BYTES]) -> Self {
        let (mut floats, words) = (Self::default(), tile.as_chunks::<WORD>().0);
        for group in 0..float.groups() {
            for lane in 0..LANES {
                let word = |index| u32::from_le_bytes(words[position(lane, index)]);
                let [first, second] = [0, 1].map(|half| match float {
                    Float::Bf16 | Float::F16 => word(2 * group + half),
                    Float::F32 => {
                        let at = 4 * group + 2 * half;
                        let [low, high] = swap_halves([word(at), word(at + 1)]);
                        floats.kept[4 + 2 * group + half][lane] = low;
                        high
                    }
                });
                // Turned by a byte, the second word has its signs and mantissas where the first has exponents.
                let [kept, exponents] = swap_exponent_bits([first, second.rotate_left(8)]);
                let mut exponents = exponents.rotate_right(7);
                if float == Float::F16 {
                    for bit in 0..F16_EXTRA_BITS {
                        floats.kept[8 + bit][lane] |= (exponents >> bit & EACH) << group;
                    }
                    exponents = exponents >> F16_EXTRA_BITS & (31 * EACH);
                }
                (floats.kept[group][lane], floats.exponents[group][lane]) = (kept, exponents);
            }
        }
        floats
    }

    pub(crate) fn join(&self, float: Float, tile: &mut [u8; TILE_BYTES]) {
        let words = tile.as_chunks_mut::<WORD>().0;
        for group in 0..float.groups() {
            for lane in 0..LANES {
                let mut put = |index, word: u32| words[position(lane, index)] = word.to_le_bytes();
                let mut exponents = self.exponents[group][lane];
                if float == Float::F16 {
                    exponents <<= F16_EXTRA_BITS;
                    for bit in 0..F16_EXTRA_BITS {
                        exponents |= (self.kept[8 + bit][lane] >> group & EACH) << bit;
                    }
                }
                let [first, second] =
                    swap_exponent_bits([self.kept[group][lane], exponents.rotate_left(7)]);
                for (half, word) in [first, second.rotate_right(8)].into_iter().enumerate() {
                    if float == Float::F32 {
                        let pair = swap_halves([self.kept[4 + 2 * group + half][lane], word]);
                        put(4 * group + 2 * half, pair[0]);
                        put(4 * group + 2 * half + 1, pair[1]);
                    } else {
                        put(2 * group + half, word);
                    }
                }
            }
        }
    }
}

/// Which word of a tile is a lane's word `index`.
fn position(lane: usize, index: usize) -> usize {
    (index / 4 * LANES + lane) * 4 + index % 4
}

fn swap_exponent_bits([first, second]: [u32; 2]) -> [u32; 2] {
    let differences = (first ^ second) & EXPONENT_BITS;
    [first ^ differences, second ^ differences]
}

/// Turns two words into their low halves and their high halves, and back.
fn swap_halves([first, second]: [u32; 2]) -> [u32; 2] {
    [first & 0xffff | second << 16, first >> 16 | second & 0xffff_0000]
}
