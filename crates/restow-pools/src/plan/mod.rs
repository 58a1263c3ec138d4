//! The planners, which choose what to move. A policy decides when each is worth its cost.
//!
//! | planner | opens | looks at |
//! |---|---|---|
//! | [`window`] | one hole | a few runs of neighbouring blocks |
//! | [`repack`] | one hole, or room for a new page | all pages, by their counts of free bytes |
//! | [`retreat`] | nothing: it empties a few pages, or a little of an arena's end | the blocks there |
//! | [`merge`] | nothing: it moves the blocks of small pages into large ones | the small pages |
//! | [`sweep`] | nothing: it empties pages and the ends of arenas | every block once, over many passes |
//! | [`spread`] | a gap after each block that grows | one page |
//! | [`trade`] | room for a new page, through memory outside the pool | the pages with the most free bytes |

pub(crate) mod cursor;
mod dry_run;
mod execute;
pub(crate) mod grow;
mod homes;
pub(crate) mod merge;
pub(crate) mod repack;
pub(crate) mod retreat;
mod segment;
pub(crate) mod slide;
pub(crate) mod spread;
pub(crate) mod stitch;
mod supply;
pub(crate) mod sweep;
pub(crate) mod trade;
pub(crate) mod window;
