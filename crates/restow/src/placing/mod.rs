//! Finds a block when no hole is at hand.
//!
//! Start with [`remedies`], which has the one loop and its table. The other files are the remedies that
//! need the host: [`room`] spills cold allocations, [`trade`] swaps whole pages, and [`vacate`] makes room
//! within one page when the host is nearly full.

pub(crate) mod remedies;
pub(crate) mod room;
mod trade;
mod vacate;
