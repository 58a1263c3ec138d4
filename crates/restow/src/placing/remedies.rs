//! The one loop that places a request, and the table of remedies that it tries.
//!
//! The loop goes down the table until a remedy places the request. A remedy that frees memory, or lets
//! the request look further, sends the loop back to the top. One that must wait for the device ends the
//! attempt with [`Stop::Wait`](crate::call::Stop::Wait), and the whole call then starts again.

use restow_pools::{Layout, Pool};
use restow_storage::{Memory, Storage, StorageError};

use super::{room, trade, victims};
use crate::call::Step;
use crate::pool_kind::{Cap, PoolKind};
use crate::pooling::holes::{self, Order};
use crate::pooling::host::{self, Patience, Terms, lend};
use crate::pooling::{driver, headroom};
use crate::records::{Core, Placed, RESERVE, Stamps};
use crate::swapping::Swapper;

/// The pools of the two lifetimes may together hold this fraction over the peak. Past that, a pool that grows
/// first takes the other pool's idle memory.
const IDLE_FRACTION: u64 = 24;
/// A first try that does not block can itself make more work to wait for. So after this many restarts,
/// a request that may use the host blocks from the start.
const RESTARTS_WITHOUT_BLOCKING: u32 = 4;

/// What a remedy achieved.
enum Outcome {
    Placed(Placed),
    /// It freed memory, or let the request look further, so the earlier remedies may now succeed.
    TryAgain,
    NoHelp,
    /// No remedy can place the request.
    Hopeless,
}

impl Outcome {
    fn try_again_if(has_helped: bool) -> Step<Self> {
        Ok(if has_helped { Self::TryAgain } else { Self::NoHelp })
    }

    fn hopeless_unless(is_possible: bool) -> Step<Self> {
        Ok(if is_possible { Self::NoHelp } else { Self::Hopeless })
    }
}

/// What a block is wanted for, which decides the remedies that may be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A new allocation. It may use every remedy, and blocks from the start if its request says so.
    New { blocks: bool },
    /// An operand, for which its operation has made room by the figures already.
    Operand,
    /// An allocation that comes back after a sleep or a trade. Nothing is spilled for it.
    Return,
    /// An allocation that is fetched before it is needed, or a block with headroom. Nothing is parked or waited for.
    Ahead,
}

/// Places a request, or returns `None` if no remedy helps.
pub(crate) fn place<S: Storage>(
    swapper: &mut Swapper<S>,
    asked: Order,
    purpose: Purpose,
) -> Step<Option<Placed>> {
    let remedies = [
        Search::keep_room_to_swap,
        Search::wake_the_arenas,
        Search::spill_what_cannot_fit,
        Search::take_a_hole,
        Search::let_the_pool_grow_or_move,
        Search::give_up_headroom,
        Search::shrink_the_other_pools,
        Search::wait_for_pending_frees,
        Search::turn_to_the_other_lifetime,
        Search::pass_the_estimate,
        Search::agree_to_block,
        Search::spill_more,
        Search::trade_pages,
        Search::vacate_a_page,
        Search::use_the_room_to_swap,
    ];
    let (mut search, mut row) = (Search::new(swapper, asked, purpose), 0);
    while let Some(remedy) = remedies.get(row) {
        row = match remedy(&mut search)? {
            Outcome::Placed(placed) => return Ok(Some(placed)),
            Outcome::TryAgain => 0,
            Outcome::NoHelp => row + 1,
            Outcome::Hopeless => break,
        };
    }
    Ok(None)
}

/// Places a new allocation within the memory that is held, and spills nothing.
pub(crate) fn place_by_moves_alone<S: Storage>(
    Swapper { core, swap, call }: &mut Swapper<S>,
    order: Order,
) -> Step<Option<Placed>> {
    if !room::may_take_a_hole(core, swap, order.size()) {
        return Ok(None);
    }
    core.pages_forbidden += 1;
    let placed = holes::ask_pool(core, call, order, Terms::moving(Patience::Overlap));
    core.pages_forbidden -= 1;
    placed
}

