//! Keeps the process's other threads out of code that is being replaced.
//!
//! Each running thread gets a signal. Its handler moves the thread out of the code, and holds it until the
//! code is replaced. A sleeping thread is not in that code, and a signal would cut its system call short.

use std::ffi::{c_int, c_void};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

/// It is ignored by default and rarely used, so one that arrives late does no harm.
const SIGNAL: c_int = libc::SIGURG;
/// A thread that does not take its signal for this long is stuck in the kernel.
const PATIENCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_micros(50);

/// A thread that is about to run the instruction at `from` runs its copy at `to` instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Move {
    pub(crate) from: u64,
    pub(crate) to: u64,
}

/// Always a leaked list while the handler is installed.
static MOVES: AtomicPtr<Vec<Move>> = AtomicPtr::new(ptr::null_mut());
static IS_HOLDING: AtomicBool = AtomicBool::new(false);

/// Runs `replace` while no other thread runs. It must not allocate or lock, since a paused thread may hold
/// any lock. Only one thread may call this at a time.
pub(crate) fn others(moves: Vec<Move>, replace: impl FnOnce()) {
    let threads = other_threads();
    MOVES.store(Box::leak(Box::new(moves)), SeqCst);
    IS_HOLDING.store(true, SeqCst);
    // SAFETY: zeros are a valid `sigaction`, and the handler has the type that `SA_SIGINFO` asks for.
    let previous = unsafe {
        let [mut action, mut previous]: [libc::sigaction; 2] = mem::zeroed();
        action.sa_sigaction = hold as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK;
        libc::sigaction(SIGNAL, &action, &mut previous);
        previous
    };
    let start = Instant::now();
    loop {
        let running = threads.iter().filter(|(_, stat)| needs_signal(stat) == Some(true));
        // SAFETY: the signal goes to a thread of this process, whose handler is installed.
        let signal =
            |id: c_int| unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), id, SIGNAL) };
        if running.filter(|&&(id, _)| signal(id) == 0).count() == 0 || start.elapsed() > PATIENCE {
            break;
        }
        thread::sleep(POLL);
    }
    replace();
    // SAFETY: it is the action that the program had.
    unsafe { libc::sigaction(SIGNAL, &previous, ptr::null_mut()) };
    IS_HOLDING.store(false, SeqCst);
}

/// The id of each other thread, and the path of its `stat` file.
fn other_threads() -> Vec<(c_int, PathBuf)> {
    // SAFETY: the call has no arguments.
    let this = unsafe { libc::syscall(libc::SYS_gettid) } as c_int;
    let folders = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let threads = folders.filter_map(|folder| {
        Some((folder.file_name().to_str()?.parse().ok()?, folder.path().join("stat")))
    });
    threads.filter(|&(id, _)| id != this).collect()
}

/// Whether a thread is awake and takes the signal. A thread that is in the handler does not take it.
fn needs_signal(stat: &Path) -> Option<bool> {
    let mut text = [0; 1024];
    let length = File::open(stat).ok()?.read(&mut text).ok()?;
    // The thread's name ends with the last bracket. The 3rd field follows, and the 32nd is the mask.
    let after_name = text[..length].rsplit(|&byte| byte == b')').next()?;
    let mut fields = str::from_utf8(after_name).ok()?.split_ascii_whitespace();
    let is_awake = matches!(fields.next()?, "R" | "D");
    let blocked: u64 = fields.nth(28)?.parse().ok()?;
    Some(is_awake && blocked & 1 << (SIGNAL - 1) == 0)
}

extern "C" fn hold(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel gives the interrupted thread's registers, `MOVES` is set before the handler is
    // installed, and `errno` is this thread's own.
    let (context, moves, errno) = unsafe {
        (&mut *context.cast::<libc::ucontext_t>(), &*MOVES.load(SeqCst), libc::__errno_location())
    };
    let next = &mut context.uc_mcontext.gregs[libc::REG_RIP as usize];
    if let Some(found) = moves.iter().find(|it| it.from == *next as u64) {
        *next = found.to as i64;
    }
    // SAFETY: as above.
    let saved = unsafe { *errno };
    while IS_HOLDING.load(SeqCst) {
        thread::sleep(POLL);
    }
    // SAFETY: as above.
    unsafe { *errno = saved };
}
