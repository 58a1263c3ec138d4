//! A request that no hole fits: how it goes through the [remedies](super::remedies), and the steps
//! that they share.

use restow_storage::StorageError;

use super::bounds::Bounds;
use super::page_size::{PageSize, smallest_page};
use super::tuning::{OVERSHOOT_SHARE, PAGE_SHARE, WALKED_BLOCKS, WALKING_SHARE, share};
use crate::backing::{Extension, Grant};
use crate::fit::{Fit, Reach};
use crate::host::Moves;
use crate::job::{Job, Work};
use crate::plan::repack::{Executed, Goal, repack};
use crate::space::{BlockRow, Class, Cut};

/// One thing to try, and what the request must allow for that.
#[derive(Debug)]
pub(super) struct Remedy(pub(super) Needs, pub(super) fn(&mut Miss<'_, '_>) -> Tried);

/// Each needs all that the one before it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Needs {
    Nothing,
    /// The live bytes and the request fit the limit.
    Slack,
    /// The request has [`Reach::Limit`].
    Limit,
    /// The host moves at once.
    Moves,
}

pub(super) enum Outcome {
    Placed(BlockRow),
    NoHelp,
    /// The host refused this many more bytes, though they were within its limit.
    Refused(u64),
}

pub(super) type Tried = Result<Outcome, StorageError>;

/// A request that no hole fits.
pub(super) struct Miss<'j, 'a> {
    pub(super) job: &'j mut Job<'a>,
    pub(super) fit: Fit,
    pub(super) reach: Reach,
    pub(super) bounds: Bounds,
    pub(super) page: PageSize,
    /// The work that it may do where growing is the alternative.
    pub(super) by_choice: Work,
    /// The bytes freed since the miss before it.
    pub(super) freed: u64,
}

impl Miss<'_, '_> {
    /// Tries each remedy in turn. If none helps, gives back what they grew.
    pub(super) fn place(&mut self, remedies: &[Remedy]) -> Result<Option<BlockRow>, StorageError> {
        let (held, mut shortfall) = (self.bounds.held, 0);
        let mut to_try = remedies.iter();
        while let Some(Remedy(needs, remedy)) = to_try.next() {
            self.job.most = self.by_choice;
            match if *needs <= self.allowed() { remedy(self)? } else { Outcome::NoHelp } {
                Outcome::Placed(block) => {
                    self.reopen_page_of(block);
                    return Ok(Some(block));
                }
                Outcome::NoHelp => {}
                // The driver has less than it said. Guess how much less, doubling until it agrees.
                Outcome::Refused(bytes) => {
                    shortfall = (2 * shortfall).max(bytes.div_ceil(16));
                    let refused = self.bounds.limit.min(self.job.reserved() + bytes);
                    self.bounds.limit = refused.saturating_sub(shortfall);
                    to_try = remedies.iter();
                }
            }
        }
        self.job.release_towards(held)?;
        if self.job.reserved() > held {
            self.job.release_scratch();
        }
        Ok(None)
    }

    pub(super) fn allowed(&self) -> Needs {
        if self.job.space.live + self.fit.size > self.bounds.limit.max(self.job.reserved()) {
            Needs::Nothing
        } else if self.reach == Reach::Slack {
            Needs::Slack
        } else if self.job.host.moves() != Moves::Now {
            Needs::Limit
        } else {
            Needs::Moves
        }
    }

    /// Whether the ceiling has no room for one more of the smallest pages.
    pub(super) fn is_cramped(&self) -> bool {
        self.room_under(self.ceiling()) < smallest_page(self.job.backing, &self.bounds)
    }

    /// Whether the pool is small enough, or the request large enough, to visit every block for it.
    pub(super) fn may_walk_the_pool(&self) -> bool {
        let space = &*self.job.space;
        space.index.block_count() <= WALKED_BLOCKS
            || self.fit.size >= share(space.live, WALKING_SHARE)
    }

    pub(super) fn ceiling(&self) -> u64 {
        self.bounds.ceiling(self.job.backing)
    }

    pub(super) fn top(&self) -> u64 {
        self.bounds.top(self.job.backing)
    }

    pub(super) fn usable(&self) -> u64 {
        self.bounds.usable(self.job.backing)
    }

    pub(super) fn room_under(&self, bytes: u64) -> u64 {
        bytes.saturating_sub(self.job.reserved())
    }

    /// What the pool would hold with `bytes` more, and a little beyond if the limit is not near.
    pub(super) fn overshoot(&self, bytes: u64) -> u64 {
        let least = self.job.reserved() + bytes;
        let beyond = share(self.bounds.slack.min(self.bounds.peak), OVERSHOOT_SHARE)
            .min(self.usable().saturating_sub(least) / 4);
        (least + beyond).min(self.usable())
    }

    /// The smallest page that holds the request.
    pub(super) fn tight_page(&self) -> u64 {
        self.job.backing.page_at_least(self.fit.size)
    }

