//! The manager's lock, and the name of the calling thread, with and without `std`.

pub(crate) use imp::{Guard, Mutex, Thread};

#[cfg(feature = "std")]
mod imp {
    pub(crate) type Guard<'a, T> = std::sync::MutexGuard<'a, T>;

    pub(crate) struct Mutex<T>(std::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(std::sync::Mutex::new(value))
        }

        /// Carrying on after a panic in mid-update could hand one range to two owners.
        #[inline]
        pub(crate) fn lock(&self) -> Guard<'_, T> {
            self.0.lock().expect("an earlier call into this manager panicked")
        }

        /// For shutting down, which is right whatever state the value is in.
        pub(crate) fn get_mut(&mut self) -> &mut T {
            self.0.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner)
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
            std::thread::sleep(core::time::Duration::from_micros(50));
        }
    }
}

#[cfg(not(feature = "std"))]
mod imp {
    pub(crate) type Guard<'a, T> = spin::mutex::SpinMutexGuard<'a, T>;
    pub(crate) type Mutex<T> = spin::mutex::SpinMutex<T>;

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
