//! Finds a block when no hole is at hand.
//!
//! Start with [`remedies`], which has the one loop and its table. The other files are the remedies that
//! need the host: [`victims`] packs and spills cold allocations, and [`trade`] swaps whole pages. [`room`]
//! has the figures that both go by. [`growth`] finds a larger block for an allocation that is resized.

pub(crate) mod growth;
pub(crate) mod remedies;
pub(crate) mod room;
pub(crate) mod trade;
pub(crate) mod victims;
