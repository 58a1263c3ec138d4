//! What a workload cost.

/// The figures of a replay, or of a journal. Live, allocated and moved bytes are the sizes asked
/// for. Reserved bytes are all that the pools hold from the driver, staging apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Figures {
    /// How many allocations were made.
    pub allocations: u64,
    /// The sum of their sizes.
    pub allocated_bytes: u64,
    /// The most bytes that were live at once.
    pub peak_live_bytes: u64,
    /// The most bytes that were reserved at once.
    pub peak_reserved_bytes: u64,
    /// The bytes live at the end.
    pub final_live_bytes: u64,
    /// The bytes reserved at the end.
    pub final_reserved_bytes: u64,
    /// The sum of the sizes of all moves.
    pub moved_bytes: u64,
    /// How many times the driver gave memory.
    pub driver_allocations: u64,
    /// The sum of what it gave.
    pub driver_bytes: u64,
    /// The sum of the sizes that were copied to the host.
    pub spilled_bytes: u64,
    /// The sum of the sizes that were fetched back.
    pub fetched_bytes: u64,
}
