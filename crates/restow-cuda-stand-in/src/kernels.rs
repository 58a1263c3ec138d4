//! restow's kernels, and the other work of a stream. Each kernel is done here as its source says, and
//! a launch that breaks a rule of that source faults.

use std::ffi::c_void;

use restow_packing::Contents;

use crate::memory::Memory;
use crate::packing::{self, Pass};
use crate::status::{ILLEGAL_ADDRESS, LAUNCH_FAILED, Outcome, require};

pub(crate) const THREADS: u32 = 256;
const SHORT_ROWS: usize = 168;
const WAVE_TILE: u32 = 16 << 10;
const SLIDE_TILE: u32 = 32 << 10;
const PATTERN_TILE: u32 = 16 << 10;
const FINGERPRINT_PAIRS: usize = 4096;

#[derive(Clone, Copy)]
pub(crate) enum Kernel {
    Wave,
    LongWave,
    Slide,
    Pattern,
    Fingerprint,
    Packing(Pass),
}

/// A region, as restow-cuda's kernels/copy.cu has it.
#[repr(C)]
struct Row {
    source: usize,
    target: usize,
    size: u32,
    first_tile: u32,
}

/// The parameter of its short launches.
#[repr(C)]
struct Table {
    progress: usize,
    launch: u64,
    count: usize,
    rows: [Row; SHORT_ROWS],
}

/// The parameter of restow-cli's pattern.cu.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Piece {
    words: usize,
    verdict: usize,
    keys: [u32; 2],
    first_word: u32,
    bytes: u32,
    contents: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct Region {
    source: usize,
    target: usize,
    size: usize,
}

#[derive(Clone)]
pub(crate) enum Job {
    Fill {
        target: usize,
        byte: u8,
        size: usize,
    },
    Write {
        target: usize,
        bytes: Vec<u8>,
    },
    /// It reads its rows only when it runs.
    LongWave {
        rows: usize,
        count: usize,
        blocks: u32,
    },
    /// In this order.
    Copy(Vec<Region>),
    Pattern(Piece),
    /// The addresses of the memory, the key and the prints, and the count of chunks.
    Fingerprint([usize; 3], usize),
    Packing(packing::Launch),
    /// A launch that would hang or race.
    Broken,
}

impl Kernel {
    /// The kernel of this name, and the text by which its PTX declares the parameters expected here.
    pub(crate) fn named(name: &str) -> Option<(Self, String)> {
        let one_of = |bytes: usize| format!("{name}_param_0[{bytes}]");
        Some(match name {
            "restow_wave" => (Self::Wave, one_of(size_of::<Table>())),
            "restow_long_wave" => (Self::LongWave, format!(".u64 {name}_param_1")),
            "restow_slide" => (Self::Slide, one_of(size_of::<Table>())),
            "restow_pattern" => (Self::Pattern, one_of(size_of::<Piece>())),
            "restow_fingerprint" => (Self::Fingerprint, format!(".u64 {name}_param_2")),
            "restow_measure" => (Self::Packing(Pass::Measure), format!(".u64 {name}_param_3")),
            "restow_pack" => (Self::Packing(Pass::Pack), format!(".u64 {name}_param_5")),
            "restow_unpack" => (Self::Packing(Pass::Unpack), format!(".u64 {name}_param_3")),
            _ => return None,
        })
    }

    /// The threads that each of its blocks must have.
    pub(crate) fn threads(self) -> u32 {
        if matches!(self, Self::Packing(_)) { packing::THREADS } else { THREADS }
    }

    /// The work of one launch.
    ///
    /// # Safety
    /// `parameters` are this kernel's, with the sizes that [`named`](Self::named) expects.
    pub(crate) unsafe fn job(
        self,
        parameters: *const *const c_void,
        blocks: u32,
        memory: &Memory,
    ) -> Job {
        // SAFETY: the caller's promise.
        let job = unsafe {
            let parameter = *parameters;
            match self {
                Self::Wave => (*parameter.cast::<Table>()).wave(blocks),
                Self::LongWave => {
                    let [rows, count] = [parameter, *parameters.add(1)].map(|it| *it.cast());
                    Some(Job::LongWave { rows, count, blocks })
                }
                Self::Slide => (*parameter.cast::<Table>()).slide(blocks, memory),
                Self::Pattern => Some(*parameter.cast::<Piece>())
                    .filter(|piece| blocks == piece.bytes.div_ceil(PATTERN_TILE))
                    .map(Job::Pattern),
                Self::Packing(pass) => {
                    packing::Launch::new(pass, parameters, blocks).map(Job::Packing)
                }
                Self::Fingerprint => {
                    let addresses = [0, 1, 2].map(|index| *(*parameters.add(index)).cast());
                    Some(Job::Fingerprint(addresses, blocks as usize))
                }
            }
        };
        job.unwrap_or(Job::Broken)
    }
}

impl Job {
    pub(crate) fn copy(source: usize, target: usize, size: usize) -> Self {
        Self::Copy(vec![Region { source, target, size }])
    }

