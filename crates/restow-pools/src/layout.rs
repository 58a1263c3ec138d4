//! The policies that a pool can follow.

use core::fmt;
use core::str::FromStr;

use restow_storage::Limits;

/// How a pool sizes its pages, and when it moves allocations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// Moves allocations rather than hold more than a small slack over the peak of live bytes.
    #[default]
    Compact,
    /// Pages of one size, which follows the largest allocation. Moves only to empty outdated pages.
    Adaptive,
    /// A page for each allocation, from size buckets. Never moves.
    Exclusive,
    /// The compact policy on one page that grows and shrinks. Needs [`Limits::arena`].
    ///
    /// With nothing pinned or guarded, a request that may move succeeds whenever the aligned live
    /// bytes, the request and a reserve of 8 MiB fit what other pools leave of the budget.
    Arena,
    /// Nothing ever moves, so raw addresses stay good. A request that no hole fits is *stitched*
    /// from several, whose memory is mapped end to end at a second address. Needs [`Limits::span`].
    Stable,
}

impl Layout {
    /// Every layout. A device may not [support](Self::is_supported) them all.
    pub const ALL: &[Self] =
        &[Self::Compact, Self::Adaptive, Self::Exclusive, Self::Arena, Self::Stable];

    /// The layout with the smallest footprint that a device supports.
    pub fn best(limits: &Limits) -> Self {
        if Self::Arena.is_supported(limits) { Self::Arena } else { Self::Compact }
    }

    /// Whether a device with these limits can have this layout.
    pub fn is_supported(self, limits: &Limits) -> bool {
        match self {
            Self::Arena => limits.arena.is_some(),
            Self::Stable => limits.span.is_some(),
            Self::Compact | Self::Adaptive | Self::Exclusive => true,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Compact => "compact",
            Self::Adaptive => "adaptive",
            Self::Exclusive => "exclusive",
            Self::Arena => "arena",
            Self::Stable => "stable",
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A name that is no [`Layout`]'s.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a layout: choose compact, adaptive, exclusive, arena or stable")]
#[non_exhaustive]
pub struct UnknownLayout;

impl FromStr for Layout {
    type Err = UnknownLayout;

    fn from_str(name: &str) -> Result<Self, UnknownLayout> {
        let named = |layout: &&Self| layout.name().eq_ignore_ascii_case(name);
        Self::ALL.iter().find(named).copied().ok_or(UnknownLayout)
    }
}
