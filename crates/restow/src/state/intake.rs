//! Acts on the notices that dropped handles, bindings and tickets have posted. It never calls the driver.

use core::hint::select_unpredictable;

use restow_handle::{Inbox, Notice};
use restow_residency::Key;
use restow_storage::{PageId, Storage};

use super::{Loan, State};
use crate::marks::WHOLE;
use crate::pooling::moves;
use crate::pooling::views::{Lending, tell_lent};
use crate::records::{Core, Ordering, Placed, Record, Role, Slot, StreamId, Tally, flag};
use crate::{Event, PoolKind, Request};

/// With this many live allocations the manager's tables outgrow a processor core's own cache.
const MANY_ALLOCATIONS: u64 = 8192;
/// How many requests may then go by between two intakes, and so how many cache misses overlap.
const BATCH: usize = 32;

/// Whether `request` may take a hole while some drops have yet to be taken in. It may only among many
/// allocations, and only if no figure and no event could show the delay.
#[inline]
fn may_overtake_drops<S: Storage>(state: &State<S>, request: &Request<'_>) -> bool {
    let Core { tallies, pools, events, .. } = &state.core;
    let is_below_peak = |tally: &Tally| request.size < tally.peak - tally.bytes;
    tallies.live().count >= MANY_ALLOCATIONS
        && request.is_plain()
        && [tallies.live(), &tallies.by_pool[PoolKind::Device as usize]].map(is_below_peak)
            == [true; 2]
        && request.size < pools.device().below_peak()
        && events.0.is_none()
        && state.scopes.is_empty()
}

/// Whether `request` may skip the intake. Among many allocations each drop costs several cache misses,
/// which are far cheaper in a batch.
#[inline]
pub(crate) fn may_put_off<S: Storage>(state: &mut State<S>, request: &Request<'_>) -> bool {
    may_overtake_drops(state, request) && {
        state.put_off += 1;
        state.put_off < BATCH
    }
}

/// Acts on every drop since the last call.
#[inline(always)]
pub(crate) fn take_in<S: Storage>(state: &mut State<S>, inbox: &Inbox) {
    state.put_off = 0;
    while inbox.has_notices() && take_in_a_lot(state, inbox) {}
}

/// Acts on the drops that `request` must not overtake, and on at least one lot of them. Says whether any
/// are left. So a request that a hole fits does not pay for all the frees of a large model.
#[inline(always)]
pub(crate) fn take_in_for<S: Storage>(
    state: &mut State<S>,
    inbox: &Inbox,
    request: &Request<'_>,
) -> bool {
    state.put_off = 0;
    while inbox.has_notices() && take_in_a_lot(state, inbox) {
        if may_overtake_drops(state, request) {
            return true;
        }
    }
    false
}

/// Acts on the oldest lot of notices, and says whether another follows.
#[inline(never)]
fn take_in_a_lot<S: Storage>(state: &mut State<S>, inbox: &Inbox) -> bool {
    let State { core, notices, .. } = state;
    let has_more = inbox.drain_lot(notices, &mut core.spare_handles);
    let mut done = 0;
    if frees_quietly(core) && core.tallies.live().count < MANY_ALLOCATIONS {
        while let Some(&Notice::Freed(slot)) = notices.get(done)
            && free_plainly(core, Slot(slot))
        {
            done += 1;
        }
    }
    if done < notices.len() {
        take_in_the_rest(state, done);
    }
    has_more
}

/// Acts on the drained notices from `first` on, whatever they are.
#[inline(never)]
fn take_in_the_rest<S: Storage>(state: &mut State<S>, first: usize) {
    let notices = core::mem::take(&mut state.notices);
    let is_quiet = frees_quietly(&state.core);
    for batch in notices[first..].chunks(BATCH) {
        if state.core.tallies.live().count >= MANY_ALLOCATIONS && batch.len() > 2 {
            prefetch(&state.core, batch);
        }
        for &notice in batch {
            match notice {
                Notice::Freed(slot) if is_quiet && free_plainly(&mut state.core, Slot(slot)) => {}
                Notice::Freed(slot) if is_quiet && free_ordered(&mut state.core, Slot(slot)) => {}
                Notice::Freed(slot) => free(state, Slot(slot)),
                Notice::Unbound(slot) => unbind(state, Slot(slot)),
                Notice::Returned(key) => end_loan(state, key),
            }
        }
    }
    state.notices = notices;
}

/// Whether no hook hears of a free, and no poison is written over a freed range.
#[inline]
fn frees_quietly<S: Storage>(core: &Core<S>) -> bool {
    core.events.0.is_none() && !core.config.poison
}

/// Loads into the cache the blocks that a batch of notices will free.
#[inline(never)]
fn prefetch<S: Storage>(core: &Core<S>, notices: &[Notice]) {
    let mut blocks = [None; BATCH];
    for (notice, block) in notices.iter().zip(&mut blocks) {
        if let &Notice::Freed(slot) = notice {
            let record = core.table.record(Slot(slot));
            *block = select_unpredictable(record.pool == PoolKind::Device, record.block, None);
        }
    }
    core.pools.device().prefetch(blocks.iter().flatten().copied());
}

/// The whole of the common free. Returns false, and does nothing, for an allocation that needs more.
#[inline(always)]
fn free_plainly<S: Storage>(core: &mut Core<S>, slot: Slot) -> bool {
    let Some((size, block)) = core.table.remove_if_only(slot, 0) else { return false };
    core.tallies.remove(PoolKind::Device, size);
    core.pools.of(PoolKind::Device).free(block);
    true
}

