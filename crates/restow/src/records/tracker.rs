//! Tells the policy of spilling which allocations exist, and where they are.
//!
//! Tracking starts when an allocation first has to leave, so a workload that fits pays nothing for it.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use restow_residency::{Key, Residency};

use super::table::{Slot, Table, flag};

#[derive(Debug, Default)]
pub(crate) struct Tracker {
    pub(crate) policy: Option<Box<Residency>>,
    /// How many tracked allocations have each padded size, and the sum of those sizes.
    sizes: BTreeMap<u64, u64>,
    pub(crate) bytes: u64,
    alignment: u64,
}

impl Tracker {
    /// Makes the policy, unless it exists. The live allocations count as used in the order of their making.
    pub(crate) fn start(&mut self, table: &mut Table, alignment: u64) {
        if self.policy.is_none() {
            (self.policy, self.alignment) = (Some(Box::default()), alignment);
            let mut live: Vec<_> = table.live().map(|(slot, record)| (record.id, slot)).collect();
            live.sort_unstable();
            live.into_iter().for_each(|(_, slot)| self.add(table, slot));
        }
    }

    /// Follows a new allocation, if tracking has started and the allocation could ever leave.
    pub(crate) fn add(&mut self, table: &mut Table, slot: Slot) {
        let record = table.record_mut(slot);
        if let Some(policy) = self.policy.as_mut().filter(|_| record.can_leave()) {
            let size = record.size.next_multiple_of(self.alignment);
            record.flags |= flag::TRACKED;
            policy.add(Key(slot.0), size, record.standing());
            *self.sizes.entry(size).or_default() += 1;
            self.bytes += size;
        }
    }

    /// Forgets an allocation that is being freed.
    pub(crate) fn remove(&mut self, table: &Table, slot: Slot) {
        let record = table.record(slot);
        if let Some(policy) = self.policy.as_mut().filter(|_| record.has(flag::TRACKED)) {
            let size = record.size.next_multiple_of(self.alignment);
            policy.remove(Key(slot.0));
            if *self.sizes.entry(size).and_modify(|count| *count -= 1).or_default() == 0 {
                self.sizes.remove(&size);
            }
            self.bytes -= size;
        }
    }

    /// Says where an allocation's bytes now are.
    pub(crate) fn update(&mut self, table: &Table, slot: Slot) {
        if let Some(policy) = &mut self.policy {
            policy.set_standing(Key(slot.0), table.record(slot).standing());
        }
    }

    /// The sum of the two largest sizes, if an allocation of `size` were added.
    pub(crate) fn two_largest_with(&self, size: u64) -> u64 {
        let each = |(&size, &count): (&u64, &u64)| (0..count).map(move |_| size);
        let mut largest_first = self.sizes.iter().rev().flat_map(each);
        let [first, second] = [(); 2].map(|()| largest_first.next().unwrap_or(0));
        first.saturating_add(second.max(size))
    }
}
