//! Meets a budget that was lowered, by spilling and packing.

use restow_storage::Storage;

use crate::call::{Step, wait_for};
use crate::placing::room;
use crate::pool_kind::{Cap, PoolKind};
use crate::pooling::driver;
use crate::pooling::host::{Patience, Terms, lend};
use crate::records::Core;
use crate::swapping::Swapper;

/// Whether a lowered budget is still to be met.
#[derive(Debug, Default)]
pub(crate) struct Cut {
    /// Whether the next call with a queue should try.
    pub(crate) is_due: bool,
    /// The bytes that were bound or guarded when the last try failed, or else 0.
    fixed_at_failure: u64,
}

impl Cut {
    /// Call when a binding or a guard ends. A budget that could not be met is tried again only once fewer
    /// bytes are fixed than were then, since a try in vain sends away all that it can.
    pub(crate) fn note_unfixed<S: Storage>(&mut self, core: &Core<S>) {
        self.is_due |= core.tallies.fixed[Cap::Budget as usize] < self.fixed_at_failure;
    }

    /// Spills and packs until no more is reserved than the budget, as far as it can.
    pub(crate) fn meet<S: Storage>(&mut self, swapper: &mut Swapper<'_, '_, S>) -> Step {
        let over = |core: &Core<S>| {
            let account = core.pages.account(PoolKind::Device);
            account.reserved.saturating_sub(account.cap.unwrap_or(u64::MAX))
        };
        let room = room::figures(swapper.core, swapper.swap);
        if over(swapper.core) > 0 && room.used > room.limit {
            let victims =
                room::ask(swapper.core, |policy, status| policy.make_room(room, 0, status));
            room::send_away(swapper, &victims)?;
        }
        while over(swapper.core) > 0 {
            let Swapper { core, call, .. } = swapper;
            for kind in core.pools.kinds().filter(|kind| kind.cap() == Cap::Budget) {
                let (bytes, terms) = (over(core), Terms::moving(Patience::Wait));
                lend(core, call, kind, terms, |pool, host| pool.give_back(bytes, host))?;
                wait_for(core, &core.pages.retiring_stamps())?;
                driver::release_retired(core);
            }
            let bytes = over(core);
            let victims = room::ask(core, |policy, status| policy.choose_victims(bytes, status));
            if !room::send_away(swapper, &victims)? {
                break;
            }
        }
        let fixed = swapper.core.tallies.fixed[Cap::Budget as usize];
        self.fixed_at_failure = if over(swapper.core) > 0 { fixed } else { 0 };
        self.is_due = false;
        Ok(())
    }
}
