//! An observer that keeps what it hears, and a short way to call the driver.

use std::cell::{Cell, RefCell};
use std::ffi::CString;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use libloading::Library;
use restow_watch::{Kind, Observer, Status, Work};

pub(crate) const OUT_OF_MEMORY: Status = 2;
pub(crate) const NOT_SUPPORTED: Status = 801;

/// Addresses at which nothing lies.
pub(crate) const A: u64 = 0x7000_a000_0000;
pub(crate) const B: u64 = 0x7000_b000_0000;
pub(crate) const C: u64 = 0x7000_c000_0000;

#[derive(Debug, PartialEq)]
pub(crate) enum Heard {
    Work(Kind, Vec<u64>),
    Upload(Vec<(u64, u64)>),
    Shortage(Option<u64>),
    Destruction(u64),
}

pub(crate) fn queued(stream: u64, words: &[u64]) -> Heard {
    Heard::Work(Kind::Queued { stream: stream as _ }, words.to_vec())
}

thread_local! {
    static HEARD: RefCell<Vec<Heard>> = const { RefCell::new(Vec::new()) };
    /// What the observer answers in place of running a call.
    pub(crate) static REFUSAL: Cell<Option<Status>> = const { Cell::new(None) };
    /// Whether the observer only runs each call.
    pub(crate) static IS_DEAF: Cell<bool> = const { Cell::new(false) };
    pub(crate) static HAS_ROOM: Cell<bool> = const { Cell::new(false) };
}

fn hear(news: Heard) {
    HEARD.with_borrow_mut(|heard| heard.push(news));
}

struct Listener;

impl Observer for Listener {
    fn around(&self, work: &Work<'_>, run: &mut dyn FnMut() -> Status) -> Status {
        if IS_DEAF.get() {
            return run();
        }
        hear(Heard::Work(work.kind, work.words.to_vec()));
        // This would recurse without end if an observer's own calls were reported.
        call("cuMemcpyPeerAsync", &[A]);
        REFUSAL.get().unwrap_or_else(run)
    }

    fn note_upload(&self, entries: &[(u64, u64)]) {
        hear(Heard::Upload(entries.to_vec()));
    }

    fn make_room(&self, bytes: Option<u64>) -> bool {
        hear(Heard::Shortage(bytes));
        HAS_ROOM.get()
    }
}

pub(crate) static DRIVER: LazyLock<Library> =
    // SAFETY: the driver's library may be loaded at any time.
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.expect("the stand-in driver"));

#[repr(C)]
pub(crate) struct OnStack([u64; 10]);
pub(crate) type Function = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, OnStack) -> Status;

/// Calls a function whose arguments are integers and pointers. Those that are left out are zero.
pub(crate) fn call_at(function: Function, arguments: &[u64]) -> Status {
    let mut all = [0; 16];
    all[..arguments.len()].copy_from_slice(arguments);
    let [a, b, c, d, e, f, rest @ ..] = all;
    // SAFETY: each test gives the arguments that the function asks for.
    unsafe { function(a, b, c, d, e, f, OnStack(rest)) }
}

pub(crate) fn function(name: &str) -> Function {
    // SAFETY: a function may be given more integers than it takes.
    *unsafe { DRIVER.get(name.as_bytes()) }.expect(name)
}

pub(crate) fn call(name: &str, arguments: &[u64]) -> Status {
    call_at(function(name), arguments)
}

#[track_caller]
pub(crate) fn succeed(name: &str, arguments: &[u64]) {
    assert_eq!(call(name, arguments), 0, "{name}");
}

/// Calls a function that writes its result to its first argument.
#[track_caller]
pub(crate) fn make(name: &str, arguments: &[u64]) -> u64 {
    let mut made = 0;
    succeed(name, &[&[&raw mut made as u64], arguments].concat());
    made
}

pub(crate) fn at<T: ?Sized>(value: &T) -> u64 {
    (&raw const *value).cast::<u8>() as u64
}

/// What the observer hears during `body`.
pub(crate) fn heard<R>(body: impl FnOnce() -> R) -> Vec<Heard> {
    HEARD.take();
    body();
    HEARD.take()
}

pub(crate) fn heard_of(name: &str, arguments: &[u64]) -> Vec<Heard> {
    heard(|| call(name, arguments))
}

/// Makes this thread's next call of a function fail.
pub(crate) fn fail(function: &str, error: Status) {
    call("stand_in_fail", &[at(CString::new(function).unwrap().as_c_str()), 0, error.into()]);
}

/// Loads a kernel that does nothing, and has parameters of these sizes. Returns its module and itself.
pub(crate) fn kernel(sizes: &[usize]) -> (u64, u64) {
    let parameters: Vec<_> = sizes.iter().map(|size| format!(".param .b8 p[{size}]")).collect();
    let ptx = format!(".version 8.0 .entry idle({}) {{}}\0", parameters.join(", "));
    let module = make("cuModuleLoadData", &[at(ptx.as_str())]);
    (module, make("cuModuleGetFunction", &[module, at(c"idle")]))
}

/// The arguments of `cuLaunchKernel`.
pub(crate) fn launch(function: u64, stream: u64, parameters: u64, extra: u64) -> [u64; 11] {
    [function, 1, 1, 1, 256, 1, 1, 0, stream, parameters, extra]
}

/// Hooks the driver and turns reports on. Returns whether it could.
pub(crate) fn hook() -> bool {
    restow_watch::follow_captures(|stream| hear(Heard::Destruction(stream as u64)));
    restow_watch::report_work(true);
    restow_watch::watch(&Listener)
}

/// Turns reports on, and returns a new stream. No other test runs while the guard lives.
pub(crate) fn start() -> (MutexGuard<'static, ()>, u64) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    assert!(hook());
    succeed("cuInit", &[]);
    succeed("cuCtxPushCurrent_v2", &[make("cuDevicePrimaryCtxRetain", &[0])]);
    (turn, make("cuStreamCreate", &[]))
}
