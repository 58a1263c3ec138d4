//! The manager's lock, a signal between threads, and the name of the calling thread, with and without `std`.

pub(crate) use imp::{Guard, Mutex, Signal, Thread};

#[cfg(feature = "std")]
mod imp {
    use core::time::Duration;
    use std::sync::TryLockError;
    use std::time::Instant;

    const PANICKED: &str = "an earlier call into this manager panicked";
    /// However short the timeout, a lock that is only busy is not held for this long.
    const SURELY_STUCK: Duration = Duration::from_secs(5);

    pub(crate) type Guard<'a, T> = std::sync::MutexGuard<'a, T>;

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
        /// the device may. One try counts for a second at most, since a debugger may stop the program.
        pub(crate) fn lock_unless_stuck(&self, timeout: Duration) -> Guard<'_, T> {
            let mut left = timeout.saturating_mul(2).max(SURELY_STUCK);
            loop {
                match self.0.try_lock() {
                    Err(TryLockError::WouldBlock) => {}
                    locked => return locked.expect(PANICKED),
                }
                let start = Instant::now();
                Thread::pause();
                left = left.checked_sub(start.elapsed().min(Duration::from_secs(1))).expect(
                    "deadlock on the manager's lock. Either this thread holds a lock that the back \
                     end takes but does not offer through `queue_lock`, or it called the manager \
                     from an event hook",
                );
            }
        }

        /// For shutting down, which is right whatever state the value is in.
        pub(crate) fn get_mut(&mut self) -> &mut T {
            self.0.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner)
        }
    }

    /// A small value that threads change, and wait on until it suits them.
    #[derive(Default)]
    pub(crate) struct Signal<T>(std::sync::Mutex<T>, std::sync::Condvar);

    impl<T> Signal<T> {
        pub(crate) fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
            let result =
                change(&mut self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner));
            self.1.notify_all();
            result
        }

        /// Calls `ready` until it agrees. `None` if `timeout` passes first.
        pub(crate) fn wait_until(
            &self,
            timeout: Duration,
            mut ready: impl FnMut(&mut T) -> bool,
        ) -> Option<()> {
            let value = self.0.lock().ok()?;
            let (_value, waited) =
                self.1.wait_timeout_while(value, timeout, |it| !ready(it)).ok()?;
            (!waited.timed_out()).then_some(())
        }
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Thread(std::thread::ThreadId);

    impl Thread {
        pub(crate) fn current() -> Self {
            Self(std::thread::current().id())
        }

        /// Lets other threads get on, for about as long as a small copy takes.
        pub(crate) fn pause() {
            std::thread::sleep(Duration::from_micros(50));
        }
    }
}

#[cfg(not(feature = "std"))]
mod imp {
    pub(crate) type Guard<'a, T> = spin::mutex::SpinMutexGuard<'a, T>;
    pub(crate) type Mutex<T> = spin::mutex::SpinMutex<T>;

    #[derive(Default)]
    pub(crate) struct Signal<T>(Mutex<T>);

    impl<T> Signal<T> {
        pub(crate) fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
            change(&mut self.0.lock())
        }

        /// There is no clock here, so it never times out.
        pub(crate) fn wait_until(
            &self,
            _: core::time::Duration,
            mut ready: impl FnMut(&mut T) -> bool,
        ) -> Option<()> {
            while !ready(&mut self.0.lock()) {
                core::hint::spin_loop();
            }
            Some(())
        }
    }

    /// Threads cannot be told apart here.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Thread;

    impl Thread {
        pub(crate) fn current() -> Self {
            Self
        }

        pub(crate) fn pause() {
            core::hint::spin_loop();
        }
    }
}
