//! Which calls are reported: none until the user asks, and never the user's own.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

/// A call that takes longer than this is waiting for the device, and so has queued its work already.
const LONGEST_SUBMISSION: Duration = Duration::from_secs(2);

static IS_WANTED: AtomicBool = AtomicBool::new(false);
/// The calls that are in the driver now, and were not reported because reports were off.
static UNREPORTED: AtomicUsize = AtomicUsize::new(0);

thread_local!(static IS_UNWATCHED: Cell<bool> = const { Cell::new(false) });

/// Turns [`Observer::around`](crate::Observer::around) on or off; it starts off. Uploads, graphs, exports
/// and failed allocations are followed either way.
///
/// Turning it on waits, for two seconds at most, for the unreported calls that other threads are making.
/// So a wait for the device that comes afterwards covers all the work that was not reported.
pub fn report_work(is_wanted: bool) {
    let was_wanted = IS_WANTED.swap(is_wanted, SeqCst);
    if is_wanted && !was_wanted {
        let start = Instant::now();
        while UNREPORTED.load(SeqCst) > 0 && start.elapsed() < LONGEST_SUBMISSION {
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}

/// Runs `call`, and reports none of the driver calls that this thread makes inside it.
#[inline]
pub fn unwatched<R>(call: impl FnOnce() -> R) -> R {
    struct Restore(bool);
    impl Drop for Restore {
        #[inline]
        fn drop(&mut self) {
            IS_UNWATCHED.set(self.0);
        }
    }
    let _restore = Restore(IS_UNWATCHED.replace(true));
    call()
}

pub(crate) fn is_unwatched() -> bool {
    IS_UNWATCHED.get()
}

/// Makes a call if reports are off, and returns `None` without making it if they are on.
pub(crate) fn unless_wanted<R>(call: impl FnOnce() -> R) -> Option<R> {
    if IS_WANTED.load(SeqCst) {
        return None;
    }
    UNREPORTED.fetch_add(1, SeqCst);
    // Either this load sees that reports are on, or `report_work` sees the count.
    let result = (!IS_WANTED.load(SeqCst)).then(call);
    UNREPORTED.fetch_sub(1, SeqCst);
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turning_reports_on_waits_for_an_unreported_call() {
        let (has_begun, has_ended) = (AtomicBool::new(false), AtomicBool::new(false));
        let wait_for = |flag: &AtomicBool| {
            while !flag.load(SeqCst) {
                std::thread::sleep(Duration::from_millis(5));
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| {
                unless_wanted(|| {
                    has_begun.store(true, SeqCst);
                    wait_for(&IS_WANTED);
                    has_ended.store(true, SeqCst);
                })
            });
            wait_for(&has_begun);
            report_work(true);
            assert!(has_ended.load(SeqCst));
        });
        assert_eq!(unless_wanted(|| ()), None);
    }
}
