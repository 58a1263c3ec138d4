//! The compact policy: it moves blocks rather than hold more than a slack over the peak of live bytes.
//!
//! | file | says |
//! |---|---|
//! | [`remedies`] | what is tried when no hole fits, in order. Start there |
//! | [`tuning`] | every constant, and why it is there |
//! | [`bounds`], [`page_size`] | how much the pool may hold, and how large a page is |
//! | [`credit`] | how much may be moved |
//! | [`growth`] | how blocks that keep growing are placed |
//!
//! This file keeps the peak, and gives memory back.

mod bounds;
mod credit;
mod growth;
mod miss;
mod page_size;
mod remedies;
mod tuning;

use alloc::boxed::Box;
use alloc::vec::Vec;

use restow_relocation::PassLimits;
use restow_storage::StorageError;

use crate::backing::Shrunk;
use crate::fit::{Fit, Reach};
use crate::host::Moves;
use crate::job::{Job, Work};
use crate::pass::{Allowance, Progress};
use crate::plan::cursor::NEGLIGIBLE;
use crate::plan::retreat::retreat;
use crate::plan::slide::pack_every_page;
use crate::plan::sweep::{Aim, Sweep};
use crate::space::{BlockRow, Class, Space};
use bounds::Bounds;
use credit::Credit;
use miss::{Miss, Remedy};
use page_size::PageSize;
use remedies::{ON_ARENAS, ON_PAGES};
use tuning::{
    AGEING_INTERVAL, AGEING_MARGIN, AGEING_PASS_BYTES, AGEING_PASS_MOVES, ARENA_SLACK, PAGE_SLACK,
    STRETCH, WORKING_SHARE, share,
};

#[derive(Debug)]
pub(crate) struct Compact {
    remedies: &'static [Remedy],
    pub(crate) slack: f64,
    working_share: f64,
    /// The peak of live bytes since the last cleanup, before the present stretch.
    older_peak: u64,
    /// The peak of live bytes in the stretch before the present one.
    previous_peak: u64,
    /// The highest peak of all that have been forgotten.
    forgotten_peak: u64,
    stretch_end: u64,
    credit: Credit,
    /// The sizes of all blocks that were freed before the last miss. It wraps.
    freed_by_last_miss: u64,
    /// The last request, if it is to be made again, and the count of allocations before it.
    interrupted: Option<Box<(Request, u64)>>,
    /// What a finished cleanup still has to shrink to, once its copies are done.
    shrink_to: Option<u64>,
    /// Whether the ceiling had no room for a small page at the last miss.
    is_cramped: bool,
    /// The sweep of the explicit cleanup that is under way, and the one that ageing began.
    cleanup: Option<Box<Sweep>>,
    ageing: Option<Box<Sweep>>,
}

/// What a [`Miss`] keeps when it has to start again: the pages that showed what it needs may be gone.
#[derive(Clone, Copy, Debug)]
struct Request {
    size: u64,
    bounds: Bounds,
    page: PageSize,
    by_choice: Work,
    freed: u64,
}

impl Compact {
    pub(crate) fn on_pages() -> Self {
        Self::new(ON_PAGES, PAGE_SLACK, WORKING_SHARE)
    }

    pub(crate) fn on_arenas() -> Self {
        Self::new(ON_ARENAS, ARENA_SLACK, 0.0)
    }

    fn new(remedies: &'static [Remedy], slack: f64, working_share: f64) -> Self {
        Self {
            remedies,
            slack,
            working_share,
            older_peak: 0,
            previous_peak: 0,
            forgotten_peak: 0,
            stretch_end: STRETCH,
            credit: Credit::default(),
            freed_by_last_miss: 0,
            interrupted: None,
            shrink_to: None,
            is_cramped: false,
            cleanup: None,
            ageing: None,
        }
    }

    /// The peak of live bytes since the last cleanup, unless that is long past.
    #[inline]
    pub(crate) fn peak(&self, space: &Space) -> u64 {
        self.older_peak.max(space.peak)
    }

    /// A small block enters a large page only while there is no room for a small page.
    pub(crate) fn take(&self, space: &mut Space, fit: Fit) -> Option<BlockRow> {
        let class = space.class_of(fit.size);
        space.take_in(class, fit).or_else(|| {
            (class == Class::Large || self.is_cramped).then(|| space.take_in(class.other(), fit))?
        })
    }

    pub(crate) fn reserve(
        &mut self,
        job: &mut Job<'_>,
        fit: Fit,
        reach: Reach,
    ) -> Result<Option<BlockRow>, StorageError> {
        self.shrink_to = None;
        self.credit.earn(job.space.traffic);
        let (allocations, got_before) = (job.space.traffic.allocations, job.backing.got);
        let limit = job.host.limit(job.reserved());
        let request = match self.interrupted.take().map(|it| *it) {
            Some((request, at)) if at == allocations && request.size == fit.size => request,
            _ => self.new_request(job, fit, limit),
        };
        let Request { bounds, page, by_choice, freed, .. } = request;
        let mut miss =
            Miss { job, fit, reach, bounds: Bounds { limit, ..bounds }, page, by_choice, freed };
        let placed = miss.place(self.remedies);
        self.is_cramped = miss.is_cramped();
        let Miss { bounds, page, .. } = miss;
        self.credit.spend(job.done, job.backing.got.wrapping_sub(got_before));
        if placed == Err(StorageError::WouldBlock) || (placed == Ok(None) && reach == Reach::Slack)
        {
            job.most = by_choice;
            self.interrupted = Some(Box::new((
                Request { bounds, page, by_choice: job.left(), ..request },
                allocations,
            )));
        }
        placed
    }

