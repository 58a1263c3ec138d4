//! Policies: what each layout does when no hole fits, as time passes, and at a cleanup. A policy
//! says how much memory it wants and what may move, and leaves how to the backing and the planners.

mod adaptive;
mod compact;
mod exclusive;
mod expiry;
mod stable;

pub(crate) use adaptive::{Adaptive, outdated_pages};
pub(crate) use compact::Compact;
pub(crate) use exclusive::Exclusive;
pub(crate) use stable::Stable;

#[derive(Debug)]
pub(crate) enum Policy {
    /// The compact and arena layouts.
    Compact(Compact),
    Adaptive(Adaptive),
    /// The exclusive layout, dedicated pools, and pools of mapped memory.
    Exclusive(Exclusive),
    Stable(Stable),
}
