//! The calls that capture a stream, and that make and launch graphs.

use crate::captures::{Capture, exchange_mode};
use crate::devices::current;
use crate::handle::Handle;
use crate::state::{call, lock};
use crate::status::{ILLEGAL_STATE, INVALID_VALUE, STREAM_CAPTURE_UNSUPPORTED, Status, require};

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> Status {
    *mode = exchange_mode(*mode);
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, capturing: &mut u32) -> Status {
    call("cuStreamIsCapturing", |state, device| {
        let capture = state.stream(device, stream)?.capture.as_ref();
        *capturing = capture.map_or(0, |capture| if capture.is_ruined() { 2 } else { 1 });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    call("cuStreamBeginCapture", |state, device| {
        require(stream != 0, STREAM_CAPTURE_UNSUPPORTED)?;
        let capture = &mut state.stream(device, stream)?.capture;
        require(capture.is_none(), ILLEGAL_STATE)?;
        *capture = Some(Capture::begin(mode));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: &mut Handle) -> Status {
    // The capture ends even if the call fails.
    let ended = current().and_then(|device| Ok(lock().stream(device, stream)?.capture.take()));
    call("cuStreamEndCapture", |state, _| {
        let commands = ended?.ok_or(ILLEGAL_STATE)?.end()?;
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
