//! The terms in which a caller describes an allocation.

/// The caller's name for an allocation. It may be used again once that allocation is removed.
///
/// Neighbouring keys share host memory, so number allocations densely, as the rows of a table are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub u32);

/// Where an allocation's bytes are, which sets the cost of evicting it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Standing {
    /// On the device, and must be copied out before it leaves.
    Dirty,
    /// On the device, and can leave with no copy: the host has its bytes, or it was never written.
    Clean,
    /// On the device, with a good packed copy beside it. A write ends this, and the caller then frees
    /// that copy.
    Unpacked,
    /// On the device, and only packed. It must be unpacked before it is used.
    Packed,
    /// Only in host memory.
    OnHost,
    /// Only in host memory, and packed.
    PackedOnHost,
}

impl Standing {
    /// Whether the allocation can be used as it is.
    pub fn is_plain(self) -> bool {
        matches!(self, Self::Dirty | Self::Clean | Self::Unpacked)
    }

    /// Whether the allocation takes no device memory.
    pub fn is_on_host(self) -> bool {
        matches!(self, Self::OnHost | Self::PackedOnHost)
    }
}

/// What keeps an allocation on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    /// Nothing: it may leave.
    None,
    /// An operation or a batch that is still open. The allocation keeps its rank.
    Brief,
    /// A hold whose end the caller reports, with [`set_standing`](crate::Residency::set_standing). Until
    /// then no search meets the allocation again, so an operation may keep any number of them.
    UntilReleased,
    /// A binding or the like, under which uses go unseen. The allocation counts as in use now.
    Lasting,
}

/// The caller's answer when an allocation is considered for eviction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    /// Where its bytes are now. This corrects the ranking, so a write need not be reported.
    pub standing: Standing,
    /// What keeps it on the device.
    pub hold: Hold,
}

impl Status {
    /// The status of an allocation that nothing keeps on the device.
    pub fn free(standing: Standing) -> Self {
        Self { standing, hold: Hold::None }
    }
}

/// An allocation that an operation uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    /// The allocation.
    pub key: Key,
    /// Whether the operation is known to write it, which makes it [`Standing::Dirty`].
    pub is_written: bool,
}
