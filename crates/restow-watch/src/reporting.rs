//! Which calls are reported: none until the user asks, and never the user's own.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

/// A call that takes longer than this is waiting for the device, and so has queued its work already.
const LONGEST_SUBMISSION: Duration = Duration::from_secs(2);

static IS_WANTED: AtomicBool = AtomicBool::new(false);
/// The calls that are under way, in two groups. A new call joins the group that `TURN` names, so a waiter
/// sees the other group empty however busy the program is.
static UNDER_WAY: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
static TURN: AtomicUsize = AtomicUsize::new(0);

thread_local!(static IS_UNWATCHED: Cell<bool> = const { Cell::new(false) });

/// Turns [`Observer::around`](crate::Observer::around) on or off; it starts off. Uploads, graphs, exports
/// and failed allocations are followed either way.
///
/// Each call with `true` waits, for two seconds at most, for the calls that other threads have begun. So a
/// wait for the device that comes afterwards covers all work that was not reported, or was reported before
/// the observer was ready for it.
pub fn report_work(is_wanted: bool) {
    IS_WANTED.store(is_wanted, SeqCst);
    let start = Instant::now();
    for group in (0..UNDER_WAY.len()).filter(|_| is_wanted) {
        TURN.store(1 - group, SeqCst);
        while UNDER_WAY[group].load(SeqCst) > 0 && start.elapsed() < LONGEST_SUBMISSION {
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}

/// Makes a call that [`report_work`] waits for.
#[inline]
pub(crate) fn counted<R>(call: impl FnOnce() -> R) -> R {
    let group = &UNDER_WAY[TURN.load(SeqCst)];
    group.fetch_add(1, SeqCst);
    let result = call();
    group.fetch_sub(1, SeqCst);
    result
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
    // Either this load sees that reports are on, or `report_work` sees the count.
    counted(|| (!IS_WANTED.load(SeqCst)).then(call))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turning_reports_on_waits_for_the_calls_under_way() {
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

        // Reports are on by now, and this call is a reported one.
        let (has_begun, has_ended) = (AtomicBool::new(false), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                counted(|| {
                    has_begun.store(true, SeqCst);
                    std::thread::sleep(Duration::from_millis(50));
                    has_ended.store(true, SeqCst);
                });
            });
            wait_for(&has_begun);
            report_work(true);
            assert!(has_ended.load(SeqCst));
        });
    }
}
