//! The stable layout: nothing moves. A request that no hole fits tries the remedies of its size in turn.
//!
//! A driver call costs the same for a piece of any size, but a piece is mapped and released only whole.
//! So new memory is cut to fit the block that it is for ([`sizes`]), and a block that no hole fits is
//! stitched from idle pieces, unless the [`slack`] allows new ones.
//!
//! A stitched block's parts become holes again where they were. So where blocks lie depends only on
//! what is live, and a step that repeats finds the views that it made last time.

mod growth;
mod lasting;
mod recent;
mod sizes;
mod slack;
mod twins;

use alloc::vec::Vec;

use restow_storage::{Limits, StorageError, StorageRange};

use crate::backing::{Backing, Grant, Part, Tier, ViewKey, Window};
use crate::fit::{Fit, Reach};
use crate::job::Job;
use crate::plan::stitch::{Holes, Lacking};
use crate::space::{BlockRow, Class, Space};
use growth::{Growth, Reuse};
use lasting::LastingSizes;
use recent::RecentWindows;
use sizes::Sizes;
use slack::Slack;
use twins::Twins;

/// Views are kept up to this count, and up to this many times the pool's bytes. A step that needs
/// more than either maps some again each time.
const MOST_VIEWS: usize = 1024;
const MOST_VIEW_TIMES: u64 = 8;
/// Idle pieces are cut anew for a weight once the pool holds this fraction of its limit. Further from
/// the limit, the room that this keeps usable is not worth the driver's time.
const RECUT_FRACTION: u64 = 4;
/// A request offers the host this many idle pieces more than it needs gone, since work may still
/// touch some. Each offer costs a poll.
const SPARE_OFFERS: usize = 8;
/// A small block that would lie across the edge of a unit looks at about so many larger holes at most.
const SMALL_SEARCH_STEPS: u64 = 16;

