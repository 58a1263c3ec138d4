//! The sweep: packs a pool and returns the rest, in as many passes as its limits need.
//!
//! It *keeps* the densest pages that add up to the live bytes. The others are *donors*, and an arena
//! is its own. A cursor goes up through each kept page once. It fills the gap at the cursor with the
//! donors' last blocks, and slides blocks down to widen the gap when the next does not fit. So memory
//! comes back all along, and a block moves once. What the donors have left goes to a new page of just
//! that size. Last, any page that the blocks at hand could not fill is swapped for a tighter one.
//!
//! Requests may come between passes and take any hole. The cursor never goes back, so the sweep ends
//! whatever they do.

use alloc::vec::Vec;
use core::cmp::Reverse;

use restow_storage::StorageError;

use super::cursor::{Cursor, NEGLIGIBLE, Stepped};
use super::supply::can_move;
use crate::backing::Grant;
use crate::host::Moves;
use crate::job::Job;
use crate::pass::{Allowance, Progress};
use crate::space::{Class, Page, PageRow};

/// A packed page with more than this fraction free is swapped for a tighter one.
const ILL_FITTING: u64 = 64;
/// The kept pages fall short of the live bytes by this fraction, so that there is a choice of blocks
/// to fill their last gaps with.
const SHORTFALL: u64 = 8;
/// A limited pass ends after this many submissions, or visits to blocks that it does not move. Either
/// takes the host about a tenth of a millisecond.
const PASS_SUBMISSIONS: u32 = 4;
const PASS_VISITS: u64 = 8192;

/// How far a sweep goes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Aim {
    /// It ends once the pool holds no more than this.
    pub(crate) target: u64,
    /// The most that the pool may hold, if it cannot get on without more than it began with.
    pub(crate) ceiling: u64,
    /// Whether it is one pass with no limit, which no request comes between.
    pub(crate) is_whole: bool,
}

#[derive(Debug)]
pub(crate) struct Sweep {
    pub(crate) aim: Aim,
    held_before: u64,
    cursor: Option<Cursor>,
    /// The pages that the cursor has yet to reach, and the donors. The next of each is the last.
    kept: Vec<PageRow>,
    donors: Vec<PageRow>,
    stage: Stage,
    /// Requests may take the room in a new page before the sweep does, so it adds only this many.
    pages_to_add: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Packing,
    SwappingIllFitting,
}

impl Sweep {
    pub(crate) fn new(job: &Job<'_>, aim: Aim) -> Self {
        let space = &*job.space;
        let (mut kept, mut donors) = (Vec::new(), Vec::new());
        let held = job.reserved() - job.backing.scratch_size();
        let is_worth_it = job.host.moves() != Moves::Never
            && held > job.backing.limits.min_page_size
            && held - space.live > 2 * space.live / NEGLIGIBLE;
        let mut pages =
            space.pages_where(|_, page| is_worth_it && page.is_open() && page.used() > 0);
        let must_stay = |row: PageRow| {
            let page = space.page(row);
            !page.is_loose() || !job.backing.is_whole(row) || page.free <= page.used() / NEGLIGIBLE
        };
        pages.sort_by_cached_key(|&page| (!must_stay(page), Reverse(space.page(page).density())));
        let mut room = aim.target.max(space.live - space.live / SHORTFALL);
        for page in pages {
            let size = space.page(page).size;
            if must_stay(page) || size <= room {
                room = room.saturating_sub(size);
                kept.push(page);
            } else {
                donors.push(page);
            }
        }
        kept.reverse();
        let stage = if is_worth_it { Stage::Packing } else { Stage::SwappingIllFitting };
        let (held_before, pages_to_add) = (job.reserved(), donors.len());
        Self { aim, held_before, cursor: None, kept, donors, stage, pages_to_add }
    }

    pub(crate) fn pass(
        &mut self,
        job: &mut Job<'_>,
        allowance: &mut Allowance,
    ) -> Result<Progress, StorageError> {
        let (mut submissions, mut stepped) = (0, Stepped::Advanced);
        let mut visits_left = if allowance.is_limited() { PASS_VISITS } else { u64::MAX };
        loop {
            if stepped == Stepped::Finished && job.reserved() > self.aim.target {
                job.release_scratch();
            }
            job.release_towards(self.aim.target)?;
            submissions += u32::from(stepped == Stepped::Submitted && allowance.is_limited());
            if job.reserved() <= self.aim.target || stepped == Stepped::Finished {
                return Ok(Progress::Finished);
            }
            if stepped == Stepped::Paused || submissions == PASS_SUBMISSIONS {
                return Ok(Progress::Unfinished);
            }
            stepped = match job.host.moves() {
                Moves::Never => Stepped::Finished,
                _ if job.space.has_outstanding_plans() => Stepped::Paused,
                _ => self.step(job, allowance, &mut visits_left)?,
            };
        }
    }

