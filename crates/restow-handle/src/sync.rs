//! The shared-memory primitives, and their stand-ins under the loom model checker.

#[cfg(loom)]
pub(crate) use model::{Arc, AtomicBool, Mutex, Once, owners};
#[cfg(not(loom))]
pub(crate) use real::{Arc, AtomicBool, Mutex, Once, owners};

#[cfg(not(loom))]
mod real {
    pub(crate) use core::sync::atomic::AtomicBool;

    // It has no weak count, which saves a word, and an atomic operation in every drop.
    pub(crate) use triomphe::Arc;

    /// The count of owners. Whatever the owners that are gone did happens before this returns.
    #[inline]
    pub(crate) fn owners<T>(shared: &Arc<T>) -> usize {
        // An acquiring load, which pairs with the release in each drop.
        Arc::count(shared)
    }

    // Yielding lets a holder that lost its core finish, where spinning would starve it.
    #[cfg(feature = "std")]
    pub(crate) type Mutex<T> = spin::mutex::SpinMutex<T, spin::Yield>;
    #[cfg(not(feature = "std"))]
    pub(crate) type Mutex<T> = spin::mutex::SpinMutex<T>;

    #[derive(Debug)]
    pub(crate) struct Once<T>(spin::Once<T>);

    impl<T> Once<T> {
        #[inline]
        pub(crate) fn new(value: Option<T>) -> Self {
            Self(value.map_or(spin::Once::new(), spin::Once::initialized))
        }

        pub(crate) fn set_if_empty(&self, make: impl FnOnce() -> T) {
            self.0.call_once(make);
        }

        #[inline]
        pub(crate) fn read<R>(&self, read: impl FnOnce(Option<&T>) -> R) -> R {
            read(self.0.get())
        }
    }
}

#[cfg(loom)]
mod model {
    pub(crate) use loom::sync::Arc;
    pub(crate) use loom::sync::atomic::AtomicBool;

    pub(crate) fn owners<T>(shared: &Arc<T>) -> usize {
        let owners = Arc::strong_count(shared);
        loom::sync::atomic::fence(core::sync::atomic::Ordering::Acquire);
        owners
    }

    #[derive(Debug)]
    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }

    #[derive(Debug)]
    pub(crate) struct Once<T>(Mutex<Option<T>>);

    impl<T> Once<T> {
        pub(crate) fn new(value: Option<T>) -> Self {
            Self(Mutex::new(value))
        }

        pub(crate) fn set_if_empty(&self, make: impl FnOnce() -> T) {
            self.0.lock().get_or_insert_with(make);
        }

        pub(crate) fn read<R>(&self, read: impl FnOnce(Option<&T>) -> R) -> R {
            read(self.0.lock().as_ref())
        }
    }
}
