//! The tables from which the copy shader learns its regions. Pure: it calls no driver.
//!
//! A wave's regions are cut into tiles, numbered through the wave. Its table is the regions, each
//! with its first tile, and then an index that gives, for each run of `2^shift` tiles, the regions
//! of the run's first and last tile. The layout is that of `shaders/copy.comp`.

use crate::pipeline::words;

/// The bytes that one invocation loads at once.
pub(super) const VECTOR: u64 = 16;

/// The bytes that one workgroup copies: `WIDTH * LOADS` vectors, as the shader has them.
const TILE: u64 = 128 * 4 * VECTOR;

/// The longest region. It keeps the shader's byte offsets within 32 bits, signed or not.
const MAX_REGION: u64 = 1 << 30;

/// Index entries for each region, at most. A search then takes about one step, yet the table's size
/// does not depend on the bytes copied. From 1 to 64 made no difference on an H100.
const RUNS_PER_REGION: u32 = 1;

/// A copy for the shader, by address, in whole and aligned vectors.
#[derive(Clone, Copy, Debug)]
pub(super) struct Region {
    pub(super) source: u64,
    pub(super) target: u64,
    pub(super) size: u64,
}

/// One wave's part of a table.
#[derive(Clone, Copy, Debug)]
pub(super) struct Dispatch {
    /// Byte offsets in the table.
    pub(super) regions: u64,
    pub(super) index: u64,
    pub(super) tiles: u32,
    pub(super) shift: u32,
}

/// Appends a wave to `table`, whose length stays a multiple of 16 bytes. Gives `None`, and appends
/// nothing, if the wave is empty or has more tiles than 31 bits can number.
pub(super) fn append(table: &mut Vec<u32>, wave: &[Region]) -> Option<Dispatch> {
    const WORDS: usize = 8;
    let tiles = wave.iter().map(|region| region.size.div_ceil(TILE)).sum::<u64>();
    let tiles = i32::try_from(tiles).ok().filter(|&tiles| tiles > 0)?.cast_unsigned();

    let start = table.len();
    let mut first_tile = 0;
    for region in wave {
        let mut done = 0;
        while done < region.size {
            let size = (region.size - done).min(MAX_REGION);
            let ([a, b], [c, d]) = (words(region.source + done), words(region.target + done));
            table.extend_from_slice(&[a, b, c, d, first_tile, (size / VECTOR) as u32, 0, 0]);
            first_tile += size.div_ceil(TILE) as u32;
            done += size;
        }
    }
    let index = table.len();
    let count = ((index - start) / WORDS) as u32;
    let shift = tiles.div_ceil(count.saturating_mul(RUNS_PER_REGION)).next_power_of_two().ilog2();

    let mut region = 0;
    for run in (0..tiles).step_by(1 << shift) {
        for tile in [run, (run + (1 << shift)).min(tiles) - 1] {
            while region + 1 < count && table[start + (region as usize + 1) * WORDS + 4] <= tile {
                region += 1;
            }
            table.push(region);
        }
    }
    table.resize(table.len().next_multiple_of(4), 0);
    Some(Dispatch { regions: 4 * start as u64, index: 4 * index as u64, tiles, shift })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_index_brackets_the_region_of_every_tile_and_long_regions_are_cut() {
        let sizes = [16, TILE, 2 * MAX_REGION + 16, TILE + 16, 16, 16, 900 * TILE];
        let wave = sizes.map(|size| Region { source: 1 << 40, target: 2 << 40, size });
        let mut table = vec![0; 4];
        let dispatch = append(&mut table, &wave).unwrap();
        let (regions, index) =
            table[4..].split_at((dispatch.index - dispatch.regions) as usize / 4);
        assert_eq!(regions.len(), 8 * (sizes.len() + 2));
        assert_eq!(regions[8 * 4..][..4], [1 << 31, 1 << 8, 1 << 31, 2 << 8]);

        let (mut next, mut bytes) = (0, 0);
        for (number, region) in (0..).zip(regions.chunks(8)) {
            assert_eq!(region[4], next);
            let size = u64::from(region[5]) * VECTOR;
            (next, bytes) = (next + size.div_ceil(TILE) as u32, bytes + size);
            for tile in region[4]..next {
                let run = &index[2 * (tile >> dispatch.shift) as usize..];
                assert!((run[0]..=run[1]).contains(&number), "tile {tile}");
            }
        }
        assert_eq!((next, bytes), (dispatch.tiles, sizes.iter().sum()));
    }
}