    fn new_request(&mut self, job: &Job<'_>, fit: Fit, limit: u64) -> Request {
        let peak = self.peak(job.space).max(job.space.live + fit.size);
        let slack = self.slack * self.credit.widening(peak, fit.size);
        let bounds = Bounds::new(job.backing, peak, slack, self.working_share, limit);
        let total = job.space.traffic.bytes.wrapping_sub(job.space.live);
        Request {
            size: fit.size,
            bounds,
            page: PageSize::for_request(job, &bounds, fit),
            by_choice: self.credit.for_request(fit),
            freed: total.wrapping_sub(core::mem::replace(&mut self.freed_by_last_miss, total)),
        }
    }

    /// A peak and its usual slack.
    fn aim(&self, job: &Job<'_>, peak: u64) -> u64 {
        Bounds::new(job.backing, peak, self.slack, self.working_share, u64::MAX).aim()
    }

    fn forget_peak(&mut self, space: &mut Space) {
        self.forgotten_peak = self.forgotten_peak.max(self.peak(space));
        (self.older_peak, self.previous_peak) = (0, 0);
        space.restart_peak();
    }

    /// Tries to hold `bytes` less with few moves, and returns the blocks that are still in the way. The
    /// peak is forgotten, or the next page would take the bytes back.
    pub(crate) fn retreat(
        &mut self,
        job: &mut Job<'_>,
        bytes: u64,
    ) -> Result<Vec<BlockRow>, StorageError> {
        self.forget_peak(job.space);
        retreat(job, job.reserved().saturating_sub(bytes))
    }

    /// Tries to hold `bytes` less, and packs the whole pool if a retreat leaves blocks in the way.
    pub(crate) fn give_back(&mut self, job: &mut Job<'_>, bytes: u64) -> Result<(), StorageError> {
        let target = job.reserved().saturating_sub(bytes);
        if !self.retreat(job, bytes)?.is_empty() {
            let aim = Aim { target, ceiling: u64::MAX, is_whole: true };
            Sweep::new(job, aim).pass(job, &mut Allowance::unlimited())?;
        }
        Ok(())
    }

    pub(crate) fn consolidate(job: &mut Job<'_>) -> Result<(), StorageError> {
        if job.host.moves() == Moves::Now { pack_every_page(job, NEGLIGIBLE) } else { Ok(()) }
    }

    pub(crate) fn cleanup(
        &mut self,
        job: &mut Job<'_>,
        allowance: &mut Allowance,
    ) -> Result<Progress, StorageError> {
        // A pass with no limit does the whole job, so what limited ones went past is looked at again.
        let is_whole = !allowance.is_limited() && job.host.moves() == Moves::Now;
        let begun = self.cleanup.take().filter(|sweep| sweep.aim.is_whole || !is_whole);
        self.forget_peak(job.space);
        let sweep = begun.unwrap_or_else(|| {
            // A page that was pinned through an earlier cleanup can be left only by holding more for a
            // moment, so this goes by the peak that the page was made for.
            let ceiling = self.aim(job, self.forgotten_peak);
            Box::new(Sweep::new(job, Aim { target: 0, ceiling, is_whole }))
        });
        self.ageing = None;
        self.credit.forget_driver_bytes();
        let progress = self.cleanup.insert(sweep).pass(job, allowance);
        if progress == Ok(Progress::Finished) {
            (self.cleanup, self.shrink_to) = (None, Some(0));
            self.finish_shrinking(job)?;
        } else if is_whole
            && progress.as_ref().is_err_and(|error| *error != StorageError::WouldBlock)
        {
            // Much may have changed by the time that it is tried again.
            self.cleanup = None;
        }
        progress
    }

    /// Whether memory is waiting to go back, so that maintenance is due.
    pub(crate) fn is_shrinking(&self) -> bool {
        self.shrink_to.is_some()
    }

    fn finish_shrinking(&mut self, job: &mut Job<'_>) -> Result<(), StorageError> {
        if let Some(target) = self.shrink_to
            && job.release_towards(target)? == Shrunk::Fully
        {
            self.shrink_to = None;
        }
        Ok(())
    }

    /// Gives back what the last two stretches did not need, a small pass at a time. Returns the count
    /// of allocations at which it next has work.
    pub(crate) fn maintain(&mut self, job: &mut Job<'_>) -> Result<u64, StorageError> {
        let now = job.space.traffic.allocations;
        if now >= self.stretch_end {
            self.stretch_end = now + STRETCH;
            self.end_stretch(job);
        }
        if let Some(sweep) = &mut self.ageing {
            let limits = PassLimits::bytes(AGEING_PASS_BYTES).moves(AGEING_PASS_MOVES);
            if sweep.pass(job, &mut Allowance::new(limits))? == Progress::Unfinished {
                return Ok(now + AGEING_INTERVAL);
            }
            self.shrink_to = self.ageing.take().map(|sweep| sweep.aim.target);
        }
        self.finish_shrinking(job)?;
        Ok(if self.is_shrinking() { now } else { self.stretch_end })
    }

    fn end_stretch(&mut self, job: &mut Job<'_>) {
        self.older_peak = self.peak(job.space);
        let last = job.space.restart_peak();
        let peak = core::mem::replace(&mut self.previous_peak, last).max(last);
        let target = self.aim(job, peak);
        if job.reserved() > target.saturating_add(share(target, AGEING_MARGIN))
            && self.ageing.is_none()
        {
            self.older_peak = peak;
            self.credit.forget_driver_bytes();
            self.ageing = Some(Box::new(Sweep::new(
                job,
                Aim { target, ceiling: job.reserved(), is_whole: false },
            )));
        }
    }
}
