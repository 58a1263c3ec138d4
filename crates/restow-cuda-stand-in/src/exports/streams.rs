//! The calls on streams and events, and the fills and copies that go on a stream.

use crate::captures::Capture;
use crate::commands::Command;
use crate::handle::Handle;
use crate::kernels::Job;
use crate::lacks::{CONTEXT_EVENTS, FRESH_HANDLES, lacks};
use crate::nodes::Node;
use crate::state::{blocking_call, call};
use crate::status::{INVALID_HANDLE, INVALID_VALUE, NOT_READY, NOT_SUPPORTED, Status, require};
use crate::streams::{Event, Stream};

export! {
    cuStreamCreate cuStreamCreateWithPriority cuGreenCtxStreamCreate cuStreamGetCtx
    cuStreamDestroy_v2 cuStreamSynchronize cuCtxSynchronize cuStreamWaitEvent cuStreamWaitValue32_v2
    cuEventCreate cuEventDestroy_v2 cuEventRecord cuCtxRecordEvent cuEventQuery cuMemsetD8Async
    cuMemcpyAsync cuMemcpyHtoDAsync_v2
}

/// An event's work runs when it has been asked about this often.
const POLLS: u32 = 12;

extern "C" fn cuStreamCreate(handle: &mut Handle, _flags: u32) -> Status {
    call("cuStreamCreate", |state, device| {
        *handle = state.new_handle();
        state.streams.insert(*handle, Stream { device, is_owned: true, ..Stream::default() });
        if let Some(old) = state.destroyed_stream.take().filter(|_| lacks(FRESH_HANDLES)) {
            state.reused_streams.insert(old, std::mem::replace(handle, old));
        }
        Ok(())
    })
}

extern "C" fn cuStreamCreateWithPriority(
    handle: &mut Handle,
    flags: u32,
    _priority: i32,
) -> Status {
    cuStreamCreate(handle, flags)
}

/// There is one green context a device, so its handle is ignored.
extern "C" fn cuGreenCtxStreamCreate(handle: &mut Handle, _: Handle, flags: u32, _: i32) -> Status {
    match cuStreamCreate(handle, flags) {
        0 => call("cuGreenCtxStreamCreate", |state, device| {
            state.stream(device, *handle).map(|stream| stream.is_green = true)
        }),
        error => error,
    }
}

extern "C" fn cuStreamGetCtx(stream: Handle, context: &mut Handle) -> Status {
    call("cuStreamGetCtx", |state, device| {
        *context = if state.stream(device, stream)?.is_green { Handle::MAX } else { device + 1 };
        Ok(())
    })
}

extern "C" fn cuStreamDestroy_v2(handle: Handle) -> Status {
    call("cuStreamDestroy", |state, device| {
        require(handle != 0, INVALID_HANDLE)?;
        state.stream(device, handle)?.is_owned = false;
        state.destroyed_stream = Some(handle);
        Ok(())
    })
}

extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    blocking_call("cuStreamSynchronize", |state, device| {
        state.refuse_while_capturing()?;
        state.end_of(device, stream).map(|end| state.run_to(end))
    })
}

extern "C" fn cuCtxSynchronize() -> Status {
    blocking_call("cuCtxSynchronize", |state, device| {
        state.refuse_while_capturing().map(|()| state.run_everything(device))
    })
}

extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) -> Status {
    call("cuStreamWaitEvent", |state, device| {
        let recorded = state.events.get(&event).ok_or(INVALID_HANDLE)?.recorded.clone();
        recorded.into_iter().try_for_each(|point| state.push(device, stream, Command::Wait(point)))
    })
}

extern "C" fn cuStreamWaitValue32_v2(stream: Handle, word: usize, value: u32, _: u32) -> Status {
    call("cuStreamWaitValue32", |state, device| {
        require(word.is_multiple_of(4), INVALID_VALUE)?;
        state.push_node(device, stream, Command::Gate(word, value), || Node::gate(word, value))
    })
}

