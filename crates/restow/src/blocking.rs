//! How a call waits, and in which order it takes its locks.
//!
//! A call that would have to wait for the device gives up the manager's lock first. It notes what it
//! waits for, unwinds with [`StorageError::WouldBlock`], waits, and starts again.
//!
//! Locks are taken in this order: the copy queue's, the back end's, the spill queues', the manager's. A runtime that
//! calls the manager while it holds its queue's lock keeps that order too.

use alloc::sync::Arc;
use alloc::vec::Vec;

use restow_storage::{QueueLock, Storage, StorageError, Timeline, Wait};

use crate::error::Result;
use crate::state::{ArenaLock, Queue, State};
use crate::sync::Thread;
use crate::{Error, Manager};

/// Runs `work` with a queue's lock held, if there is one.
#[inline]
pub(crate) fn holding<R>(lock: Option<&Arc<dyn QueueLock>>, work: impl FnOnce() -> R) -> R {
    let Some(lock) = lock else { return work() };
    let (mut work, mut result) = (Some(work), None);
    lock.hold(&mut || result = work.take().map(|work| work()));
    result.expect("a queue's lock runs the work once")
}

fn is_unwinding<R>(outcome: &Result<R>) -> bool {
    matches!(outcome, Err(Error::Storage(StorageError::WouldBlock)))
}

impl<S: Storage> Manager<S> {
    /// Runs `attempt` under the locks until it no longer has to wait. Also returns the waits that
    /// must pass before the call returns.
    pub(crate) fn retrying<'q, R>(
        &self,
        mut queue: Queue<'_, 'q, S>,
        mut attempt: impl FnMut(&mut State<S>, Queue<'_, 'q, S>) -> Result<R>,
    ) -> Result<(R, Vec<Wait<S::Timeline>>)> {
        let queue_lock = queue.as_ref().and_then(|queue| queue.queue_lock());
        // A call with no queue takes the back end's lock only once it has found that it must bind.
        let (mut retries, mut may_bind) = (0, queue.is_some() || self.arena_lock.is_none());
        loop {
            let (outcome, waits, is_crowded) = holding(queue_lock.as_ref(), || {
                self.holding_own_locks(may_bind, queue.is_some(), || {
                    loop {
                        let mut state = self.current();
                        (state.core.retries, state.core.arena_lock) =
                            (retries, if may_bind { ArenaLock::Held } else { ArenaLock::NotHeld });
                        state.spill.host_is_full = false;
                        let outcome = attempt(&mut state, queue.as_deref_mut());
                        let waits = state.core.take_waits();
                        let must_bind = state.core.arena_lock == ArenaLock::Wanted;
                        if !(must_bind && may_bind && is_unwinding(&outcome)) {
                            may_bind |= must_bind;
                            return Ok::<_, Error>((outcome, waits, state.waiting_requests > 0));
                        }
                        // The queue's lock is kept, so that no more work gets ahead of the bind.
                        drop(state);
                        self.wait_unlocked(&waits)?;
                        retries += 1;
                    }
                })
            })?;
            if !is_unwinding(&outcome) {
                return outcome.map(|value| (value, waits));
            }
            self.wait_unlocked(&waits)?;
            if waits.is_empty() && is_crowded {
                Thread::pause();
            }
            retries += 1;
        }
    }

    /// Runs `work` with the back end's lock if it may bind, and the spill queues' if it may copy.
    fn holding_own_locks<R>(&self, may_bind: bool, may_copy: bool, work: impl FnOnce() -> R) -> R {
        let [fetch, copy_out] =
            self.spill_locks.each_ref().map(|it| it.as_ref().filter(|_| may_copy));
        let arena = self.arena_lock.as_ref().filter(|_| may_bind);
        holding(arena, || holding(fetch, || holding(copy_out, work)))
    }

    /// As [`retrying`](Self::retrying), and then waits as the call must.
    pub(crate) fn blocking<'q, R>(
        &self,
        queue: Queue<'_, 'q, S>,
        attempt: impl FnMut(&mut State<S>, Queue<'_, 'q, S>) -> Result<R>,
    ) -> Result<R> {
        let (value, waits) = self.retrying(queue, attempt)?;
        if !waits.is_empty() {
            self.wait_unlocked(&waits)?;
            self.lock().catch_up()?;
        }
        Ok(value)
    }

    /// Runs `work`, which may put memory behind a lazy arena, with the lock that this takes.
    #[inline]
    pub(crate) fn backing<R>(&self, work: impl FnOnce() -> R) -> R {
        holding(self.arena_lock.as_ref().filter(|_| self.config.lazy), work)
    }

    /// Blocks with the lock released, so that other threads carry on.
    pub(crate) fn wait_unlocked(&self, waits: &[Wait<S::Timeline>]) -> Result<()> {
        for wait in waits {
            let timeline = &wait.timeline;
            // After a reset, some drivers let every wait succeed. Only the value shows it.
            let reached =
                timeline.wait(wait.value, self.config.timeout).and_then(|()| timeline.reached());
            self.lock().core.streams.note_wait(wait, reached)?;
        }
        Ok(())
    }
}
