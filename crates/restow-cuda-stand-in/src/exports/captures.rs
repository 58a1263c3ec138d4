//! The calls that capture a stream, and that make and launch graphs.

use std::sync::Arc;

use crate::captures::{Capture, exchange_mode};
use crate::devices::current;
use crate::graphs::UserObject;
use crate::handle::Handle;
use crate::state::{call, lock};
use crate::status::{ILLEGAL_STATE, INVALID_VALUE, STREAM_CAPTURE_UNSUPPORTED, Status, require};

export! {
    cuThreadExchangeStreamCaptureMode cuStreamIsCapturing cuStreamBeginCapture_v2 cuStreamEndCapture
    cuGraphInstantiateWithFlags cuGraphLaunch cuGraphDestroy cuGraphExecDestroy
    cuStreamGetCaptureInfo_v2 cuUserObjectCreate cuUserObjectRelease cuGraphRetainUserObject
}

extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> Status {
    *mode = exchange_mode(*mode);
    0
}

extern "C" fn cuStreamIsCapturing(stream: Handle, capturing: &mut u32) -> Status {
    call("cuStreamIsCapturing", |state, device| {
        let capture = state.stream(device, stream)?.capture.as_ref();
        *capturing = capture.map_or(0, Capture::status);
        Ok(())
    })
}

extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    call("cuStreamBeginCapture", |state, device| {
        require(stream != 0, STREAM_CAPTURE_UNSUPPORTED)?;
        let id = state.new_handle();
        let capture = &mut state.stream(device, stream)?.capture;
        require(capture.is_none(), ILLEGAL_STATE)?;
        *capture = Some(Capture::begin(mode, id));
        Ok(())
    })
}

extern "C" fn cuStreamEndCapture(stream: Handle, graph: &mut Handle) -> Status {
    // The capture ends even if the call fails.
    let ended = current().and_then(|device| Ok(lock().stream(device, stream)?.capture.take()));
    call("cuStreamEndCapture", |state, _| {
        let capture = ended?.ok_or(ILLEGAL_STATE)?;
        *graph = capture.id;
        state.graphs.insert(*graph, capture.end()?);
        Ok(())
    })
}

extern "C" fn cuGraphInstantiateWithFlags(made: &mut Handle, graph: Handle, _: u64) -> Status {
    call("cuGraphInstantiateWithFlags", |state, _| {
        let copy = state.graphs.get(&graph).ok_or(INVALID_VALUE)?.clone();
        *made = state.new_handle();
        state.graphs.insert(*made, copy);
        Ok(())
    })
}

extern "C" fn cuGraphLaunch(graph: Handle, stream: Handle) -> Status {
    call("cuGraphLaunch", |state, device| {
        let commands = state.graphs.get(&graph).ok_or(INVALID_VALUE)?.commands.clone();
        commands.into_iter().try_for_each(|command| state.push(device, stream, command))
    })
}

extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    call("cuGraphDestroy", |state, _| {
        let mut gone = vec![state.graphs.remove(&graph).ok_or(INVALID_VALUE)?];
        while let Some(graph) = gone.pop() {
            for node in graph.nodes.into_iter().filter_map(Arc::into_inner) {
                gone.extend(node.graphs().iter().filter_map(|inner| state.graphs.remove(inner)));
            }
        }
        Ok(())
    })
}

extern "C" fn cuGraphExecDestroy(graph: Handle) -> Status {
    cuGraphDestroy(graph)
}

extern "C" fn cuStreamGetCaptureInfo_v2(
    stream: Handle,
    capturing: &mut u32,
    id: &mut Handle,
    graph: &mut Handle,
    _dependencies: usize,
    _count: usize,
) -> Status {
    call("cuStreamGetCaptureInfo", |state, device| {
        let capture = state.stream(device, stream)?.capture.as_ref();
        *capturing = capture.map_or(0, Capture::status);
        (*id, *graph) = capture.map_or((0, 0), |capture| (capture.id, capture.id));
        Ok(())
    })
}

/// The object has one reference, whatever the count.
extern "C" fn cuUserObjectCreate(
    object: &mut Handle,
    argument: usize,
    destroy: extern "C" fn(usize),
    _count: u32,
    _flags: u32,
) -> Status {
    call("cuUserObjectCreate", |state, _| {
        *object = state.new_handle();
        state.user_objects.insert(*object, Arc::new(UserObject { destroy, argument }));
        Ok(())
    })
}

extern "C" fn cuUserObjectRelease(object: Handle, _count: u32) -> Status {
    call("cuUserObjectRelease", |state, _| {
        state.user_objects.remove(&object).map(drop).ok_or(INVALID_VALUE)
    })
}

/// Only for a graph that is being captured.
extern "C" fn cuGraphRetainUserObject(graph: Handle, object: Handle, _: u32, _: u32) -> Status {
    call("cuGraphRetainUserObject", |state, _| {
        let object = state.user_objects.get(&object).ok_or(INVALID_VALUE)?.clone();
        let graph = state.captures().find(|it| it.id == graph).and_then(|it| it.graph.as_mut());
        graph.map(|graph| graph.objects.push(object)).ok_or(INVALID_VALUE)
    })
}