/// Gives the arenas that sleep their memory back. Says whether there was room for all of them.
pub(crate) fn wake_arenas<S: Storage>(swapper: &mut Swapper<S>) -> Step<bool> {
    let Swapper { core, swap, call } = swapper;
    while let Some(arena) = swap.sleeping_arenas.last().filter(|_| core.pages_forbidden == 0) {
        if !arena.pieces.is_empty() {
            call.prepare_to_bind(core)?;
            match driver::grow_arena(core, arena.page, &arena.pieces) {
                Err(StorageError::OutOfMemory) => break,
                grown => grown?,
            }
        }
        core.pools.of(PoolKind::Device).unguard(arena.page);
        swap.sleeping_arenas.pop();
    }
    Ok(swap.sleeping_arenas.is_empty())
}

/// How far the search for one block has got.
struct Search<'s, 'a, 'q, S: Storage> {
    swapper: &'s mut Swapper<'a, 'q, S>,
    asked: Order,
    purpose: Purpose,
    /// The pool that is being tried: the one that was asked, or that of the other lifetime.
    pool: PoolKind,
    passes_estimate: bool,
    /// Whether the call may wait for the device.
    blocks: bool,
    /// Whether enough has been spilled for the request to fit by the figures.
    has_made_room: bool,
    /// Whether a trade has left a hole for the request.
    has_traded: bool,
    last_split: trade::LastSplit,
}

impl<'s, 'a, 'q, S: Storage> Search<'s, 'a, 'q, S> {
    fn new(swapper: &'s mut Swapper<'a, 'q, S>, asked: Order, purpose: Purpose) -> Self {
        let mut search = Self {
            swapper,
            asked,
            purpose,
            pool: asked.pool,
            passes_estimate: false,
            blocks: matches!(purpose, Purpose::New { blocks: true } | Purpose::Return),
            has_made_room: purpose == Purpose::Operand,
            has_traded: false,
            last_split: None,
        };
        search.blocks |= search.swapper.call.restarts >= RESTARTS_WITHOUT_BLOCKING
            && (search.may_spill() || search.may_trade());
        search
    }

    fn order(&self) -> Order {
        Order { pool: self.pool, ..self.asked }
    }

    fn terms(&self) -> Terms {
        let patience = if self.blocks { Patience::Wait } else { Patience::Overlap };
        Terms { passes_estimate: self.passes_estimate, ..Terms::moving(patience) }
    }

    fn may_spill(&self) -> bool {
        self.swapper.core.spills()
            && self.swapper.call.has_queue()
            && self.asked.pool.cap() == Cap::Budget
            && matches!(self.purpose, Purpose::New { .. } | Purpose::Operand)
    }

    fn may_trade(&self) -> bool {
        self.swapper.core.config.may_trade()
            && self.swapper.call.has_queue()
            && self.asked.pool.memory() == Memory::Device
            && self.purpose != Purpose::Ahead
            && self.swapper.core.could_fit(self.asked.pool, self.asked.size())
    }

    /// How many bytes may be spilled for this request, if the host is to keep its room to swap.
    fn spare_on_host(&self, keeps_page: bool) -> u64 {
        let core = &*self.swapper.core;
        let is_new = matches!(self.purpose, Purpose::New { .. });
        room::spare_on_host(
            core,
            if is_new { core.padded(self.asked.size()) } else { 0 },
            keeps_page,
        )
    }

    /// Refuses a new allocation after which the host would be too full to swap any other.
    fn keep_room_to_swap(&mut self) -> Step<Outcome> {
        let is_new = matches!(self.purpose, Purpose::New { .. });
        let applies = is_new && self.swapper.core.spills() && self.asked.pool.cap() == Cap::Budget;
        Outcome::hopeless_unless(!applies || room::admits(self.swapper, self.asked.size(), 0))
    }

    /// The holes of a sleeping arena come before any new arena.
    fn wake_the_arenas(&mut self) -> Step<Outcome> {
        if self.pool == PoolKind::Device {
            wake_arenas(self.swapper)?;
        }
        Ok(Outcome::NoHelp)
    }

