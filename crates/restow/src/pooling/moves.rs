//! Carries out a pool's plan of moves, on a copy queue or in a batch of the runtime's.
//!
//! On a queue, the allocations switch to their targets at once, and later users wait for the copy's stamp.
//!
//! A recorded move takes effect when its batch is submitted, unless the allocation was written, bound or
//! freed since it was recorded, or must stay in place just then. Either way the copy runs, so both of its
//! ranges get the batch's stamp, and the copy is ordered against the write that cancelled the move.

use alloc::vec::Vec;

use restow_relocation::{Landed, Move, Relocation};
use restow_storage::{CopyQueue, CopyRecorder, Storage, StorageError, joined};

use super::driver::{self, Result};
use crate::PoolKind;
use crate::records::{Core, Point, Recorded, Slot, Stamps, Status, StreamId, flag};

/// The points that a plan's copies must come after: every use of its sources, targets and scratch.
fn uses_of<S: Storage>(core: &mut Core<S>, plan: &Relocation) -> Stamps {
    let mut uses = Stamps::after(plan.moves().iter().map(|it| core.table.stamps(Slot(it.owner))));
    if !core.busy.is_empty() {
        let written = plan.moves().iter().map(|step| step.target).chain(plan.scratch());
        joined(written).for_each(|range| uses.inherit(&core.busy.stamps_on(range)));
    }
    uses.retain(|point| core.streams.status(point) != Status::Passed);
    uses
}

/// A plan in the back end's terms, with memory behind every range that it writes.
fn located<S: Storage>(core: &mut Core<S>, plan: Relocation) -> Result<Relocation> {
    // Backing one move's target may give another move's source bytes, so this repeats.
    let mut changed = core.config.lazy;
    while core::mem::take(&mut changed) {
        for step in plan.moves() {
            if core.pages.locate(step.source.page).is_some() {
                for range in [step.source, step.target].into_iter().chain(plan.scratch()) {
                    changed |= core.pages.locate(range.page).is_none();
                    driver::back(core, range.page)?;
                }
            }
        }
    }
    plan.located(|page| core.pages.locate(page))
}

pub(super) fn submit<S: Storage>(
    core: &mut Core<S>,
    plan: Relocation,
    queue: &mut dyn CopyQueue<S>,
    stream: StreamId,
) -> Result<Landed> {
    let (uses, scratch) = (uses_of(core, &plan), plan.scratch());
    let waits = core.streams.waits(uses.uses(), Some(stream));
    let waits = waits.map_err(|_| StorageError::Invalid("a move would wait for an open batch"))?;
    let plan = located(core, plan)?;
    let (landed, copy) = match if uses.is_empty() { plan.skip() } else { Err(plan) } {
        Ok(landed) => (landed, Stamps::default()),
        Err(plan) => {
            let flight = core.streams.note(plan.submit(&core.storage, queue, &waits))?;
            let mut copy = Stamps::written_at(core.streams.copied(stream, flight.until().value));
            // A back end that copies on the host is done already. If the poll fails, the stamp stays.
            if core.streams.poll_for(copy.uses()).is_ok() && core.streams.have_passed(&copy) {
                copy = Stamps::default();
            }
            (flight.ordered(), copy)
        }
    };
    // The copy comes after every earlier use, so its stamp stands for them all.
    core.generations.advance();
    core.copies_unawaited |= !copy.is_empty();
    if !(copy.is_empty() && core.busy.is_empty()) || core.config.poison {
        // A slide's targets overlap its sources, so the sources are all noted first.
        joined(landed.moves().map(|step| step.source))
            .for_each(|range| core.note_freed(range, copy.clone()));
        joined(landed.moves().map(|step| step.target))
            .for_each(|range| drop(core.busy.take(range)));
    }
    for step in landed.moves() {
        core.table.replace_stamps(Slot(step.owner), copy.clone());
        core.note_moved(Slot(step.owner), step.target);
    }
    if let Some(scratch) = scratch {
        core.busy.take(scratch);
        core.note_freed(scratch, copy);
    }
    Ok(landed)
}