/// The same for an allocation that a stream has used.
#[inline(always)]
fn free_ordered<S: Storage>(core: &mut Core<S>, slot: Slot) -> bool {
    let Some((size, block, Ordering { stamps, tally })) = core.table.remove_if_only_ordered(slot)
    else {
        return false;
    };
    core.tallies.remove(PoolKind::Device, size);
    core.tallies.for_stream(tally, |tally| tally.remove(size));
    core.free_block(Placed { pool: PoolKind::Device, block, stamps });
    true
}

/// Frees any allocation, and takes it out of the tallies of its stream, its label and its page's guard.
#[inline(never)]
fn free<S: Storage>(state: &mut State<S>, slot: Slot) {
    let core = &mut state.core;
    let Record { id, kind, flags, .. } = *core.table.record(slot);
    core.uncount(slot);
    if flags & flag::GUARDED != 0 {
        core.set_fixed(slot, |record| record.flags &= !flag::GUARDED);
    }
    core.drop_packed_copy(slot);
    core.events.emit(kind, || Event::Freed { id });
    if flags & flag::MOVING == 0 {
        discard(state, slot);
    } else {
        core.table.record_mut(slot).flags |= flag::FREED | flag::CANCELLED;
    }
}

/// Frees the row, the block and the host copy of an allocation that nobody owns.
fn discard<S: Storage>(State { core, swap, .. }: &mut State<S>, slot: Slot) {
    let record = *core.table.record(slot);
    core.policy.iter_mut().for_each(|policy| policy.remove(Key(slot.0)));
    if record.has(flag::HOST_COPY) || !core.packed.is_empty() {
        swap.forget(core, slot);
    }
    tell_lent(core, &record, Lending::BackToSpan);
    let stamps = core.table.remove(slot).unwrap_or_default().stamps;
    if let Some(block) = record.block {
        core.free_block(Placed { pool: record.pool, block, stamps });
    }
}

#[inline(never)]
fn unbind<S: Storage>(State { core, swap, cut, .. }: &mut State<S>, slot: Slot) {
    core.set_fixed(slot, |record| record.bindings -= 1);
    let record = *core.table.record(slot);
    if !record.is_parked() {
        if let Some(block) = record.block.filter(|_| record.bindings == 0) {
            core.pools.of(record.pool).unpin(block);
        }
        core.events.emit(record.kind, || Event::Unbound { id: record.id });
    } else if record.bindings == 0 {
        swap.drop_anchor(core, slot);
    }
    cut.note_released(core);
}

#[inline(never)]
fn end_loan<S: Storage>(state: &mut State<S>, key: u64) {
    let core = &mut state.core;
    match state.loans.remove(&key) {
        Some(Loan::Stream(stream)) => {
            core.streams.clock_mut(stream).role = Role::Dropped;
            core.tallies.by_stream.remove(&key);
        }
        // A batch that was submitted has been closed already, and another may be open.
        Some(Loan::Batch(stream)) if core.streams.is_open(stream, key) => {
            close_batch(state, stream, false)
        }
        Some(Loan::Guard(page)) => {
            core.pools.of(core.pages.get(page).pool).unguard(page);
            count_guards(core, page, -1);
        }
        Some(Loan::Mapping(slot)) => core.table.update_extras(slot, |extras| extras.mappings -= 1),
        Some(Loan::Captured(slot)) => core.table.update_extras(slot, |extras| extras.captures -= 1),
        Some(Loan::Recording { forbids_pages }) => {
            core.recordings -= 1;
            core.pages_forbidden -= u32::from(forbids_pages);
        }
        Some(Loan::Scope) => state.scopes.retain(|&(scope, ..)| scope != key),
        Some(Loan::Operation) => {
            let released = core.operations.close(key, &mut core.table);
            released.into_iter().for_each(|kept| core.tell_standing(kept.slot));
        }
        Some(Loan::Batch(_)) | None => {}
    }
    state.cut.note_released(&state.core);
}

/// Changes the count of a page's guards, and marks the page's allocations to match.
pub(crate) fn count_guards<S: Storage>(core: &mut Core<S>, page: PageId, change: i32) {
    let record = core.pages.get_mut(page);
    let (before, pool) = (record.guards, record.pool);
    record.guards = before.strict_add_signed(change);
    if (before == 0) != (record.guards == 0) {
        let owners: alloc::vec::Vec<_> = core.pools.of(pool).owners_in(page).map(Slot).collect();
        for slot in owners {
            if core.table.live_record(slot).is_some() {
                core.follow_page_guard(slot);
            }
        }
    }
}

/// Closes a stream's open batch, which was either submitted or given up.
pub(crate) fn close_batch<S: Storage>(state: &mut State<S>, stream: StreamId, submitted: bool) {
    let Some((batch, end)) = state.core.streams.close(stream, submitted) else { return };
    let table = &mut state.core.table;
    // A slot may have passed to another allocation since, or have been marked again.
    for slot in batch.overwritten.into_iter().filter(|_| submitted) {
        if table.extras(slot).is_some_and(|extras| extras.overwritten_at == Some(end)) {
            table.clear_marks(slot, &WHOLE);
        }
        if table.record(slot).has(flag::UNFILLED) && table.stamps(slot).is_written_at(end) {
            table.record_mut(slot).note_filled();
        }
    }
    for recorded in batch.recorded {
        for slot in moves::finish_recorded(&mut state.core, recorded, submitted.then_some(end)) {
            discard(state, slot);
        }
    }
    state.cut.note_released(&state.core);
}
