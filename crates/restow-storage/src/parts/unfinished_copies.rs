//! The copies that may still be running, and the bytes that they touch.
//!
//! A back end's caller is meant to map, shrink and release only what no unfinished work touches. Those
//! are safe functions, though, so a back end looks here and waits, rather than hand out a slice that a
//! copy is changing. A caller that keeps the rule never waits.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crate::lock::Lock;
use crate::touch::Touch;
use crate::{PageId, Wait};

/// A timeline that remembers the last value that the driver reported.
pub trait LastSeen: Clone {
    /// A value that the counter has reached. Does not call the driver.
    fn last_seen(&self) -> u64;
}

/// Lists of copies, each until a point on a timeline is seen to have passed.
#[derive(Debug)]
pub struct UnfinishedCopies<T>(Lock<Vec<List<T>>>);

#[derive(Debug)]
struct List<T> {
    until: Wait<T>,
    touches: BTreeMap<PageId, Vec<Touch>>,
}

impl<T: LastSeen> List<T> {
    fn may_be_running(&self) -> bool {
        self.until.timeline.last_seen() < self.until.value
    }
}

impl<T> Default for UnfinishedCopies<T> {
    fn default() -> Self {
        Self(Lock::new(Vec::new()))
    }
}

impl<T: LastSeen> UnfinishedCopies<T> {
    /// Notes what a list of copies touches until a point, and forgets the lists that have finished.
    pub fn note(&self, touches: impl IntoIterator<Item = Touch>, until: &Wait<T>) {
        let mut by_page = BTreeMap::<_, Vec<_>>::new();
        for touch in touches {
            by_page.entry(touch.range.page).or_default().push(touch);
        }
        let mut lists = self.0.lock();
        lists.retain(List::may_be_running);
        if !by_page.is_empty() {
            lists.push(List { until: until.clone(), touches: by_page });
        }
    }

    /// The points that must pass before the host may read or write as `touch` says. Freeing a range
    /// counts as writing it.
    pub fn points_before(&self, touch: Touch) -> Vec<Wait<T>> {
        let conflicts = |list: &&List<T>| {
            let in_page = list.touches.get(&touch.range.page);
            list.may_be_running()
                && in_page.is_some_and(|all| all.iter().any(|other| other.conflicts_with(&touch)))
        };
        self.0.lock().iter().filter(conflicts).map(|list| list.until.clone()).collect()
    }

    /// Forgets all touches of a page. A list that was recorded but never submitted would otherwise
    /// stay for ever.
    pub fn forget_page(&self, page: PageId) {
        self.0.lock().retain_mut(|list| {
            list.touches.remove(&page);
            !list.touches.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use core::cell::Cell;

    use super::*;
    use crate::{StorageCopy, StorageRange};

    impl LastSeen for &Cell<u64> {
        fn last_seen(&self) -> u64 {
            self.get()
        }
    }

    #[test]
    fn the_host_waits_only_for_unfinished_copies_that_conflict_with_it() {
        let (counter, copies) = (Cell::new(0), UnfinishedCopies::default());
        let range = |page, offset| StorageRange::new(PageId(page), offset, 8);
        for (value, source, target) in
            [(1, range(1, 0), range(2, 0)), (2, range(2, 0), range(1, 8))]
        {
            let touches = Touch::of_copy(&StorageCopy { source, target });
            copies.note(touches, &Wait { timeline: &counter, value });
        }
        let waits = |range, writes| -> Vec<u64> {
            copies.points_before(Touch { range, writes }).iter().map(|point| point.value).collect()
        };
        assert_eq!(waits(range(1, 0), false), []);
        assert_eq!(waits(range(1, 4), false), [2]);
        assert_eq!(waits(range(1, 4), true), [1, 2]);
        assert_eq!(waits(range(1, 16), true), []);
        counter.set(1);
        assert_eq!(waits(range(2, 0), true), [2]);
        copies.forget_page(PageId(2));
        assert_eq!((waits(range(2, 0), true), waits(range(1, 8), true)), ([].into(), [2].into()));
    }
}
