//! The choices that decide how allocations are ranked. Each can change while a program runs.

/// A way to choose victims. The [contest](crate::contest) picks one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Guide {
    /// By predicted next use.
    #[default]
    Forecast,
    /// By last use.
    Recency,
}

/// What the allocations on the real device are ranked by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rules {
    pub(crate) guide: Guide,
    /// Whether allocations are packed on the device, and whether only those that last and never change are.
    pub(crate) is_packing: bool,
    pub(crate) packs_only_constants: bool,
    /// The size of the smallest allocation that may be packed.
    pub(crate) smallest: u64,
}