/// Records a plan of `pool` into the open batch that ends at `end`.
pub(super) fn record<S: Storage>(
    core: &mut Core<S>,
    pool: PoolKind,
    plan: Relocation,
    recorder: &mut dyn CopyRecorder<S>,
    end: Point,
) -> Result {
    let (uses, scratch) = (uses_of(core, &plan), plan.scratch());
    let flight = located(core, plan)?.record(&core.storage, recorder, core.streams.wait_at(end));
    let flight = core.streams.note(flight)?;
    for step in flight.moves() {
        core.table.record_mut(Slot(step.owner)).flags |= flag::MOVING;
    }
    let written = flight.moves().iter().map(|step| step.target).chain(scratch);
    let written = written.map(|range| (range, core.busy.take(range))).collect();
    let batch = core.streams.open_batch(end.stream);
    batch.after.inherit(&uses);
    batch.recorded.push(Recorded { pool, flight, written });
    Ok(())
}

/// The points that a stream's open batch must run after, with those that its recorded moves add.
pub(crate) fn before_batch<S: Storage>(core: &Core<S>, stream: StreamId) -> Stamps {
    let Some(batch) = &core.streams.clock(stream).batch else { return Stamps::default() };
    let mut after = batch.after.clone();
    let moves = batch.recorded.iter().flat_map(|recorded| recorded.flight.moves());
    for write in moves.flat_map(|step| core.table.stamps(Slot(step.owner)).before(false)) {
        // An open batch waits for the copy instead, but its stamp may hide an earlier write.
        let is_open = core.streams.status(write) == Status::Open;
        after.add(if is_open { core.streams.end(write.stream) } else { write }, true);
    }
    after
}

/// Commits or cancels the moves of a batch that has closed. `copy` is its end, if it was submitted.
/// Returns the allocations that were dropped meanwhile, which can now be freed.
pub(crate) fn finish_recorded<S: Storage>(
    core: &mut Core<S>,
    Recorded { pool, mut flight, written }: Recorded<S::Timeline>,
    copy: Option<Point>,
) -> Vec<Slot> {
    flight.cancel(|step| {
        let slot = Slot(step.owner);
        let must_stay = core.recordings > 0 || core.streams.any_open(core.table.stamps(slot));
        copy.is_none() || must_stay || core.table.record(slot).has(flag::CANCELLED)
    });
    let moves: Vec<Move> = flight.moves().to_vec();
    core.pools.of(pool).commit(flight.ordered()).expect("the pool made this plan");

    let (generation, mut dropped) = (core.generations.current(), Vec::new());
    for (index, (range, mut stamps)) in written.into_iter().enumerate() {
        copy.map(|copy| stamps.add(copy, true));
        let Some(&Move { owner, source, target }) = moves.get(index) else {
            core.note_freed(range, stamps);
            continue;
        };
        let slot = Slot(owner);
        copy.into_iter().for_each(|copy| note_copied(core, slot, copy));
        if core.range(slot) == Ok(target) {
            if core.generations.current() == generation {
                core.generations.advance();
            }
            let old = core.table.replace_stamps(slot, stamps);
            core.note_freed(source, old);
            core.note_moved(slot, target);
        } else {
            core.note_freed(target, stamps);
        }
        let record = core.table.record_mut(slot);
        record.flags &= !(flag::MOVING | flag::CANCELLED);
        dropped.extend(record.has(flag::FREED).then_some(slot));
    }
    dropped
}

/// Notes that a submitted copy reads an allocation, which open batches may be about to write.
fn note_copied<S: Storage>(core: &mut Core<S>, slot: Slot, copy: Point) {
    let stamps = core.table.stamps_mut(slot);
    stamps.add(copy, false);
    for write in stamps.before(false) {
        if core.streams.status(write) == Status::Open {
            core.streams.open_batch(write.stream).after.add(copy, true);
        }
    }
}
