//! How the pager's threads, and the callers that wait for it, pass the time.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use restow_pager::Figures;

use crate::failure::{Result, Status};

/// A poller spins while it pauses: a sleep would leave the link idle for longer. Once nothing has moved for
/// a while, it is waiting for a long kernel, and naps.
const SPIN_FOR: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(100);

/// A thread that sleeps while it has no work. The watcher does not see its calls of the driver.
#[derive(Default)]
pub(super) struct Worker {
    thread: OnceLock<Thread>,
    is_asleep: AtomicBool,
    must_stop: AtomicBool,
    has_stopped: AtomicBool,
}

impl Worker {
    pub(super) fn spawn(&self, name: &str, run: impl FnOnce() + Send + 'static) -> Result {
        let spawned =
            thread::Builder::new().name(name.into()).spawn(|| restow_watch::unwatched(run));
        let spawned = spawned.map_err(|error| {
            Status::Unsupported.because(format_args!("cannot start a thread: {error}"))
        })?;
        self.thread.get_or_init(|| spawned.thread().clone());
        Ok(())
    }

    /// Asks the worker to stop, and waits a while for that.
    #[cfg(target_os = "linux")]
    pub(super) fn stop(&self) {
        /// The driver may hold up the worker for as long as a kernel runs.
        const PATIENCE: Duration = Duration::from_secs(1);
        let start = Instant::now();
        self.must_stop.store(true, SeqCst);
        self.thread.get().into_iter().for_each(Thread::unpark);
        while !self.has_stopped() && start.elapsed() < PATIENCE {
            thread::sleep(NAP);
        }
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.has_stopped.load(SeqCst)
    }

    /// For the worker itself. It sleeps for good rather than end, since the driver acts on a thread's end too.
    pub(super) fn stop_if_asked(&self) {
        while self.must_stop.load(SeqCst) {
            self.has_stopped.store(true, SeqCst);
            thread::park();
        }
    }

    /// For the worker itself. It may return early.
    pub(super) fn sleep_unless(&self, has_work: impl FnOnce() -> bool, longest: Duration) {
        self.is_asleep.store(true, SeqCst);
        if !has_work() {
            thread::park_timeout(longest);
        }
        self.is_asleep.store(false, SeqCst);
    }

    #[inline]
    pub(super) fn wake_if(&self, has_work: impl FnOnce() -> bool) {
        if self.is_asleep.load(SeqCst) && has_work() && self.is_asleep.swap(false, SeqCst) {
            self.thread.get().into_iter().for_each(Thread::unpark);
        }
    }
}

/// How long a poller pauses.
pub(super) struct Pace {
    pause: Duration,
    figures: Figures,
    changed_at: Instant,
}

impl Pace {
    pub(super) fn new(pause: Duration) -> Self {
        Self { pause, figures: Figures::default(), changed_at: Instant::now() }
    }

    pub(super) fn pause(&mut self, figures: Figures) {
        let now = Instant::now();
        if std::mem::replace(&mut self.figures, figures) != figures {
            self.changed_at = now;
        }
        if now - self.changed_at >= SPIN_FOR {
            thread::sleep(NAP);
        }
        while now.elapsed() < self.pause {
            std::hint::spin_loop();
        }
    }
}