    fn spill_what_cannot_fit(&mut self) -> Step<Outcome> {
        let is_due = self.may_spill() && !core::mem::replace(&mut self.has_made_room, true);
        let bytes = self.swapper.core.padded(self.asked.size());
        Outcome::hopeless_unless(
            !is_due || victims::make_room(self.swapper, bytes, self.spare_on_host(true))?,
        )
    }

    fn take_a_hole(&mut self) -> Step<Outcome> {
        let (order, Swapper { core, call, .. }) = (self.order(), &mut *self.swapper);
        host::maintain(core, call, order.pool)?;
        Ok(holes::take(core, order, Pool::reserve_at_once)?
            .map_or(Outcome::NoHelp, Outcome::Placed))
    }

    /// Each pool keeps the memory that its own peak took. So before a pool grows, the pool of the other
    /// lifetime gives up its idle memory, and together they stay near the peak of all live bytes.
    fn let_the_pool_grow_or_move(&mut self) -> Step<Outcome> {
        let (order, terms) = (self.order(), self.terms());
        let Swapper { core, call, .. } = self.swapper;
        if let Some((sibling, bytes)) = idle_in_sibling(core, order) {
            lend(core, call, sibling, terms, |pool, host| pool.give_back(bytes, host))?;
        }
        Ok(holes::ask_pool(core, call, order, terms)?.map_or(Outcome::NoHelp, Outcome::Placed))
    }

    fn give_up_headroom(&mut self) -> Step<Outcome> {
        let is_needed = self.purpose != Purpose::Ahead && self.asked.pool.cap() == Cap::Budget;
        Outcome::try_again_if(is_needed && headroom::give_up(self.swapper.core))
    }

    /// Releases the empty pages of the other pools. If they have none, packs them.
    fn shrink_the_other_pools(&mut self) -> Step<Outcome> {
        let (own, size, terms) = (self.pool, self.asked.size(), self.terms());
        let Swapper { core, call, .. } = self.swapper;
        // While a capture forbids new pages, a page that is given up could not be had back.
        let (is_frozen, spills) = (core.pages_forbidden > 0, core.spills());
        let is_kept = |kind: PoolKind| match kind {
            // Pages for spilling are slow to get, and about to be needed.
            PoolKind::Host => spills,
            _ => is_frozen && kind.memory() == Memory::Device,
        };
        if is_kept(own) {
            return Ok(Outcome::NoHelp);
        }
        let gives = |kind: &PoolKind| *kind != own && !is_kept(*kind);
        let held = |core: &Core<S>| -> u64 {
            let others = core.pools.all().filter(|(kind, _)| gives(kind));
            others.map(|(_, pool)| pool.reserved_bytes()).sum()
        };
        let before = held(core);
        // Whatever their cap: the refusal may have been the driver's, whose heap they can share.
        for kind in core.pools.kinds().filter(gives) {
            host::trim(core, call, kind, terms)?;
        }
        let may_pack = call.has_queue() && own.cap() == Cap::Budget && core.could_fit(own, size);
        if held(core) == before && may_pack {
            // Rounding to a page or a bucket may need some more than the request.
            let wanted = size.saturating_mul(2).saturating_add(core.storage.limits().min_page_size);
            for kind in core.pools.kinds().filter(|kind| gives(kind) && kind.cap() == Cap::Budget) {
                lend(core, call, kind, terms, |pool, host| pool.give_back(wanted, host))?;
            }
        }
        Outcome::try_again_if(held(core) < before)
    }

    fn wait_for_pending_frees(&mut self) -> Step<Outcome> {
        if self.blocks {
            let Swapper { core, call, .. } = self.swapper;
            let freed = core.pending_frees(self.pool);
            let freed = freed.iter().map(|(_, it)| it).filter(|it| !core.streams.any_open(it));
            call.wait_if_patient(core, &Stamps::after(freed))?;
        }
        Ok(Outcome::NoHelp)
    }

    /// Lifetimes are kept apart only by choice.
    fn turn_to_the_other_lifetime(&mut self) -> Step<Outcome> {
        let pools = &self.swapper.core.pools;
        let fits = |kind| pools.get(kind).is_some_and(|pool| self.asked.size() <= pool.max_size());
        let other = self.asked.pool.sibling().filter(|&kind| kind != self.pool && fits(kind));
        self.pool = other.unwrap_or(self.asked.pool);
        Outcome::try_again_if(other.is_some())
    }

