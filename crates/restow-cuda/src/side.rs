//! The two sides on which memory can lie, and what the driver offers on each.

use crate::driver::Location;

/// Where memory lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Device,
    Host,
}

/// The virtual memory of the device or of the host.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pieces {
    pub(crate) location: Location,
    /// Sizes are multiples of this.
    pub(crate) unit: u64,
}