/// A block, or `None` if a remedy did not help, or the host's failure.
type Outcome = Result<Option<BlockRow>, StorageError>;
type Remedy = fn(&mut Stable, &mut Job<'_>, Fit) -> Outcome;

const SMALL_REMEDIES: &[Remedy] =
    &[Stable::use_idle_large_memory, Stable::grow, Stable::release_and_grow];
const REMEDIES: &[Remedy] = &[
    Stable::take_any_hole,
    Stable::reuse_recent_window,
    Stable::reuse_view,
    Stable::grow_within_slack,
    Stable::stitch_roomy_holes,
    Stable::stitch_all_holes,
    Stable::release_and_grow,
];

/// With standard pieces, a pager takes the memory of idle ones, and a view would double its mappings.
const PAGED_REMEDIES: &[Remedy] = &[
    Stable::place_a_twin,
    Stable::take_any_hole,
    Stable::grow,
    Stable::take_a_twins_hole,
    Stable::stitch_all_holes,
    Stable::release_and_grow,
];

/// What came of cutting idle pieces anew for a block.
enum Recut {
    Placed(BlockRow),
    /// There are idle pieces, but work still touches them.
    AfterWork,
    NoHelp,
}

#[derive(Debug)]
pub(crate) struct Stable {
    sizes: Sizes,
    lasting: LastingSizes,
    /// `None` unless the pieces are standard.
    twins: Option<Twins>,
    recent: RecentWindows,
    pub(crate) slack: Slack,
}

impl Stable {
    pub(crate) fn new(limits: &Limits) -> Self {
        Self {
            sizes: Sizes::new(limits),
            lasting: LastingSizes::new(),
            twins: limits.standard_piece.map(|_| Twins::default()),
            recent: RecentWindows::default(),
            slack: Slack::new(),
        }
    }

    /// The largest block of the small class.
    pub(crate) fn small_size(limits: &Limits) -> u64 {
        Sizes::new(limits).small
    }

    /// A block in the hole that fits best. A block of a lasting size takes that hole only if it would
    /// keep little more than itself from going back to the driver.
    #[inline]
    pub(crate) fn take(
        &mut self,
        space: &mut Space,
        backing: &Backing,
        fit: Fit,
    ) -> Option<BlockRow> {
        let fit = self.sizes.rounded(fit);
        if fit.size <= self.sizes.small {
            return match self.lasting.was_freed(fit.size) {
                true => self.take_within_a_unit(space, fit),
                false => space.take_in(Class::Small, fit),
            };
        }
        let block = match &self.twins {
            None if self.lasting.has(fit.size) => self.take_own_pieces(space, backing, fit),
            Some(twins) if twins.has(fit.size) => space.take_in(Class::Aside, fit),
            _ => space.take_in(Class::Large, fit),
        };
        block.inspect(|_| self.note_made(fit.size))
    }

    #[inline]
    fn note_made(&mut self, size: u64) {
        self.lasting.note_made(size);
        if let Some(twins) = self.twins.as_mut().filter(|_| size > self.sizes.small) {
            twins.note_made(size);
        }
    }

    #[inline]
    pub(crate) fn free(&mut self, space: &mut Space, backing: &mut Backing, block: BlockRow) {
        let stitched = backing.views.range_of(block);
        let size = stitched.map_or(space.allocated(block).size, |range| range.size);
        self.lasting.note_freed(size);
        if let Some(twins) = self.twins.as_mut().filter(|_| size > self.sizes.small) {
            *twins = Twins::default();
        }
        space.free(block);
        if stitched.is_some() {
            backing.views.unstitch_if_vacated(space, block);
        }
    }

    pub(crate) fn reserve(&mut self, job: &mut Job<'_>, asked: Fit, reach: Reach) -> Outcome {
        let fit = self.sizes.rounded(asked);
        let tier = self.sizes.tier(fit.size);
        job.backing.open_span(job.space, job.host, tier)?;
        self.slack.settle(job);
        if tier != Tier::Small && self.sizes.standard.is_none() {
            match self.recut(job, fit)? {
                Recut::Placed(block) => {
                    self.note_made(fit.size);
                    return Ok(Some(block));
                }
                Recut::AfterWork if reach == Reach::Snug => return Ok(None),
                Recut::AfterWork | Recut::NoHelp => {}
            }
        }
        let remedies = match (tier, self.sizes.standard) {
            (Tier::Small, None) => SMALL_REMEDIES,
            (_, None) => REMEDIES,
            (Tier::Small, Some(_)) => &SMALL_REMEDIES[1..],
            (_, Some(_)) => PAGED_REMEDIES,
        };
        for remedy in remedies {
            if let Some(block) = remedy(self, job, fit)? {
                self.note_made(fit.size);
                return Ok(Some(block));
            }
        }
        if reach == Reach::Snug && self.idle_pieces(job, Class::Large).next().is_some() {
            return Ok(None);
        }
        // The last chances are a hole of the other class, and the size before it was rounded.
        match job.space.take_anywhere(asked) {
            None if tier != Tier::Small && asked != fit => self.stitch_all_holes(job, asked),
            block => Ok(block),
        }
    }

    /// Releases every idle piece and unused view, and forgets the peak.
    pub(crate) fn trim(&mut self, job: &mut Job<'_>) -> Result<(), StorageError> {
        job.space.restart_peak();
        self.slack.narrow();
        self.recent = RecentWindows::default();
        job.backing.views.release_down_to(0, 0, job.host);
        let release = |class| self.release_idle_pieces(job, class, u64::MAX).map(drop);
        Class::OPEN.into_iter().try_for_each(release)
    }

    /// A small block that comes and goes lies within one unit, as under PyTorch. One that lay across two
    /// and outlived its neighbours would keep both. Weights are packed tightly instead.
    #[inline]
    fn take_within_a_unit(&self, space: &mut Space, fit: Fit) -> Option<BlockRow> {
        // A hole of twice the size has room on one side of any edge, so the search soon ends.
        let mut least = fit.size;
        loop {
            let hole = space.index.find_aligned(Class::Small, least, fit.align)?;
            let free = space.block(hole);
            let start = self.sizes.start_within_a_unit(free.offset, fit);
            if start + fit.size <= free.end() {
                return Some(space.take_part(hole, start, fit.size));
            }
            least = (free.size + 1).max(least + fit.size / SMALL_SEARCH_STEPS);
        }
    }

    fn take_own_pieces(&self, space: &mut Space, backing: &Backing, fit: Fit) -> Option<BlockRow> {
        let hole = space.index.find_aligned(Class::Large, fit.size, fit.align)?;
        let free = space.range_of(space.block(hole));
        let own = StorageRange::new(free.page, self.sizes.start(free.offset, fit), fit.size);
        let is_snug = own.end() <= free.end()
            && backing.pieces_around(own).size < own.size + 2 * self.sizes.unit;
        is_snug.then(|| space.take_part(hole, own.offset, own.size))
    }

    /// Gives a block that [`take`](Self::take) kept from a hole new pieces, in exchange for idle ones.
    fn recut(&mut self, job: &mut Job<'_>, fit: Fit) -> Result<Recut, StorageError> {
        if job.space.index.find_aligned(Class::Large, fit.size, fit.align).is_none() {
            return Ok(Recut::NoHelp);
        }
        self.lasting.note_guess(fit.size);
        let is_near_limit = job.reserved() >= job.host.limit(job.reserved()) / RECUT_FRACTION;
        while is_near_limit && let Some(growth) = Growth::new(job, self.sizes, fit, Reuse::LastUnit)
        {
            if self.slack.allows(job, fit.size, growth.bytes())
                && let Some(block) = self.place_in(job, growth)?
            {
                return Ok(Recut::Placed(block));
            }
            if self.release_idle_pieces(job, Class::Large, fit.size)? == 0 {
                let has_idle = self.idle_pieces(job, Class::Large).next().is_some();
                return Ok(if has_idle { Recut::AfterWork } else { Recut::NoHelp });
            }
        }
        Ok(Recut::NoHelp)
    }

    fn take_any_hole(&mut self, job: &mut Job<'_>, fit: Fit) -> Outcome {
        Ok(job.space.take_in(Class::Large, fit))
    }

    fn place_a_twin(&mut self, job: &mut Job<'_>, fit: Fit) -> Outcome {
        if !self.twins.as_ref().is_some_and(|twins| twins.has(fit.size)) {
            return Ok(None);
        }
        if let Some(block) = job.space.take_in(Class::Aside, fit) {
            return Ok(Some(block));
        }
        job.backing.open_span(job.space, job.host, Tier::Twin)?;
        let growth = Growth::in_tier(job, self.sizes, (Tier::Twin, fit), Reuse::Holes);
        growth.map_or(Ok(None), |it| self.place_in(job, it))
    }

    fn take_a_twins_hole(&mut self, job: &mut Job<'_>, fit: Fit) -> Outcome {
        Ok(job.space.take_in(Class::Aside, fit))
    }

    fn reuse_recent_window(&mut self, job: &mut Job<'_>, fit: Fit) -> Outcome {
        let found = self.recent.find(job, fit);
        Ok(found
            .map(|(view, window)| job.backing.views.stitch(job.space, view, &window, fit.owner)))
    }

    fn reuse_view(&mut self, job: &mut Job<'_>, fit: Fit) -> Outcome {
        if job.backing.views.at_least(fit.size).next().is_none() {
            return Ok(None);
        }
        Ok(self.stitch_in_a_view(job, &self.roomy_holes(job), fit))
    }

    fn grow(&mut self, job: &mut Job<'_>, fit: Fit) -> Outcome {
        let is_within_a_unit = fit.size <= self.sizes.small && self.lasting.was_freed(fit.size);
        let reuse = if is_within_a_unit { Reuse::Nothing } else { Reuse::Holes };
        Growth::new(job, self.sizes, fit, reuse).map_or(Ok(None), |it| self.place_in(job, it))
    }

    fn grow_within_slack(&mut self, job: &mut Job<'_>, fit: Fit) -> Outcome {
        match Growth::new(job, self.sizes, fit, Reuse::Holes) {
            Some(growth) if self.slack.allows(job, fit.size, growth.bytes()) => {
                self.place_in(job, growth)
            }
            _ => Ok(None),
        }
    }

    /// Makes room under the host's limit, or among a span's addresses, by releasing idle pieces.
    fn release_and_grow(&mut self, job: &mut Job<'_>, fit: Fit) -> Outcome {
        let (class, bytes) = (job.space.class_of(fit.size), job.space.span(fit));
        let mut released = 0;
        for class in [Class::Aside, class.other(), class] {
            released += self.release_idle_pieces(job, class, bytes.saturating_sub(released))?;
        }
        if released == 0 { Ok(None) } else { self.grow(job, fit) }
    }

    /// Keeps the small span from growing much while large memory is idle. It releases a piece, which
    /// pays for the growth that follows. If work still touches those, a lasting block lies in one.
    fn use_idle_large_memory(&mut self, job: &mut Job<'_>, fit: Fit) -> Outcome {
        let slack = self.slack.least(job, job.space.peak);
        if job.backing.span(Tier::Small).is_none_or(|span| span.bytes <= slack)
            || self.slack.allows(job, fit.size, self.sizes.unit)
            || self.release_idle_pieces(job, Class::Large, 1)? > 0
            || !self.lasting.has(fit.size)
        {
            return Ok(None);
        }
        let hole = job.space.index.find(Class::Large, job.space.span(fit).max(self.sizes.unit));
        let keeps_little = |&hole: &BlockRow| {
            let free = job.space.range_of(job.space.block(hole));
            job.backing.pieces_around(StorageRange { size: fit.size, ..free }).size <= slack
        };
        Ok(hole.filter(keeps_little).map(|hole| job.space.take_from(hole, fit)))
    }

    fn stitch_roomy_holes(&mut self, job: &mut Job<'_>, fit: Fit) -> Outcome {
        self.stitch(job, fit, Self::roomy_holes)
    }

    fn stitch_all_holes(&mut self, job: &mut Job<'_>, fit: Fit) -> Outcome {
        let all_holes = |_: &Self, job: &Job<'_>| {
            let holes = Class::OPEN.map(|it| job.space.index.holes_by_size(it));
            Holes::of(job.space, holes.into_iter().flatten())
        };
        match self.stitch_in_a_view(job, &all_holes(self, job), fit) {
            None => self.stitch(job, fit, all_holes),
            block => Ok(block),
        }
    }

    /// Stitches a block in a new view, after growth for what the holes lack.
    fn stitch(
        &mut self,
        job: &mut Job<'_>,
        fit: Fit,
        holes: fn(&Self, &Job<'_>) -> Holes,
    ) -> Outcome {
        let may_start_anywhere = job.space.span(fit) == fit.size;
        let mut window = loop {
            let lacking = match holes(self, job).gather(job.backing, fit.size, may_start_anywhere) {
                Ok(window) => break window,
                Err(Lacking(bytes)) => bytes,
            };
            // A view is not worth the units at a block's two edges.
            if let Some(whole) = Growth::new(job, self.sizes, fit, Reuse::Holes)
                && whole.bytes() < lacking + 2 * self.sizes.unit
                && let Some(block) = self.place_in(job, whole)?
            {
                return Ok(Some(block));
            }
            if growth::add_anywhere(job, self.sizes, fit, lacking)? == Grant::Refused {
                return Ok(None);
            }
            if let Some(block) = job.space.take_in(Class::Large, fit) {
                return Ok(Some(block));
            }
        };
        let view = job.backing.add_view(job.host, &mut window)?.ok();
        if let Some(view) = view.filter(|_| self.recent.has_size(fit)) {
            self.slack.excuse(job, view);
        }
        let block = view.map(|view| self.take_window(job, fit, view, &window));
        let most_bytes = job.reserved().saturating_mul(MOST_VIEW_TIMES);
        job.backing.views.release_down_to(MOST_VIEWS, most_bytes, job.host);
        Ok(block)
    }

    /// Stitches a block in a view that is kept, which calls no driver.
    fn stitch_in_a_view(&mut self, job: &mut Job<'_>, holes: &Holes, fit: Fit) -> Option<BlockRow> {
        let (view, window) = holes.in_a_view(job.backing, fit)?;
        Some(self.take_window(job, fit, view, &window))
    }

    fn take_window(
        &mut self,
        job: &mut Job<'_>,
        fit: Fit,
        view: ViewKey,
        window: &Window,
    ) -> BlockRow {
        self.recent.add(job.space, fit, view, window);
        job.backing.views.stitch(job.space, view, window, fit.owner)
    }

    fn place_in(&self, job: &mut Job<'_>, growth: Growth) -> Outcome {
        growth.place(job, self.lasting.has(growth.fit.size))
    }

    /// The holes that are worth a mapping. Those of the small span count once they pass the slack.
    fn roomy_holes(&self, job: &Job<'_>) -> Holes {
        let idle = job.backing.span(Tier::Small).map_or(0, |span| job.space.page(span.page).free);
        let counts = idle > self.slack.least(job, job.space.peak);
        let small = self.holes_of_a_unit(job.space, Class::Small).take_while(|_| counts);
        Holes::of(job.space, self.holes_of_a_unit(job.space, Class::Large).chain(small))
    }

    /// The holes of a class that are large enough for a whole piece, the largest first.
    fn holes_of_a_unit(&self, space: &Space, class: Class) -> impl Iterator<Item = BlockRow> {
        let holes = space.index.holes_by_size(class);
        holes.take_while(|&hole| space.block(hole).size >= self.sizes.unit)
    }

    fn idle_pieces(&self, job: &Job<'_>, class: Class) -> impl Iterator<Item = Part> {
        let holes = self.holes_of_a_unit(job.space, class);
        holes.flat_map(|hole| job.backing.idle_pieces(job.space, hole))
    }

    /// Releases idle pieces of a class until `bytes` have gone back, and returns the bytes that did.
    fn release_idle_pieces(
        &self,
        job: &mut Job<'_>,
        class: Class,
        bytes: u64,
    ) -> Result<u64, StorageError> {
        let offers = {
            let mut idle = self.idle_pieces(job, class);
            let (mut offers, mut offered) = (Vec::new(), 0);
            while offered < bytes
                && let Some(piece) = idle.next()
            {
                offered += piece.range.size;
                offers.push(piece);
            }
            offers.extend(idle.take(SPARE_OFFERS));
            offers
        };
        job.backing.remove_pieces(job.space, job.host, offers, bytes)
    }
}
