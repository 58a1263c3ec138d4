//! The regions of one launch of a copy kernel, as kernels/copy.cu declares them.

/// The most rows that travel in the launch itself. A longer wave's go through its stream's workspace.
pub(super) const SHORT_ROWS: usize = 168;
pub(super) const LONG_ROWS: usize = 16_384;
pub(super) const THREADS: u32 = 256;
/// The most tiles in one launch of a slide. Each has a word in its stream's workspace.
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

    fn most_rows(self) -> usize {
        match self {
            Self::Wave => LONG_ROWS,
            Self::Slide => SHORT_ROWS,
        }
    }

    fn most_tiles(self) -> u32 {
        match self {
            // Just under 4 GiB, so that every size fits 32 bits.
            Self::Wave => (1 << 18) - 1,
            Self::Slide => SLIDE_TILES,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct Row {
    source: u64,
    target: u64,
    size: u32,
    first_tile: u32,
}

/// The parameter of a launch that carries its rows.
#[derive(Debug)]
#[repr(C)]
pub(super) struct Table {
    /// For a slide: the address of the stream's progress, and a number that no earlier launch had.
    progress: u64,
    launch: u64,
    count: u64,
    rows: [Row; SHORT_ROWS],
}

const _: () = assert!(size_of::<Table>() <= 4096);

impl Table {
    /// `None` if there are too many rows.
    pub(super) fn new(rows: &[Row], progress: u64, launch: u64) -> Option<Self> {
        let count = rows.len() as u64;
        let mut table = Self { progress, launch, count, rows: [Row::default(); SHORT_ROWS] };
        table.rows.get_mut(..rows.len())?.copy_from_slice(rows);
        Some(table)
    }
}

#[derive(Debug)]
pub(super) struct Launch {
    pub(super) kernel: Kernel,
    pub(super) tiles: u32,
    pub(super) rows: Vec<Row>,
}

impl Launch {
    /// As few launches as copy all the regions, in their order.
    pub(super) fn cover(kernel: Kernel, regions: impl IntoIterator<Item = Region>) -> Vec<Self> {
        let (mut launches, regions) = (Vec::<Self>::new(), regions.into_iter());
        let expected_rows = regions.size_hint().1.unwrap_or(0).min(kernel.most_rows());
        for mut region in regions {
            while region.size > 0 {
                match launches.last_mut().filter(|launch| !launch.is_full()) {
                    Some(launch) => region = launch.take_from(region),
                    None => {
                        let rows = Vec::with_capacity(expected_rows);
                        launches.push(Self { kernel, tiles: 0, rows });
                    }
                }
            }
        }
        launches
    }

    fn is_full(&self) -> bool {
        self.rows.len() == self.kernel.most_rows() || self.tiles == self.kernel.most_tiles()
    }

    /// Adds as much of a region as fits, and returns the rest.
    fn take_from(&mut self, region: Region) -> Region {
        let (Region { source, target, .. }, tile) = (region, self.kernel.tile_size());
        let size = region.size.min(u64::from(self.kernel.most_tiles() - self.tiles) * tile);
        self.rows.push(Row { source, target, size: size as u32, first_tile: self.tiles });
        self.tiles += size.div_ceil(tile) as u32;
        region.after(size)
    }
}

#[cfg(test)]
mod tests {
    use super::{Kernel, LONG_ROWS, Launch, Region};

    #[test]
    fn launches_cover_each_byte_once_and_keep_to_their_limits() {
        let sizes = std::iter::repeat_n(17, 2 * LONG_ROWS).chain([9 << 30, 1, 40_000]);
        let regions = sizes.scan(0, |at, size| {
            let source = std::mem::replace(at, *at + size);
            Some(Region { source, target: source + (1 << 40), size })
        });
        for kernel in [Kernel::Wave, Kernel::Slide] {
            let mut at = 0;
            for Launch { tiles, rows, .. } in Launch::cover(kernel, regions.clone()) {
                let mut tile = 0;
                for row in &rows {
                    assert_eq!([row.source, row.target], [at, at + (1 << 40)]);
                    assert_eq!(row.first_tile, tile);
                    at += u64::from(row.size);
                    tile += row.size.div_ceil(kernel.tile_size() as u32);
                }
                assert!(tile == tiles && tiles <= kernel.most_tiles());
                assert!(rows.len() <= kernel.most_rows());
            }
            assert_eq!(at, regions.clone().map(|region| region.size).sum());
        }
    }
}
