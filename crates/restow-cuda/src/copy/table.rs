//! The parameters of one launch of a copy kernel, as kernels/copy.cu declares them.
//!
//! The regions travel in the launch itself. So a copy needs no memory when memory is shortest, and
//! nothing has to be kept until it has run.

const REGIONS: usize = 168;
pub(super) const THREADS: u32 = 256;
/// The most tiles in one launch of a slide. Each has a word in its stream's progress.
pub(super) const SLIDE_TILES: u32 = 8191;

/// A copy between addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Region {
    pub(super) source: u64,
    pub(super) target: u64,
    pub(super) size: u64,
}

impl Region {
    /// What is left after its first `bytes`.
    pub(super) fn after(self, bytes: u64) -> Self {
        Self { source: self.source + bytes, target: self.target + bytes, size: self.size - bytes }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kernel {
    Wave,
    Slide,
}

impl Kernel {
    fn tile_size(self) -> u64 {
        match self {
            Self::Wave => 16 << 10,
            Self::Slide => 32 << 10,
        }
    }

    fn most_tiles(self) -> u32 {
        match self {
            // 2 GiB, so that every size fits 32 bits.
            Self::Wave => 1 << 17,
            Self::Slide => SLIDE_TILES,
        }
    }
}

#[derive(Debug)]
#[repr(C)]
pub(super) struct Table {
    /// For a slide: the address of the stream's progress, and a number that no earlier launch had.
    pub(super) progress: u64,
    pub(super) launch: u64,
    count: u64,
    source: [u64; REGIONS],
    target: [u64; REGIONS],
    size: [u32; REGIONS],
    first_tile: [u32; REGIONS],
}

const _: () = assert!(size_of::<Table>() <= 4096);

#[derive(Debug)]
pub(super) struct Launch {
    pub(super) kernel: Kernel,
    pub(super) tiles: u32,
    pub(super) table: Box<Table>,
}

impl Launch {
    fn new(kernel: Kernel) -> Self {
        let (addresses, words) = ([0; REGIONS], [0; REGIONS]);
        let (source, target, size, first_tile) = (addresses, addresses, words, words);
        let table = Table { progress: 0, launch: 0, count: 0, source, target, size, first_tile };
        Self { kernel, tiles: 0, table: Box::new(table) }
    }

    /// As few launches as copy all the regions, in their order.
    pub(super) fn cover(kernel: Kernel, regions: impl IntoIterator<Item = Region>) -> Vec<Self> {
        let mut launches: Vec<Self> = Vec::new();
        for mut region in regions {
            while region.size > 0 {
                match launches.last_mut().filter(|launch| !launch.is_full()) {
                    Some(launch) => region = launch.take_from(region),
                    None => launches.push(Self::new(kernel)),
                }
            }
        }
        launches
    }

    fn is_full(&self) -> bool {
        self.table.count == REGIONS as u64 || self.tiles == self.kernel.most_tiles()
    }

    /// Adds as much of a region as fits, and returns the rest.
    fn take_from(&mut self, region: Region) -> Region {
        let (tile, table) = (self.kernel.tile_size(), &mut *self.table);
        let size = region.size.min(u64::from(self.kernel.most_tiles() - self.tiles) * tile);
        let row = table.count as usize;
        (table.source[row], table.target[row]) = (region.source, region.target);
        (table.size[row], table.first_tile[row]) = (size as u32, self.tiles);
        table.count += 1;
        self.tiles += size.div_ceil(tile) as u32;
        region.after(size)
    }
}

#[cfg(test)]
mod tests {
    use super::{Kernel, Launch, REGIONS, Region};

    #[test]
    fn launches_cover_each_byte_once_and_keep_to_their_limits() {
        let sizes = std::iter::repeat_n(17, 2 * REGIONS).chain([9 << 30, 1, 40_000]);
        let regions = sizes.scan(0, |at, size| {
            let source = std::mem::replace(at, *at + size);
            Some(Region { source, target: source + (1 << 40), size })
        });
        for kernel in [Kernel::Wave, Kernel::Slide] {
            let mut at = 0;
            for Launch { tiles, table, .. } in Launch::cover(kernel, regions.clone()) {
                let mut tile = 0;
                for row in 0..table.count as usize {
                    assert_eq!([table.source[row], table.target[row]], [at, at + (1 << 40)]);
                    assert_eq!(table.first_tile[row], tile);
                    at += u64::from(table.size[row]);
                    tile += table.size[row].div_ceil(kernel.tile_size() as u32);
                }
                assert!(tile == tiles && tiles <= kernel.most_tiles());
            }
            assert_eq!(at, regions.clone().map(|region| region.size).sum());
        }
    }
}
