//! A manager's pools, and the caps that they count against.

use core::fmt;

use restow_storage::Memory;

/// One of a manager's pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PoolKind {
    /// Device memory for [transient](crate::Lifetime::Transient) allocations.
    Device,
    /// Device memory for [persistent](crate::Lifetime::Persistent) allocations.
    Persistent,
    /// Device memory for [dedicated](crate::Lifetime::Dedicated) allocations.
    Dedicated,
    /// [`Memory::Uniform`].
    Uniform,
    /// [`Memory::Upload`], which is staging.
    Upload,
    /// [`Memory::Readback`], which is staging.
    Readback,
    /// Host memory for [parked](crate::Config::park) allocations, under the cap of
    /// [`Config::spill`](crate::Config::spill) if there is one.
    Host,
}

/// What limits the memory of a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cap {
    Budget,
    Staging,
    Host,
}

impl Cap {
    pub(crate) const COUNT: usize = 3;
}

impl PoolKind {
    pub(crate) const ALL: [Self; 7] = [
        Self::Device,
        Self::Persistent,
        Self::Dedicated,
        Self::Uniform,
        Self::Upload,
        Self::Readback,
        Self::Host,
    ];

    /// Whether it counts against the staging cap, and not against the budget.
    #[inline]
    pub(crate) fn is_staging(self) -> bool {
        self.cap() == Cap::Staging
    }

    #[inline]
    pub(crate) fn cap(self) -> Cap {
        match self {
            Self::Device | Self::Persistent | Self::Dedicated | Self::Uniform => Cap::Budget,
            Self::Upload | Self::Readback => Cap::Staging,
            Self::Host => Cap::Host,
        }
    }

    pub(crate) fn memory(self) -> Memory {
        match self {
            Self::Device | Self::Persistent | Self::Dedicated => Memory::Device,
            Self::Uniform => Memory::Uniform,
            Self::Upload => Memory::Upload,
            Self::Readback | Self::Host => Memory::Readback,
        }
    }

    /// The pool whose room this one's requests may take, rather than fail.
    pub(crate) fn sibling(self) -> Option<Self> {
        match self {
            Self::Device => Some(Self::Persistent),
            Self::Persistent => Some(Self::Device),
            _ => None,
        }
    }
}

impl fmt::Display for PoolKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = ["device", "persistent", "dedicated", "uniform", "upload", "read-back", "host"];
        f.pad(names[*self as usize])
    }
}
