//! Parts that back ends on real drivers have in common. None of them calls a driver.
//!
//! | part | lets a back end |
//! |---|---|
//! | [`SharedBlocks`] | put several small pages in one driver allocation |
//! | [`UnfinishedCopies`] | find the copies to wait for before it maps or frees a range |
//! | [`SizeSlots`] | keep the sizes that packing finds until they are read |
//! | [`TimelineList`] | wait for all the work that was submitted to a device |

mod holes;
mod shared_blocks;
mod size_slots;
mod timeline_list;
mod unfinished_copies;

pub use shared_blocks::{Allocated, Place, SharedBlocks};
pub use size_slots::{SizeSlots, TakenSlots};
pub use timeline_list::{Drain, TimelineList};
pub use unfinished_copies::{LastSeen, UnfinishedCopies};

pub use crate::touch::Touch;