    pub(crate) fn run(self, memory: &Memory) -> Outcome {
        let reach = |start: usize, size| {
            require(memory.is_usable(start, size), ILLEGAL_ADDRESS).map(|()| start as *mut u8)
        };
        // SAFETY: `reach` has checked every range, and the lock keeps them mapped.
        unsafe {
            match self {
                Self::Fill { target, byte, size } => reach(target, size)?.write_bytes(byte, size),
                Self::Write { target, bytes } => {
                    reach(target, bytes.len())?.copy_from(bytes.as_ptr(), bytes.len());
                }
                Self::LongWave { rows, count, blocks } => {
                    let rows = reach(rows, count * size_of::<Row>())?.cast();
                    let job = wave(std::slice::from_raw_parts(rows, count), blocks);
                    job.unwrap_or(Self::Broken).run(memory)?;
                }
                Self::Copy(regions) => {
                    for Region { source, target, size } in regions {
                        reach(target, size)?.copy_from(reach(source, size)?, size);
                    }
                }
                Self::Pattern(piece) => {
                    let count = piece.bytes.div_ceil(4) as usize;
                    let words = reach(piece.words, 4 * count)?.cast();
                    let words = std::slice::from_raw_parts_mut(words, count);
                    match piece.verdict {
                        0 => (0..).zip(words).for_each(|(index, word)| *word = piece.word(index)),
                        verdict => *reach(verdict, 8)?.cast() = piece.check(words),
                    }
                }
                Self::Fingerprint([memory, key, prints], chunks) => {
                    let pairs = |start, chunks: usize| {
                        let first =
                            reach(start, chunks * FINGERPRINT_PAIRS * 16)?.cast::<[u64; 2]>();
                        Ok::<_, u32>(std::slice::from_raw_parts(first, chunks * FINGERPRINT_PAIRS))
                    };
                    let (key, prints) =
                        (pairs(key, 1)?, reach(prints, chunks * 16)?.cast::<u128>());
                    for (index, chunk) in
                        pairs(memory, chunks)?.chunks(FINGERPRINT_PAIRS).enumerate()
                    {
                        prints.add(index).write(fingerprint(chunk, key));
                    }
                }
                Self::Packing(launch) => launch.run(memory)?,
                Self::Broken => return Err(LAUNCH_FAILED),
            }
        }
        Ok(())
    }
}

impl Piece {
    fn word(&self, index: u32) -> u32 {
        let x = (self.first_word + index).wrapping_mul(0x9e37_79b1).wrapping_add(self.keys[0]);
        let x = (x ^ (x >> 15)).wrapping_mul(0x85eb_ca77).wrapping_add(self.keys[1]);
        Contents::ALL[self.contents as usize].word(x ^ (x >> 13))
    }

    fn check(&self, words: &[u32]) -> [u32; 2] {
        let wrong = (0..).zip(words).find(|&(index, &word)| word != self.word(index));
        let offset = wrong.map(|(at, word)| 4 * at + (word ^ self.word(at)).trailing_zeros() / 8);
        [offset.map_or(0, |offset| self.bytes.saturating_sub(offset)), self.bytes]
    }
}

/// The regions, if the launch has one block for each of their tiles.
fn regions(rows: &[Row], tile: u32, blocks: u32) -> Option<Vec<Region>> {
    let (mut regions, mut tiles) = (Vec::new(), 0);
    for &Row { source, target, size, first_tile } in rows {
        (first_tile == tiles && size > 0).then_some(())?;
        tiles += size.div_ceil(tile);
        regions.push(Region { source, target, size: size as usize });
    }
    (tiles == blocks).then_some(regions)
}

/// Backwards, since a wave may run in any order.
fn wave(rows: &[Row], blocks: u32) -> Option<Job> {
    let regions = regions(rows, WAVE_TILE, blocks)?;
    let races = |it: &Region| it.source.abs_diff(it.target) < it.size;
    (!regions.iter().any(races)).then(|| Job::Copy(regions.into_iter().rev().collect()))
}

impl Table {
    fn wave(&self, blocks: u32) -> Option<Job> {
        wave(self.rows.get(..self.count)?, blocks)
    }

    fn slide(&self, blocks: u32, memory: &Memory) -> Option<Job> {
        let regions = regions(self.rows.get(..self.count)?, SLIDE_TILE, blocks)?;
        let suits =
            |it: &Region| it.target < it.source && (it.source | it.target | it.size) & 15 == 0;
        let rises = regions.windows(2).all(|pair| pair[0].source + pair[0].size <= pair[1].source);
        let has_progress = memory.is_usable(self.progress, 8 * (1 + blocks as usize));
        (rises && regions.iter().all(suits) && has_progress && self.launch > 0)
            .then_some(Job::Copy(regions))
    }
}

/// The print of one chunk, as restow-cuda's kernels/fingerprint.cu describes it.
fn fingerprint(chunk: &[[u64; 2]], key: &[[u64; 2]]) -> u128 {
    chunk.iter().zip(key).fold(0, |sum, ([a, b], [key_a, key_b])| {
        sum.wrapping_add(u128::from(a.wrapping_add(*key_a)) * u128::from(b.wrapping_add(*key_b)))
    })
}
