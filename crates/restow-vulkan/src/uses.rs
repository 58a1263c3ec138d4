//! The copies that restow has submitted, and how far into each page they reach.
//!
//! A caller is meant to release, shrink and map only what no unfinished work touches. Those calls
//! are safe functions, though, so one that comes too early waits here rather than free memory under
//! a running copy, or hand out a slice that changes. A caller that keeps the rule never waits.

use std::collections::BTreeMap;
use std::sync::Mutex;

use restow_storage::{CopyList, PageId, StorageRange, Wait};

use crate::VulkanTimeline;
use crate::device::lock;

#[derive(Debug, Default)]
pub(crate) struct Uses(Mutex<Vec<Use>>);

#[derive(Debug)]
struct Use {
    until: Wait<VulkanTimeline>,
    /// One past the last byte touched, in each page.
    reach: BTreeMap<PageId, u64>,
    written: Vec<StorageRange>,
}

impl Uses {
    /// Notes a list that was submitted, and forgets those that are known to have passed.
    pub(crate) fn note(&self, list: &CopyList, until: Wait<VulkanTimeline>) {
        let mut reach = BTreeMap::new();
        for range in list.copies().iter().flat_map(|copy| [copy.source, copy.target]) {
            let end = reach.entry(range.page).or_insert(0);
            *end = range.end().max(*end);
        }
        let written = list.copies().iter().map(|copy| copy.target).collect();
        let mut uses = lock(&self.0);
        uses.retain(|earlier| !earlier.has_passed());
        uses.push(Use { until, reach, written });
    }

    /// Waits for the copies that touch `page` from `offset` on. False if some may still be running.
    pub(crate) fn drain(&self, page: PageId, offset: u64) -> bool {
        lock(&self.0)
            .iter()
            .filter(|one| one.reach.get(&page).is_some_and(|&end| end > offset))
            .all(Use::drain)
    }

    /// Waits for the copies that write a byte of `range`. False if some may still be running.
    pub(crate) fn drain_writers(&self, range: StorageRange) -> bool {
        lock(&self.0)
            .iter()
            .filter(|one| !one.has_passed() && one.reach.contains_key(&range.page))
            .filter(|one| one.written.iter().any(|written| written.overlaps(&range)))
            .all(Use::drain)
    }
}

impl Use {
    fn has_passed(&self) -> bool {
        self.until.timeline.seen() >= self.until.value
    }

    fn drain(&self) -> bool {
        self.until.timeline.drain_to(self.until.value)
    }
}
