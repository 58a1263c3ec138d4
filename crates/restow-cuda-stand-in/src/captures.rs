//! Stream captures, and the threads whose calls they restrict.

use std::cell::Cell;
use std::thread::{self, ThreadId};

use crate::commands::Command;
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
    /// `None` once a forbidden call has ruined it.
    commands: Option<Vec<Command>>,
}

impl Capture {
    pub(crate) fn begin(mode: u32) -> Self {
        Self { mode, thread: thread::current().id(), commands: Some(vec![]) }
    }

    pub(crate) fn end(self) -> Outcome<Vec<Command>> {
        self.commands.ok_or(STREAM_CAPTURE_INVALIDATED)
    }

    pub(crate) fn push(&mut self, command: Command) -> Outcome {
        if let Command::Wait(_) = command {
            return Err(self.ruin());
        }
        self.commands.as_mut().map(|all| all.push(command)).ok_or(STREAM_CAPTURE_INVALIDATED)
    }

    pub(crate) fn ruin(&mut self) -> Status {
        self.commands = None;
        STREAM_CAPTURE_UNSUPPORTED
    }

    pub(crate) fn is_ruined(&self) -> bool {
        self.commands.is_none()
    }

    pub(crate) fn binds_this_thread(&self) -> bool {
        match MODE.get() {
            RELAXED => false,
            _ if self.thread == thread::current().id() => self.mode != RELAXED,
            mode => mode == GLOBAL && self.mode == GLOBAL,
        }
    }
}
