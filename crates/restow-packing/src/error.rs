//! Why bytes could not be packed or unpacked.

/// Why bytes could not be packed or unpacked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There are more plain bytes than [`MOST_PLAIN`](crate::MOST_PLAIN).
    #[error("more than 8 GiB cannot be packed at once")]
    TooLong,
    /// The target is too small. Its bytes are then unspecified.
    #[error("the packed bytes need {needed} bytes of room")]
    NoRoom {
        /// The size of the packed bytes.
        needed: u64,
    },
    /// The bytes are not what packing this many plain bytes gives.
    #[error("the packed bytes of tile {tile} are malformed")]
    Malformed {
        /// The first tile that could not be read.
        tile: usize,
    },
}
