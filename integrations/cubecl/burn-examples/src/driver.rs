//! The device memory that the driver says is held.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

/// Shorter than the driver takes to allocate and free again, so that no peak falls between two looks.
const INTERVAL: Duration = Duration::from_micros(100);

pub(crate) struct Driver(Box<dyn Fn() -> u64 + Sync>);

impl Driver {
    pub(crate) fn new(held: impl Fn() -> u64 + Sync + 'static) -> Self {
        Self(Box::new(held))
    }

    pub(crate) fn held(&self) -> u64 {
        self.0()
    }

    /// Runs `work`, and also returns the most that was held meanwhile.
    pub(crate) fn peak_during<T>(&self, work: impl FnOnce() -> T) -> (T, u64) {
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            let watcher = scope.spawn(|| {
                let mut peak = self.held();
                while !is_over.load(Relaxed) {
                    thread::sleep(INTERVAL);
                    peak = peak.max(self.held());
                }
                peak
            });
            // The watcher must stop even if the work panics.
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
            is_over.store(true, Relaxed);
            let outcome = outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            (outcome, watcher.join().expect("it only asks the driver"))
        })
    }
}
