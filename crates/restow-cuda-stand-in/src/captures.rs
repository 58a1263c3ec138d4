//! Stream captures, and the threads whose calls they restrict.

use std::cell::Cell;
use std::thread::{self, ThreadId};

use crate::commands::Command;
use crate::graphs::Graph;
use crate::handle::Handle;
use crate::status::{Outcome, STREAM_CAPTURE_INVALIDATED, STREAM_CAPTURE_UNSUPPORTED, Status};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local!(static MODE: Cell<u32> = const { Cell::new(GLOBAL) });

/// Sets this thread's capture mode, and returns the old one.
pub(crate) fn exchange_mode(mode: u32) -> u32 {
    MODE.replace(mode)
}

pub(crate) struct Capture {
    mode: u32,
    thread: ThreadId,
    /// The capture's id, which is also the handle of its graph.
    pub(crate) id: Handle,
    /// `None` once a forbidden call has ruined it.
    pub(crate) graph: Option<Graph>,
}

impl Capture {
    pub(crate) fn begin(mode: u32, id: Handle) -> Self {
        Self { mode, thread: thread::current().id(), id, graph: Some(Graph::default()) }
    }

    pub(crate) fn end(self) -> Outcome<Graph> {
        self.graph.ok_or(STREAM_CAPTURE_INVALIDATED)
    }

    pub(crate) fn push(&mut self, command: Command) -> Outcome {
        if let Command::Wait(_) = command {
            return Err(self.ruin());
        }
        self.graph.as_mut().map(|it| it.commands.push(command)).ok_or(STREAM_CAPTURE_INVALIDATED)
    }

    pub(crate) fn ruin(&mut self) -> Status {
        self.graph = None;
        STREAM_CAPTURE_UNSUPPORTED
    }

    /// Its `CUstreamCaptureStatus`: active, or invalidated.
    pub(crate) fn status(&self) -> u32 {
        if self.graph.is_some() { 1 } else { 2 }
    }

    pub(crate) fn binds_this_thread(&self) -> bool {
        match MODE.get() {
            RELAXED => false,
            _ if self.thread == thread::current().id() => self.mode != RELAXED,
            mode => mode == GLOBAL && self.mode == GLOBAL,
        }
    }
}