    fn step(
        &mut self,
        job: &mut Job<'_>,
        allowance: &mut Allowance,
        visits_left: &mut u64,
    ) -> Result<Stepped, StorageError> {
        self.review_donors(job, allowance);
        let is_there = |page: PageRow| job.space.index.get_page(page).is_some_and(Page::is_open);
        self.cursor.take_if(|cursor| !is_there(cursor.page));
        while self.cursor.is_none()
            && let Some(page) = self.kept.pop()
        {
            // With no donors, only an arena has anything to gain.
            let gains = !(self.donors.is_empty() && job.backing.is_whole(page));
            self.cursor = (is_there(page) && gains).then(|| Cursor::at_start_of(page, job.space));
        }
        if self.cursor.is_none() {
            match (self.donors.is_empty(), self.stage) {
                (true, Stage::SwappingIllFitting) => return Ok(Stepped::Finished),
                (true, Stage::Packing) => self.choose_ill_fitting(job),
                (false, _) => self.add_page_for_donors(job)?,
            }
        }
        let Some(mut cursor) = self.cursor else { return Ok(Stepped::Advanced) };
        let stepped = cursor.advance(job, &self.donors, allowance, visits_left)?;
        self.cursor = Some(cursor).filter(|cursor| !cursor.is_at_end());
        Ok(stepped)
    }

    /// Forgets the donors that are gone, and keeps those that cannot be emptied after all.
    fn review_donors(&mut self, job: &Job<'_>, allowance: &Allowance) {
        let (space, cursor) = (&*job.space, self.cursor.map(|cursor| cursor.page));
        self.donors.retain(|&row| {
            // A row that was released may have gone to a page of any kind since.
            let page = space.index.get_page(row).filter(|page| page.used() > 0 && page.is_open());
            let Some(page) = page.filter(|_| job.backing.is_whole(row) && cursor != Some(row))
            else {
                return false;
            };
            let last = space.index.backward(page.last).find(|(_, block)| !block.is_hole());
            let empties = page.is_loose() && last.is_some_and(|(_, it)| can_move(it, allowance));
            self.kept.extend((!empties).then_some(row));
            empties
        });
    }

    fn choose_ill_fitting(&mut self, job: &Job<'_>) {
        self.stage = Stage::SwappingIllFitting;
        self.donors = job.space.pages_where(|row, page| {
            job.backing.is_whole(row) && page.is_loose() && page.free > page.size / ILL_FITTING
        });
        self.pages_to_add = self.donors.len();
    }

    /// Puts the cursor in a new page, for the blocks of as many donors as there is room for. If there
    /// is none, the fullest donor is kept instead.
    fn add_page_for_donors(&mut self, job: &mut Job<'_>) -> Result<(), StorageError> {
        self.donors.sort_by_key(|&page| Reverse(job.space.page(page).used()));
        // While there are other donors, keeping one to take their blocks holds no more than before.
        let is_last_way = self.donors.len() == 1 || self.stage == Stage::SwappingIllFitting;
        let most =
            if is_last_way { self.aim.ceiling.max(self.held_before) } else { self.held_before };
        let room = most.min(job.host.limit(job.reserved())).saturating_sub(job.reserved());
        let page = page_for(job, &self.donors, room).filter(|_| self.pages_to_add > 0);
        if let Some((size, class)) = page
            && let Grant::Granted(page) = job.add_page(size, class)?
        {
            self.pages_to_add -= 1;
            self.cursor = Some(Cursor::at_start_of(page, job.space));
        } else if self.stage == Stage::Packing {
            self.kept.push(self.donors.remove(0));
        } else {
            self.donors.pop();
        }
        Ok(())
    }
}

/// The size and class of a page within `room` for all the blocks of the next few donors, if it would
/// be smaller than they are.
fn page_for(job: &Job<'_>, donors: &[PageRow], room: u64) -> Option<(u64, Class)> {
    let (space, limits) = (&*job.space, &job.backing.limits);
    let room = job.backing.page_at_most(room);
    let (mut bytes, mut released, mut class) = (0u64, 0, Class::Small);
    for &donor in donors.iter().rev().take_while(|&&donor| space.page(donor).used() <= room) {
        let page = space.page(donor);
        let mut blocks = space.index.backward(page.last).filter(|(_, block)| !block.is_hole());
        let end = blocks.try_fold(bytes, |end, (_, block)| {
            end.checked_next_multiple_of(block.align())?
                .checked_add(block.size)
                .filter(|&end| end <= room)
        });
        let Some(end) = end else { break };
        (bytes, released) = (end, released + page.size);
        class = if page.class == Class::Small { class } else { Class::Large };
    }
    // A pool that holds anything keeps at least the smallest page.
    let least = limits.min_page_size.saturating_sub(job.reserved() - released);
    let size = job.backing.page_at_least(bytes.max(least)).min(room);
    (bytes > 0 && size + space.live / NEGLIGIBLE < released).then_some((size, class))
}
