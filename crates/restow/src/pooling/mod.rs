//! Runs the pools: gives them memory from the driver, carries out their moves, and takes their holes.
//!
//! | file | job |
//! |---|---|
//! | [`driver`] | gets and releases the memory of pages, arenas and spans |
//! | [`moves`] | submits or records a pool's plan of moves, in order with all other work |
//! | [`host`] | lends a pool those two for the length of one call |
//! | [`holes`] | hands out a hole only if the work that still touches it allows |
//! | [`headroom`] | the spare bytes in the block of an allocation that grows |
//! | [`views`] | the events of a stitched allocation |
//! | [`poison`] | fills freed ranges, as a debugging aid |

pub(crate) mod driver;
pub(crate) mod headroom;
pub(crate) mod holes;
pub(crate) mod host;
pub(crate) mod moves;
pub(crate) mod poison;
pub(crate) mod views;
