//! All that the driver holds, behind one lock, and the checks that every call starts with.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use crate::devices::{self, Context, DEVICES};
use crate::faults;
use crate::functions::Function;
use crate::graphs::{Graph, UserObject};
use crate::handle::Handle;
use crate::memory::Memory;
use crate::status::{Outcome, Status, status};
use crate::streams::{Event, Stream};

#[derive(Default)]
pub(crate) struct State {
    pub(crate) contexts: [Context; DEVICES.len()],
    pub(crate) memory: Memory,
    pub(crate) streams: BTreeMap<Handle, Stream>,
    /// The handle of the stream that was destroyed last, and the key in `streams` of each reused handle.
    pub(crate) destroyed_stream: Option<Handle>,
    pub(crate) reused_streams: BTreeMap<Handle, Handle>,
    pub(crate) events: BTreeMap<Handle, Event>,
    pub(crate) modules: BTreeMap<Handle, String>,
    pub(crate) functions: BTreeMap<Handle, Function>,
    pub(crate) graphs: BTreeMap<Handle, Graph>,
    pub(crate) user_objects: BTreeMap<Handle, Arc<UserObject>>,
    handles: usize,
}

impl State {
    /// A handle that has never been used. It is far from the small numbers that name contexts and default streams.
    pub(crate) fn new_handle(&mut self) -> Handle {
        self.handles += 1;
        0x1000 + self.handles
    }
}

pub(crate) fn lock() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    STATE.lock().expect("a panic in an exported function aborts")
}

/// Runs a call that needs a current context with no sticky error. It is given the device's number.
pub(crate) fn call(name: &str, body: impl FnOnce(&mut State, usize) -> Outcome) -> Status {
    status(faults::strike(name).and_then(|()| in_context(body)))
}

/// Runs a call that blocks, by trying `body` until it returns true. Other threads go on meanwhile.
pub(crate) fn blocking_call(
    name: &str,
    mut body: impl FnMut(&mut State, usize) -> Outcome<bool>,
) -> Status {
    status(faults::strike(name).and_then(|()| {
        while !in_context(&mut body)? {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }))
}

fn in_context<T>(body: impl FnOnce(&mut State, usize) -> Outcome<T>) -> Outcome<T> {
    let (device, state) = (devices::current()?, &mut *lock());
    state.contexts[device].health()?;
    let outcome = body(state, device);
    // The call may have run work that faulted.
    state.contexts[device].health().and(outcome)
}

/// How many things have been made and not given back.
#[unsafe(no_mangle)]
extern "C" fn stand_in_objects() -> usize {
    let state = lock();
    let streams = state.streams.values().filter(|stream| stream.is_owned).count();
    let contexts: usize = state.contexts.iter().map(|context| context.retains).sum();
    let others =
        state.events.len() + state.modules.len() + state.graphs.len() + state.user_objects.len();
    contexts + streams + others + state.memory.objects()
}