    pub(super) fn extension(&self) -> Option<Extension> {
        self.job.backing.extension_for(self.job.space, self.fit)
    }

    pub(super) fn take_any_hole(&mut self) -> Outcome {
        self.job.space.take_anywhere(self.fit).map_or(Outcome::NoHelp, Outcome::Placed)
    }

    /// Runs the thorough planner, and places the request in the hole or the room that it makes.
    pub(super) fn repack_and_place(
        &mut self,
        ceiling: u64,
        on_the_way: u64,
        least_page: u64,
        least_release: u64,
    ) -> Tried {
        if self.job.left().visits == 0 {
            return Ok(Outcome::NoHelp);
        }
        let (page, hole) = (self.page, self.job.space.span(self.fit));
        let growth = self.extension().map_or(least_page, |extension| extension.least);
        let goal = Goal {
            hole,
            growth,
            ceiling,
            on_the_way,
            least_release,
            granule: page.granule,
            page_for: &|bytes| page.rounded(bytes),
        };
        match repack(self.job, &goal)? {
            Executed::Wholly => {}
            Executed::Stopped => return Ok(Outcome::NoHelp),
            Executed::Refused(bytes) => return Ok(Outcome::Refused(bytes)),
        }
        if let Outcome::Placed(block) = self.take_any_hole() {
            return Ok(Outcome::Placed(block));
        }
        // Since the driver is called anyway, small empty pages are merged into the new one.
        self.job.release_pages_towards(ceiling.saturating_sub(share(self.bounds.peak, PAGE_SHARE)));
        self.grow_and_place(ceiling, least_page)
    }

    pub(super) fn grow_and_place(&mut self, ceiling: u64, least_page: u64) -> Tried {
        match self.extend_and_place(ceiling)? {
            Outcome::NoHelp => self.add_page(ceiling, least_page),
            outcome => Ok(outcome),
        }
    }

    /// Places the request in a new page of at least `least` bytes, after which the pool holds at most
    /// `ceiling`.
    pub(super) fn add_page(&mut self, ceiling: u64, least: u64) -> Tried {
        let (fit, tight) = (self.fit, self.tight_page());
        let size = self.job.backing.page_at_most(self.page.within(self.room_under(ceiling)));
        if size < least.max(tight) || self.extension().is_some() {
            return Ok(Outcome::NoHelp);
        }
        let (size, class) =
            if self.page.is_alone { (tight, Class::Closed) } else { (size, self.page.class) };
        if let Some(block) = self.job.take_new_page(size, class, fit)? {
            self.job.space.set_cut(self.job.space.block(block).page, self.page.cut);
            return Ok(Outcome::Placed(block));
        }
        let block = if size > tight { self.job.take_new_page(tight, class, fit)? } else { None };
        Ok(block.map_or(Outcome::Refused(tight), Outcome::Placed))
    }

    /// Places the request at the end of an arena, after which the pool holds at most `ceiling`.
    pub(super) fn extend_and_place(&mut self, ceiling: u64) -> Tried {
        let room = self.room_under(ceiling);
        let Some(extension) = self.extension().filter(|extension| extension.least <= room) else {
            return Ok(Outcome::NoHelp);
        };
        // A sparse bind costs about 1 ms, so grow by the slack too, and bind less often.
        let extra =
            self.bounds.slack.min(self.bounds.least_slack + share(self.bounds.peak, PAGE_SHARE));
        let roomy = self.job.backing.even_growth(
            extension,
            extension.least,
            room.min(extension.least + extra),
        );
        let mut outcome = self.extend(extension, roomy)?;
        if let (Outcome::Refused(_), Some(tight)) = (&outcome, self.extension())
            && tight.least < roomy
        {
            outcome = self.extend(tight, tight.least)?;
        }
        Ok(outcome)
    }

    /// Adds `bytes` to an arena, and places the request if it then fits there.
    pub(super) fn extend(&mut self, extension: Extension, bytes: u64) -> Tried {
        let Job { space, backing, host, .. } = &mut *self.job;
        if bytes == 0 {
            return Ok(self.take_any_hole());
        }
        Ok(match backing.extend(space, &mut **host, extension, bytes, self.bounds.limit)? {
            Grant::Granted(page) if bytes >= extension.least => {
                Outcome::Placed(space.take_from(space.page(page).last, self.fit))
            }
            // If it was a new arena that the host refused, a whole page may still be had.
            Grant::Refused if backing.extension_for(space, self.fit).is_some() => {
                Outcome::Refused(bytes)
            }
            _ => Outcome::NoHelp,
        })
    }

    /// An outgrown page that a request of another kind needs is an ordinary page from then on.
    fn reopen_page_of(&mut self, block: BlockRow) {
        let (space, is_growing) = (&mut *self.job.space, matches!(self.page.cut, Cut::Slots(_)));
        let page = space.block(block).page;
        if space.page(page).class == Class::Aside && !is_growing {
            space.set_class(page, Class::Large);
            space.set_cut(page, Cut::Unknown);
        }
    }
}
