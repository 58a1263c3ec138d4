//! The manager's lock, waiting for another thread, and the name of the calling thread, with and without `std`.

use core::time::Duration;

pub(crate) use imp::{Guard, Mutex, Thread};

/// Calls `attempt` until it gives a value, and lets other threads run in between. `None` once `timeout`
/// has passed, which without `std` is never.
pub(crate) fn keep_trying<R>(
    mut timeout: Duration,
    mut attempt: impl FnMut() -> Option<R>,
) -> Option<R> {
    loop {
        if let Some(value) = attempt() {
            return Some(value);
        }
        // One pause counts for a second at most, since a debugger may stop the program.
        timeout = timeout.checked_sub(Thread::pause().min(Duration::from_secs(1)))?;
    }
}

#[cfg(feature = "std")]
mod imp {
    use core::time::Duration;
    use std::sync::{PoisonError, TryLockError};

    const PANICKED: &str = "an earlier call into this manager panicked";
    /// However short the timeout, a lock that is only busy is not held for this long.
    const SURELY_STUCK: Duration = Duration::from_secs(5);

    pub(crate) type Guard<'a, T> = std::sync::MutexGuard<'a, T>;

    #[derive(Default)]
    pub(crate) struct Mutex<T>(std::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(std::sync::Mutex::new(value))
        }

        /// Carrying on after a panic in mid-update could hand one range to two owners.
        #[inline]
        pub(crate) fn lock(&self) -> Guard<'_, T> {
            self.0.lock().expect(PANICKED)
        }

        /// As [`lock`](Self::lock), but panics once the holder has taken far longer than any wait for
        /// the device may.
        pub(crate) fn lock_unless_stuck(&self, timeout: Duration) -> Guard<'_, T> {
            let attempt = || match self.0.try_lock() {
                Err(TryLockError::WouldBlock) => None,
                locked => Some(locked.expect(PANICKED)),
            };
            super::keep_trying(timeout.saturating_mul(2).max(SURELY_STUCK), attempt).expect(
                "deadlock on the manager's lock. Either this thread holds a lock that the back end \
                 takes but does not offer through `queue_lock`, or it called the manager from an \
                 event hook",
            )
        }

        /// For shutting down, which is right whatever state the value is in.
        pub(crate) fn get_mut(&mut self) -> &mut T {
            self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
        }
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Thread(std::thread::ThreadId);

    impl Thread {
        pub(crate) fn current() -> Self {
            Self(std::thread::current().id())
        }

        /// Lets other threads get on, for about as long as a small copy takes. Returns how long that was.
        pub(crate) fn pause() -> Duration {
            let start = std::time::Instant::now();
            std::thread::sleep(Duration::from_micros(50));
            start.elapsed()
        }
    }
}

#[cfg(not(feature = "std"))]
mod imp {
    pub(crate) type Guard<'a, T> = spin::mutex::SpinMutexGuard<'a, T>;
    pub(crate) type Mutex<T> = spin::mutex::SpinMutex<T>;

    /// Threads cannot be told apart here, and there is no clock.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Thread;

    impl Thread {
        pub(crate) fn current() -> Self {
            Self
        }

        pub(crate) fn pause() -> core::time::Duration {
            core::hint::spin_loop();
            core::time::Duration::ZERO
        }
    }
}
