//! The open operations, and the allocations that each keeps on the device.
//!
//! Each allocation counts the entries that name it, so asking whether it is kept takes constant time.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use restow_handle::HandleId;

use super::table::{Slot, Table};
use crate::Access;
use crate::sync::Thread;

/// An allocation that an operation keeps.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kept {
    pub(crate) slot: Slot,
    pub(crate) access: Access,
    /// Tells the allocation from a later one in the same slot.
    id: HandleId,
}

impl Kept {
    pub(crate) fn is_live(&self, table: &Table) -> bool {
        table.live_record(self.slot).is_some_and(|record| record.id == self.id)
    }
}

#[derive(Debug)]
struct Operation {
    /// The thread whose new allocations it keeps too, if any.
    thread: Option<Thread>,
    /// Some may have been freed since.
    kept: Vec<Kept>,
}

/// By the keys of their tickets, so oldest first.
#[derive(Debug, Default)]
pub(crate) struct Operations(BTreeMap<u64, Operation>);

impl Operations {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn open(&mut self, key: u64, thread: Option<Thread>, operands: usize) {
        self.0.insert(key, Operation { thread, kept: Vec::with_capacity(operands) });
    }

    pub(crate) fn keep(&mut self, key: u64, table: &mut Table, slot: Slot, access: Access) {
        let kept = &mut self.0.get_mut(&key).expect("the operation is open").kept;
        // An operation that stays open forgets what was freed, at a constant cost for each entry.
        if kept.len() == kept.capacity() {
            kept.retain(|kept| kept.is_live(table));
            kept.reserve(kept.len());
        }
        let record = table.record_mut(slot);
        record.keepers += 1;
        kept.push(Kept { slot, access, id: record.id });
    }

    /// The latest operation that keeps all that this thread reserves.
    pub(crate) fn of_this_thread(&self) -> Option<u64> {
        let mut latest_first = self.0.iter().rev();
        latest_first.find(|(_, it)| it.thread == Some(Thread::current())).map(|(&key, _)| key)
    }

    /// Ends an operation, and returns the allocations that nothing keeps any more.
    pub(crate) fn close(&mut self, key: u64, table: &mut Table) -> Vec<Kept> {
        let mut kept = self.0.remove(&key).expect("the operation is open").kept;
        kept.retain(|kept| kept.is_live(table));
        kept.iter().for_each(|kept| table.record_mut(kept.slot).keepers -= 1);
        kept.retain(|kept| table.record(kept.slot).keepers == 0);
        kept
    }

    /// The allocations of one operation, in the order in which they were named.
    pub(crate) fn of(&self, key: u64) -> &[Kept] {
        &self.0[&key].kept
    }

    /// The live allocations that any operation keeps. Some may come more than once.
    pub(crate) fn all_kept(&self, table: &Table) -> impl Iterator<Item = Slot> {
        let all = self.0.values().flat_map(|operation| &operation.kept);
        all.filter(|kept| kept.is_live(table)).map(|kept| kept.slot)
    }

    pub(super) fn check_invariants(&self, table: &Table) {
        let keepers: usize = table.live().map(|(_, record)| record.keepers as usize).sum();
        assert_eq!(keepers, self.all_kept(table).count());
    }
}
