//! Hooks that go in while other threads call the driver. This runs on a real driver too, even without a GPU.

use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use std::{env, mem, ptr, thread};

use crate::harness::*;

/// A process gets its hooks only once, so each try needs a new one.
#[test]
fn threads_that_take_no_signals_call_the_driver_while_hooks_go_in() {
    for _ in 0..5 {
        let mut child = Command::new(env::current_exe().unwrap());
        let output = child.args(["--ignored", "threads::one_try"]).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    }
}

#[test]
#[ignore = "the test above runs it in a process of its own"]
fn one_try() {
    const THREADS: usize = 16;
    // SAFETY: it only ends this process, which a bad patch can leave waiting for a lost thread.
    unsafe { libc::alarm(120) };
    let (started, is_hooked) = (AtomicUsize::new(0), AtomicBool::new(false));
    // SAFETY: this is the function's type. Nothing has started the driver, so it refuses each call at once.
    let export: extern "C" fn(u64, u64) -> u32 =
        *unsafe { DRIVER.get(b"cuIpcGetMemHandle") }.unwrap();
    let refusal = export(0, A);
    let spin = || {
        // SAFETY: zeros are a valid set, and only this thread's mask changes.
        unsafe {
            let mut all = mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_BLOCK, &all, ptr::null_mut());
        }
        started.fetch_add(1, SeqCst);
        while !is_hooked.load(SeqCst) {
            assert_eq!(export(0, A), refusal);
        }
        let exported = Heard::Work(restow_watch::Kind::Exported, vec![A]);
        assert_eq!(heard(|| export(0, A)), [exported]);
    };
    thread::scope(|scope| {
        (0..THREADS).for_each(|_| drop(scope.spawn(spin)));
        while started.load(SeqCst) < THREADS {
            thread::sleep(Duration::from_millis(1));
        }
        let is_watching = hook();
        is_hooked.store(true, SeqCst);
        assert!(is_watching && !restow_watch::captures::may_be_under_way());
    });
}
