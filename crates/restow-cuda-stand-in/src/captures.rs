//! Stream captures, the calls that they forbid, and graphs.

use std::cell::Cell;
use std::thread::{self, ThreadId};

use crate::devices::current;
use crate::state::{Handle, State, call, lock};
use crate::status::{
    ILLEGAL_STATE, INVALID_VALUE, Outcome, STREAM_CAPTURE_INVALIDATED, STREAM_CAPTURE_UNSUPPORTED,
    Status, require,
};
use crate::streams::Command;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local!(static MODE: Cell<u32> = const { Cell::new(GLOBAL) });

pub(crate) struct Capture {
    mode: u32,
    thread: ThreadId,
    /// `None` once a forbidden call has ruined it.
    commands: Option<Vec<Command>>,
}

impl Capture {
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

    fn binds_this_thread(&self) -> bool {
        match MODE.get() {
            RELAXED => false,
            _ if self.thread == thread::current().id() => self.mode != RELAXED,
            mode => mode == GLOBAL && self.mode == GLOBAL,
        }
    }
}

impl State {
    /// Starts a call that a graph could not repeat: one that allocates, frees, polls or waits.
    pub(crate) fn refuse_while_capturing(&mut self) -> Outcome {
        let mut captures = self.streams.values_mut().filter_map(|stream| stream.capture.as_mut());
        captures.find(|it| it.binds_this_thread()).map_or(Ok(()), |capture| Err(capture.ruin()))
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> Status {
    *mode = MODE.replace(*mode);
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, capturing: &mut u32) -> Status {
    call("cuStreamIsCapturing", |state, device| {
        let capture = state.stream(device, stream)?.capture.as_ref();
        *capturing = capture.map_or(0, |capture| if capture.commands.is_some() { 1 } else { 2 });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    call("cuStreamBeginCapture", |state, device| {
        require(stream != 0, STREAM_CAPTURE_UNSUPPORTED)?;
        let capture = &mut state.stream(device, stream)?.capture;
        require(capture.is_none(), ILLEGAL_STATE)?;
        *capture = Some(Capture { mode, thread: thread::current().id(), commands: Some(vec![]) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: &mut Handle) -> Status {
    // The capture ends even if the call fails.
    let ended = current().and_then(|device| Ok(lock().stream(device, stream)?.capture.take()));
    call("cuStreamEndCapture", |state, _| {
        let commands = ended?.ok_or(ILLEGAL_STATE)?.commands.ok_or(STREAM_CAPTURE_INVALIDATED)?;
        *graph = state.new_handle();
        state.graphs.insert(*graph, commands);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(made: &mut Handle, graph: Handle, _: u64) -> Status {
    call("cuGraphInstantiateWithFlags", |state, _| {
        let commands = state.graphs.get(&graph).ok_or(INVALID_VALUE)?.clone();
        *made = state.new_handle();
        state.graphs.insert(*made, commands);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(graph: Handle, stream: Handle) -> Status {
    call("cuGraphLaunch", |state, device| {
        let commands = state.graphs.get(&graph).ok_or(INVALID_VALUE)?.clone();
        commands.into_iter().try_for_each(|command| state.push(device, stream, command))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    call("cuGraphDestroy", |state, _| state.graphs.remove(&graph).map(drop).ok_or(INVALID_VALUE))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(graph: Handle) -> Status {
    cuGraphDestroy(graph)
}