    /// A budget may allow more than the driver estimates to be free.
    fn pass_the_estimate(&mut self) -> Step<Outcome> {
        let (core, pool) = (&self.swapper.core, self.asked.pool);
        let account = core.pages.account(pool);
        self.passes_estimate = !self.passes_estimate
            && account.cap.is_some()
            && core.estimate_for(pool) < account.room();
        Outcome::try_again_if(self.passes_estimate)
    }

    /// Waiting for the device is far cheaper than a trip to the host.
    fn agree_to_block(&mut self) -> Step<Outcome> {
        let agrees = !self.blocks && (self.may_spill() || self.may_trade());
        self.blocks |= agrees;
        Outcome::try_again_if(agrees)
    }

    /// The request fits by the figures, but the free bytes cannot be joined, or the driver has refused.
    fn spill_more(&mut self) -> Step<Outcome> {
        if !self.may_spill() {
            return Ok(Outcome::NoHelp);
        }
        room::note_idle_page_ends(self.swapper, self.asked.size());
        let most = self.spare_on_host(true);
        let has_spilled = victims::make_more_room(self.swapper, self.asked.size(), most)?;
        self.try_again_after(has_spilled)
    }

    /// The host has only its room to swap left, and no trade gains anything.
    fn vacate_a_page(&mut self) -> Step<Outcome> {
        let core = &*self.swapper.core;
        let applies = self.may_spill() && core.config.layout == Layout::Compact;
        let has_spilled = applies
            && self.swapper.call.host_is_full
            && trade::vacate(self.swapper, self.asked, &mut self.last_split)?;
        self.try_again_after(has_spilled)
    }

    /// Pins may keep every page from being vacated. An operand then uses the room to swap as it can, since
    /// its fetch gives that room back.
    fn use_the_room_to_swap(&mut self) -> Step<Outcome> {
        let is_operand = self.purpose == Purpose::Operand;
        let most = if is_operand { u64::MAX } else { self.spare_on_host(false) };
        let applies = self.may_spill() && self.swapper.call.host_is_full;
        let has_spilled =
            applies && victims::make_more_room(self.swapper, self.asked.size(), most)?;
        self.try_again_after(has_spilled)
    }

    fn try_again_after(&mut self, has_spilled: bool) -> Step<Outcome> {
        if has_spilled && self.swapper.core.config.layout == Layout::Compact {
            // Small pages waste their tails. Those that are now empty make way for one large page.
            let (terms, Swapper { core, call, .. }) = (self.terms(), &mut *self.swapper);
            lend(core, call, self.pool, terms, |pool, host| pool.trim(host))?;
        }
        Outcome::try_again_if(has_spilled)
    }

    fn trade_pages(&mut self) -> Step<Outcome> {
        if self.has_traded || !self.may_trade() {
            return Ok(Outcome::NoHelp);
        }
        let gain = trade::trade(self.swapper, self.asked)?;
        self.has_traded = gain == trade::Gain::Hole;
        Outcome::try_again_if(gain != trade::Gain::None)
    }
}

/// The pool of the other lifetime, and how many of its idle bytes it should give up before `order` grows its own.
fn idle_in_sibling<S: Storage>(core: &Core<S>, order: Order) -> Option<(PoolKind, u64)> {
    let idle = |kind| core.pools.idle_bytes(kind);
    let may_shrink = core.config.layout == Layout::Compact && core.recordings == 0;
    let sibling = order.pool.sibling().filter(|_| may_shrink)?;
    let live = core.tallies.live();
    let peak = live.peak.max(live.bytes + order.size());
    let allowed = (peak / IDLE_FRACTION).max(RESERVE);
    let reserved = core.pages.account(order.pool).reserved + order.size();
    let bytes = reserved.saturating_sub(peak + allowed).min(idle(sibling).saturating_sub(allowed));
    (bytes > 0 && idle(order.pool) < order.size() + allowed).then_some((sibling, bytes))
}
