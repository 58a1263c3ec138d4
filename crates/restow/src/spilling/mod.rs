//! The reasons for which allocations leave the device or come back, other than one request for a block.
//!
//! | file | job |
//! |---|---|
//! | [`fetching`] | places one parked allocation and fetches it, now or ahead of need |
//! | [`operands`] | brings an operation's operands to the device, and begins it |
//! | [`budget`] | meets a budget that was lowered |
//! | [`sleep`] | sends everything away |
//! | [`waking`] | rebuilds the old pages, for a wake that finds no room otherwise |
//! | [`unpacking`] | gives up packed forms that have stopped being worth their room |

pub(crate) mod budget;
pub(crate) mod fetching;
pub(crate) mod operands;
pub(crate) mod sleep;
pub(crate) mod unpacking;
pub(crate) mod waking;
