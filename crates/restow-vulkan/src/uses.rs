//! The copies that restow has submitted or recorded, and the bytes that they touch.
//!
//! A caller is meant to release, shrink and map only what no unfinished work touches. Those calls
//! are safe functions, though, so one that comes too early waits here rather than free memory under
//! a running copy, or hand out a slice that a copy uses. A caller that keeps the rule never waits.
//!
//! A recorded copy cannot be waited for, since its command buffer may never be submitted.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use restow_storage::{CopyList, PageId, StorageCopy, StorageRange, Wait};

use crate::{VulkanTimeline, lock};

#[derive(Debug, Default)]
pub(crate) struct Uses {
    submitted: Mutex<Vec<Submitted>>,
    recorded: Mutex<Vec<Recorded>>,
}

#[derive(Debug)]
struct Submitted {
    until: Wait<VulkanTimeline>,
    /// One past the last byte touched, in each page.
    reach: BTreeMap<PageId, u64>,
    copies: Vec<StorageCopy>,
}

/// What a recorded list reads. That its targets stay unmapped is promised to the recorder.
#[derive(Debug)]
struct Recorded {
    until: Wait<VulkanTimeline>,
    sources: Vec<StorageRange>,
}

/// Whether a point is known to have passed, without asking the driver.
fn has_passed(point: &Wait<VulkanTimeline>) -> bool {
    point.timeline.seen() >= point.value
}

impl Uses {
    /// Notes a list that was submitted, and forgets those that are known to have passed.
    pub(crate) fn note_submitted(&self, list: &CopyList, until: Wait<VulkanTimeline>) {
        let mut reach = BTreeMap::new();
        for range in list.copies().iter().flat_map(|copy| [copy.source, copy.target]) {
            let end = reach.entry(range.page).or_insert(0);
            *end = range.end().max(*end);
        }
        let mut all = lock(&self.submitted);
        all.retain(|earlier| !has_passed(&earlier.until));
        all.push(Submitted { until, reach, copies: list.copies().to_vec() });
    }

    /// Notes the ranges that a recorded list reads, and forgets those that are known to have passed.
    pub(crate) fn note_recorded(&self, sources: Vec<StorageRange>, until: &Wait<VulkanTimeline>) {
        let mut all = lock(&self.recorded);
        all.retain(|earlier| !has_passed(&earlier.until));
        if !sources.is_empty() {
            all.push(Recorded { until: until.clone(), sources });
        }
    }

    /// Forgets what was recorded of a released page. A list that was given up may never pass.
    pub(crate) fn forget_recorded(&self, page: PageId) {
        lock(&self.recorded).retain_mut(|list| {
            list.sources.retain(|source| source.page != page);
            !list.sources.is_empty()
        });
    }

    /// Whether a recorded copy may yet read a byte of `range`.
    pub(crate) fn is_read_by_a_recording(&self, range: StorageRange) -> bool {
        lock(&self.recorded).iter().any(|Recorded { until, sources }| {
            !has_passed(until)
                && sources.iter().any(|source| source.overlaps(&range))
                && !until.timeline.passed(until.value)
        })
    }

    /// Waits for the copies that touch `page` from `offset` on. False if some may still be running.
    pub(crate) fn drain(&self, page: PageId, offset: u64, timeout: Duration) -> bool {
        self.drain_where(timeout, |list| list.reach.get(&page).is_some_and(|&end| end > offset))
    }

    /// Waits for the copies that write a byte of `range` and, if the host will write it, for those
    /// that read one. False if some may still be running.
    pub(crate) fn drain_for_mapping(
        &self,
        range: StorageRange,
        host_writes: bool,
        timeout: Duration,
    ) -> bool {
        let conflicts = |copy: &StorageCopy| {
            copy.target.overlaps(&range) || host_writes && copy.source.overlaps(&range)
        };
        self.drain_where(timeout, |list| {
            list.reach.contains_key(&range.page) && list.copies.iter().any(conflicts)
        })
    }

    fn drain_where(&self, timeout: Duration, wanted: impl Fn(&Submitted) -> bool) -> bool {
        lock(&self.submitted)
            .iter()
            .filter(|list| !has_passed(&list.until) && wanted(list))
            .all(|list| list.until.timeline.drain_to(list.until.value, timeout))
    }
}