extern "C" fn cuEventCreate(event: &mut Handle, _flags: u32) -> Status {
    call("cuEventCreate", |state, _| {
        *event = state.new_handle();
        state.events.insert(*event, Event::default());
        Ok(())
    })
}

extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    call("cuEventDestroy", |state, _| state.events.remove(&event).map(drop).ok_or(INVALID_HANDLE))
}

extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    call("cuEventRecord", |state, device| {
        require(!state.stream(device, stream)?.is_green, INVALID_HANDLE)?;
        let recorded = vec![state.end_of(device, stream)?];
        *state.events.get_mut(&event).ok_or(INVALID_HANDLE)? = Event { recorded, polls: 0 };
        Ok(())
    })
}

/// Like the driver's, it ruins every capture, whatever its mode.
extern "C" fn cuCtxRecordEvent(context: Handle, event: Handle) -> Status {
    call("cuCtxRecordEvent", |state, device| {
        require(!lacks(CONTEXT_EVENTS), NOT_SUPPORTED)?;
        require(context == device + 1, INVALID_HANDLE)?;
        state.captures().map(Capture::ruin).max().map_or(Ok(()), Err)?;
        let recorded = state.all_ends(device);
        *state.events.get_mut(&event).ok_or(INVALID_HANDLE)? = Event { recorded, polls: 0 };
        Ok(())
    })
}

extern "C" fn cuEventQuery(event: Handle) -> Status {
    call("cuEventQuery", |state, _| {
        state.refuse_while_capturing()?;
        let event = state.events.get_mut(&event).ok_or(INVALID_HANDLE)?;
        event.polls = event.polls.saturating_add(1);
        let (points, is_due) = (event.recorded.clone(), event.polls >= POLLS);
        let has_passed = |point| state.has_passed(point) || is_due && state.run_to(point);
        require(points.into_iter().all(has_passed), NOT_READY)
    })
}

extern "C" fn cuMemsetD8Async(target: usize, byte: u8, size: usize, stream: Handle) -> Status {
    call("cuMemsetD8Async", |state, device| {
        require(state.memory.is_usable(target, size), INVALID_VALUE)?;
        // The driver fills such memory only within one piece.
        require(!state.memory.leaves_a_host_piece(target, size), INVALID_VALUE)?;
        let command = Command::Run(Job::Fill { target, byte, size });
        state.push_node(device, stream, command, || Node::fill(target, byte, size))
    })
}

extern "C" fn cuMemcpyAsync(target: usize, source: usize, size: usize, stream: Handle) -> Status {
    let mut blocks = false;
    let status = call("cuMemcpyAsync", |state, device| {
        let ends = [source, target];
        require(ends.iter().all(|&start| state.memory.is_usable(start, size)), INVALID_VALUE)?;
        blocks = ends.iter().all(|&start| state.memory.is_pinned(start))
            && state.stream(device, stream)?.capture.is_none();
        let command = Command::Run(Job::copy(source, target, size));
        state.push_node(device, stream, command, || Node::copy(target, source, size))
    });
    // The driver copies from host to host before it returns.
    if status == 0 && blocks { cuStreamSynchronize(stream) } else { status }
}

/// From ordinary memory of the host.
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    target: usize,
    source: *const u8,
    size: usize,
    stream: Handle,
) -> Status {
    let status = call("cuMemcpyHtoDAsync", |state, device| {
        require(state.memory.is_usable(target, size), INVALID_VALUE)?;
        // SAFETY: the caller gives that many bytes.
        let bytes = unsafe { std::slice::from_raw_parts(source, size) }.to_vec();
        let command = Command::Run(Job::Write { target, bytes });
        state.push_node(device, stream, command, || Node::copy(target, source as usize, size))
    });
    // The driver promises not to wait only for a small one.
    if status == 0 && size > 64 << 10 { cuStreamSynchronize(stream) } else { status }
}
