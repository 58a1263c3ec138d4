//! The copies that restow has submitted, and how far into each page they reach.
//!
//! A caller is meant to release and shrink only what no unfinished work touches. Those calls are
//! safe functions, though, so one that comes too early waits here rather than free memory under a
//! running copy. A caller that keeps the rule never waits.

use std::collections::BTreeMap;
use std::sync::Mutex;

use restow_storage::{CopyList, PageId, Wait};

use crate::VulkanTimeline;
use crate::device::lock;

#[derive(Debug, Default)]
pub(crate) struct Uses(Mutex<Vec<Use>>);

#[derive(Debug)]
struct Use {
    until: Wait<VulkanTimeline>,
    /// One past the last byte touched, in each page.
    reach: BTreeMap<PageId, u64>,
}

impl Uses {
    /// Notes a list that was submitted, and forgets those that are known to have passed.
    pub(crate) fn note(&self, list: &CopyList, until: Wait<VulkanTimeline>) {
        let mut reach = BTreeMap::new();
        for range in list.copies().iter().flat_map(|copy| [copy.source, copy.target]) {
            let end = reach.entry(range.page).or_insert(0);
            *end = range.end().max(*end);
        }
        let mut uses = lock(&self.0);
        uses.retain(|earlier| earlier.until.timeline.seen() < earlier.until.value);
        uses.push(Use { until, reach });
    }

    /// Waits for the copies that touch `page` from `offset` on. False if some may still be running.
    pub(crate) fn drain(&self, page: PageId, offset: u64) -> bool {
        lock(&self.0)
            .iter()
            .filter(|one| one.reach.get(&page).is_some_and(|&end| end > offset))
            .all(|one| one.until.timeline.drain_to(one.until.value))
    }
}
