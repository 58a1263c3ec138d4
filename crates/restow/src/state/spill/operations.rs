//! Operations: allocations that must be on the device together.

use alloc::vec::Vec;

use crate::Access;
use crate::state::Slot;
use crate::sync::Thread;

/// An allocation that an open operation keeps on the device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Kept {
    /// The key of the operation's ticket.
    key: u64,
    pub(super) slot: Slot,
    pub(super) access: Access,
}

/// The operations that are open. They are few and short, so lists serve.
#[derive(Debug, Default)]
pub(crate) struct Operations {
    threads: Vec<(u64, Thread)>,
    /// Some may have been freed since.
    kept: Vec<Kept>,
}

impl Operations {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.threads.is_empty()
    }

    pub(crate) fn open(&mut self, key: u64) {
        self.threads.push((key, Thread::current()));
    }

    pub(crate) fn keep(&mut self, key: u64, slot: Slot, access: Access) {
        self.kept.push(Kept { key, slot, access });
    }

    /// Keeps a new allocation for this thread's latest operation, if it has one, and returns its key.
    pub(super) fn keep_result(&mut self, slot: Slot) -> Option<u64> {
        let &(key, _) = self.threads.iter().rfind(|(_, thread)| *thread == Thread::current())?;
        self.keep(key, slot, Access::Overwrite);
        Some(key)
    }

    pub(crate) fn close(&mut self, key: u64) {
        self.threads.retain(|&(other, _)| other != key);
        self.kept.retain(|kept| kept.key != key);
    }

    #[inline]
    pub(super) fn keeps(&self, slot: Slot) -> bool {
        self.kept.iter().any(|kept| kept.slot == slot)
    }

    /// All that they keep, in order.
    pub(crate) fn kept(&self) -> Vec<Slot> {
        let mut slots: Vec<Slot> = self.kept.iter().map(|kept| kept.slot).collect();
        slots.sort_unstable();
        slots.dedup();
        slots
    }

    pub(super) fn of(&self, key: u64) -> impl Iterator<Item = Kept> + Clone {
        self.kept.iter().copied().filter(move |kept| kept.key == key)
    }
}
