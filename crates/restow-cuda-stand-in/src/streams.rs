//! Streams, with the commands that have yet to run on them, and events.

use std::collections::VecDeque;

use crate::captures::Capture;
use crate::commands::{Command, Point};

#[derive(Default)]
pub(crate) struct Stream {
    pub(crate) device: usize,
    pub(crate) waiting: VecDeque<Command>,
    pub(crate) finished: usize,
    pub(crate) capture: Option<Capture>,
    /// False for a default stream, and once it is destroyed. Its work still runs then.
    pub(crate) is_owned: bool,
    /// Whether it belongs to a green context, which takes none of the primary context's events.
    pub(crate) is_green: bool,
}

#[derive(Default)]
pub(crate) struct Event {
    pub(crate) recorded: Vec<Point>,
    pub(crate) polls: u32,
}
