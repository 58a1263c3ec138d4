//! The allocators that are compared, and how each is started.

#[cfg(feature = "cubecl")]
mod cubecl;
mod gpu_allocator;
mod offset;
mod vma;

use restow::Layout;
use restow_bench::{Index, Moves, Player, RANGE, Restow, player};

pub(crate) use self::gpu_allocator::GpuAllocator;
use self::offset::OffsetAllocator;
pub(crate) use self::vma::{Move, Vma};
use crate::driver::Driver;

/// The heap that the peers see when there is no budget: an H100's.
const HEAP: u64 = 80 << 30;

/// An allocator in one configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Contender {
    Compact,
    /// The compact layout, never handed a copy queue.
    CompactFixed,
    Arena,
    /// restow's free-range index alone.
    Index,
    Cubecl,
    Vma,
    GpuAllocator,
    Offset,
}

impl Contender {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Compact => "restow compact",
            Self::CompactFixed => "compact, no moves",
            Self::Arena => "restow arena",
            Self::Index => "restow's index",
            Self::Cubecl => "cubecl-server",
            Self::Vma => "VMA",
            Self::GpuAllocator => "gpu-allocator",
            Self::Offset => "offset-allocator",
        }
    }

    /// Those of `wanted` that this build has.
    pub(crate) fn built(wanted: &[Self]) -> Vec<Self> {
        wanted.iter().copied().filter(|&c| c != Self::Cubecl || cfg!(feature = "cubecl")).collect()
    }

    /// Starts it over a driver that only counts, for a workload of `slots` slots.
    pub(crate) fn simulated(self, budget: Option<u64>, slots: usize) -> Box<dyn Player> {
        let restow = |layout, moves| player(Restow::simulated(layout, moves, budget), slots);
        let (heap, range) = (budget.unwrap_or(HEAP), budget.unwrap_or(RANGE));
        match self {
            Self::Compact => restow(Layout::Compact, Moves::Allowed),
            Self::CompactFixed => restow(Layout::Compact, Moves::Forbidden),
            Self::Arena => restow(Layout::Arena, Moves::Allowed),
            Self::Index => player(Index::new(range), slots),
            #[cfg(feature = "cubecl")]
            Self::Cubecl => player(cubecl::Cubecl::new(heap), slots),
            #[cfg(not(feature = "cubecl"))]
            Self::Cubecl => unreachable!("`built` leaves it out"),
            Self::Vma => player(Vma::new(Driver::fake(heap), None), slots),
            Self::GpuAllocator => player(GpuAllocator::new(Driver::fake(heap)), slots),
            Self::Offset => player(OffsetAllocator::new(range, slots), slots),
        }
    }
}
