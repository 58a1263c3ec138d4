//! What a stream or a graph holds.

use crate::handle::Handle;
use crate::kernels::Job;

/// The end of a stream's first `count` commands.
#[derive(Clone, Copy)]
pub(crate) struct Point {
    pub(crate) stream: Handle,
    pub(crate) count: usize,
}

#[derive(Clone)]
pub(crate) enum Command {
    Run(Job),
    Wait(Point),
    /// Holds the stream until the word at an address is at least a value.
    Gate(usize, u32),
}
