//! The windows that blocks were lately stitched in, so that a repeating step finds them with no search.
//!
//! The index finds holes by size and not by address. A step that repeats has the same holes at the
//! same moment, so each part is looked for among the holes of the size that its hole had last time.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;

use restow_storage::StorageRange;

use crate::backing::{Part, ViewKey, Window};
use crate::fit::Fit;
use crate::job::Job;
use crate::space::Space;

/// A model stitches one size at most about once for each of its layers, and has few such sizes.
const MOST_OF_A_SIZE: usize = 128;
const MOST_SIZES: usize = 256;

#[derive(Debug)]
struct Recent {
    view: ViewKey,
    shown_at: u64,
    /// Each part, and the size of the hole that it lay in.
    parts: Vec<(StorageRange, u64)>,
}

/// By the size and alignment of the block, and then oldest first. A window that is added later then
/// changes no earlier choice, so a step that repeats keeps choosing as it did.
#[derive(Debug, Default)]
pub(super) struct RecentWindows(BTreeMap<(u64, u64), VecDeque<Recent>>);

impl RecentWindows {
    /// Remembers a window that is about to be taken.
    pub(super) fn add(&mut self, space: &Space, fit: Fit, view: ViewKey, window: &Window) {
        if self.0.len() > MOST_SIZES {
            self.0.clear();
        }
        let windows = self.0.entry((fit.size, fit.align)).or_default();
        if windows.len() == MOST_OF_A_SIZE {
            windows.pop_front();
        }
        let parts = window.parts.iter().map(|it| (it.range, space.block(it.hole).size)).collect();
        windows.push_back(Recent { view, shown_at: window.shown_at, parts });
    }

    /// Whether a block like this has been stitched lately.
    pub(super) fn has_size(&self, fit: Fit) -> bool {
        self.0.contains_key(&(fit.size, fit.align))
    }

    /// A remembered window that is free again.
    pub(super) fn find(&self, job: &Job<'_>, fit: Fit) -> Option<(ViewKey, Window)> {
        let windows = self.0.get(&(fit.size, fit.align))?;
        windows.iter().find_map(|recent| Some((recent.view, recent.if_free(job)?)))
    }
}

impl Recent {
    fn if_free(&self, job: &Job<'_>) -> Option<Window> {
        let in_its_hole = |&(range, hole_size): &(StorageRange, u64)| {
            let class = job.backing.span_of(range.page).tier.class();
            let hole = job.space.index.holes_near(class, hole_size).find(|&hole| {
                let free = job.space.range_of(job.space.block(hole));
                free.page == range.page && free.offset <= range.offset && range.end() <= free.end()
            })?;
            Some(Part { hole, range })
        };
        let parts = self.parts.iter().map(in_its_hole).collect::<Option<_>>()?;
        job.backing.views.is_whole(self.view).then_some(Window { shown_at: self.shown_at, parts })
    }
}
