//! Seeded bytes to pack, for simulations, benchmarks and the tests of every kernel.

use fastrand::Rng;

use crate::head::{TILE_BYTES, WORD};
use crate::{PACKED_ALIGNMENT, TILE, bound};

/// What an allocation holds. The floats are normally distributed, with a deviation of 0.022 as weights have.
///
/// The shaders that make the same words know each kind by its number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Contents {
    /// Random bytes, which do not pack.
    #[default]
    Random = 0,
    /// bf16 floats.
    Bf16 = 1,
    /// fp16 floats.
    F16 = 2,
    /// 32-bit floats.
    F32 = 3,
    /// Zeros.
    Zeros = 4,
}

impl Contents {
    /// Every kind, by its number.
    pub const ALL: [Self; 5] = [Self::Random, Self::Bf16, Self::F16, Self::F32, Self::Zeros];

    /// Fills `bytes` with such contents.
    pub fn fill(self, seed: u64, bytes: &mut [u8]) {
        let rng = &mut Rng::with_seed(seed);
        fill_words(bytes, || self.word(rng.u32(..)));
    }

    /// What this many bytes of such contents take when packed, on average.
    pub fn packed_size(self, plain_bytes: u64) -> u64 {
        // A test compares these with what `fill` gives.
        let saved_per_tile = match self {
            Self::Random => 0,
            Self::Bf16 => 651,
            Self::F16 => 267,
            Self::F32 => 324,
            Self::Zeros => TILE - PACKED_ALIGNMENT,
        };
        bound(plain_bytes) - plain_bytes / TILE * saved_per_tile
    }

    /// A word of such contents, made from a random word.
    #[inline]
    pub fn word(self, random: u32) -> u32 {
        match self {
            Self::Random => random,
            Self::Bf16 => normal(random) >> 16 | normal(!random) & 0xffff_0000,
            Self::F16 => to_f16(normal(random)) | to_f16(normal(!random)) << 16,
            Self::F32 => normal(random),
            Self::Zeros => 0,
        }
    }
}

/// The bits of an f32 that is close to normally distributed: the sum of six uniform numbers. No step
/// rounds, so every device gets the same bits.
#[inline]
fn normal(random: u32) -> u32 {
    let mut sum = 0;
    for round in 1..4_u32 {
        let mixed = random.wrapping_add(round.wrapping_mul(0x9e37_79b9)).wrapping_mul(0x2c1b_3c6d);
        let mixed = (mixed ^ mixed >> 15).wrapping_mul(0x297a_2d39);
        sum += (mixed >> 16) + ((mixed ^ mixed >> 16) & 0xffff);
    }
    let centred = (sum << 5 | random & 31).cast_signed() - 3 * (0xffff << 5);
    (centred as f32 / 67_108_864.0).to_bits()
}

/// Rounds towards zero. The float must not be too large for fp16.
fn to_f16(bits: u32) -> u32 {
    // This factor is 2⁻¹¹², the difference of the two exponent biases.
    let rebiased = f32::from_bits(bits).abs() * f32::from_bits(15 << 23);
    bits >> 16 & 0x8000 | rebiased.to_bits() >> 13
}

fn fill_words(bytes: &mut [u8], mut word: impl FnMut() -> u32) {
    for chunk in bytes.chunks_mut(WORD) {
        chunk.copy_from_slice(&word().to_le_bytes()[..chunk.len()]);
    }
}

/// Fills `bytes` with tiles that try every path of a packer: all forms, with no, some or nothing but rare
/// exponents and escapes, windows at both ends, NaNs with payloads, infinities, denormals and both zeros.
pub fn fill_with_hard_cases(seed: u64, bytes: &mut [u8]) {
    let rng = &mut Rng::with_seed(seed);
    for tile in bytes.chunks_mut(TILE_BYTES) {
        match rng.u8(..10) {
            0 => Contents::ALL[rng.usize(..Contents::ALL.len())].fill(rng.u64(..), tile),
            1 => {
                let word = rng.u32(..);
                fill_words(tile, || word);
                tile[rng.usize(..tile.len())] ^= u8::from(rng.bool()) << rng.u8(..8);
            }
            _ => {
                let floats = HardFloats::new(rng);
                fill_words(tile, || match floats.bits {
                    32 => floats.next(rng),
                    _ => floats.next(rng) | floats.next(rng) << 16,
                });
            }
        }
    }
}

/// Floats with exponents at set distances from a centre, and a share of special values.
struct HardFloats {
    bits: u32,
    mantissa_bits: u32,
    centre: u32,
    /// The least and the greatest distance, which goes to either side.
    distances: (u32, u32),
    /// Of 256.
    special_share: u8,
}

impl HardFloats {
    fn new(rng: &mut Rng) -> Self {
        let (bits, mantissa_bits) = [(16, 7), (16, 10), (32, 23)][rng.usize(..3)];
        let distances = [(0, 0), (0, 1), (0, 2), (0, 4), (0, 7), (3, 4), (6, 9), (0, 20)];
        Self {
            bits,
            mantissa_bits,
            centre: [rng.u32(..256), rng.u32(..12), rng.u32(235..256)][rng.usize(..3)],
            distances: distances[rng.usize(..distances.len())],
            special_share: [0, 0, 0, 1, 1, 8, 64, 255][rng.usize(..8)],
        }
    }

    fn next(&self, rng: &mut Rng) -> u32 {
        let highest_exponent = (1 << (self.bits - 1 - self.mantissa_bits)) - 1;
        let mut mantissa = rng.u32(..1 << self.mantissa_bits);
        let distance = rng.u32(self.distances.0..=self.distances.1);
        let exponent = if rng.u8(..) < self.special_share {
            mantissa *= u32::from(rng.bool());
            highest_exponent * u32::from(rng.bool())
        } else if rng.bool() {
            self.centre + distance
        } else {
            self.centre.wrapping_sub(distance)
        };
        let sign = u32::from(rng.bool()) << (self.bits - 1);
        sign | (exponent & highest_exponent) << self.mantissa_bits | mantissa
    }
}
