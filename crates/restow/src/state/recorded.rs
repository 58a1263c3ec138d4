//! Moves that are recorded into a batch of the runtime's, and the closing of batches.
//!
//! Such a move takes effect when its batch is submitted, unless the allocation was written, bound or
//! freed since it was recorded, or must stay in place just then. Either way the copy runs, so both
//! its ranges get the batch's stamp, and it is ordered against the write that cancelled it.

use alloc::vec::Vec;

use restow_relocation::{Move, Relocation};
use restow_storage::{CopyRecorder, Storage, StorageError};

use super::stamps::{Point, Stamps, StreamId};
use super::streams::Recorded;
use super::{Core, Slot, State, Status, flag};
use crate::PoolKind;
use crate::marks::WHOLE;

impl<S: Storage> Core<S> {
    pub(super) fn record_plan(
        &mut self,
        pool: PoolKind,
        plan: Relocation,
        recorder: &mut dyn CopyRecorder<S>,
        end: Point,
    ) -> Result<(), StorageError> {
        let (uses, scratch) = (self.uses_of(&plan), plan.scratch());
        let plan = self.located(plan)?;
        let flight = plan.record(&self.storage, recorder, self.streams.wait_at(end));
        let flight = self.streams.note(flight)?;
        flight
            .moves()
            .iter()
            .for_each(|step| self.table.record_mut(Slot(step.owner)).flags |= flag::MOVING);
        let written = flight.moves().iter().map(|step| step.target).chain(scratch);
        let written = written.map(|range| (range, self.busy.take(range))).collect();
        let batch =
            self.streams.clock_mut(end.stream).batch.as_mut().expect("moves go into an open batch");
        batch.after.inherit(&uses);
        batch.recorded.push(Recorded { pool, flight, written });
        Ok(())
    }

    /// The points that a stream's open batch must run after.
    pub(crate) fn before_batch(&self, stream: StreamId) -> Stamps {
        let Some(batch) = &self.streams.clock(stream).batch else { return Stamps::default() };
        let mut after = batch.after.clone();
        let moves = batch.recorded.iter().flat_map(|recorded| recorded.flight.moves());
        for write in moves.flat_map(|step| self.table.stamps(Slot(step.owner)).before(false)) {
            // An open batch waits for the copy instead, but its stamp may hide an earlier write.
            let is_open = self.streams.status(write) == Status::Open;
            after.add(if is_open { self.streams.end(write.stream) } else { write }, true);
        }
        after
    }

    /// Notes that a submitted copy reads an allocation, which open batches may be about to write.
    fn note_copied(&mut self, slot: Slot, copy: Point) {
        let stamps = self.table.stamps_mut(slot);
        stamps.add(copy, false);
        for write in stamps.before(false) {
            if self.streams.status(write) == Status::Open {
                let batch = &mut self.streams.clock_mut(write.stream).batch;
                batch.iter_mut().for_each(|batch| _ = batch.after.add(copy, true));
            }
        }
    }
}

impl<S: Storage> State<S> {
    /// Closes a stream's open batch, which was either submitted or given up.
    pub(crate) fn close_batch(&mut self, stream: StreamId, submitted: bool) {
        let Some((batch, end)) = self.core.streams.close(stream, submitted) else { return };
        for slot in batch.overwritten.into_iter().filter(|_| submitted) {
            let table = &mut self.core.table;
            // The slot may have passed to another allocation, or been marked again.
            if table.extras(slot).is_some_and(|extras| extras.overwritten_at == Some(end)) {
                table.clear_marks(slot, &WHOLE);
            }
        }
        for recorded in batch.recorded {
            self.finish_moves(recorded, submitted.then_some(end));
        }
    }

    fn finish_moves(&mut self, recorded: Recorded<S::Timeline>, copy: Option<Point>) {
        let Recorded { pool, mut flight, written } = recorded;
        let Core { table, streams, recordings, .. } = &self.core;
        flight.cancel(|step| {
            let is_fixed = *recordings > 0 || streams.any_open(table.stamps(Slot(step.owner)));
            copy.is_none() || is_fixed || table.record(Slot(step.owner)).has(flag::CANCELLED)
        });
        let moves: Vec<Move> = flight.moves().to_vec();
        self.pools.of(pool).commit(flight.ordered()).expect("the pool made this plan");

        let generation = self.core.generations.current();
        for (index, (range, mut stamps)) in written.into_iter().enumerate() {
            copy.map(|copy| stamps.add(copy, true));
            let Some(&Move { owner, source, target }) = moves.get(index) else {
                self.core.note_freed(range, stamps);
                continue;
            };
            let slot = Slot(owner);
            copy.into_iter().for_each(|copy| self.core.note_copied(slot, copy));
            if self.range(slot) == Ok(target) {
                if self.core.generations.current() == generation {
                    self.core.generations.advance();
                }
                let old = self.core.table.replace_stamps(slot, stamps);
                self.core.note_freed(source, old);
                self.core.note_moved(slot, target);
            } else {
                self.core.note_freed(target, stamps);
            }
            let record = self.core.table.record_mut(slot);
            record.flags &= !(flag::MOVING | flag::CANCELLED);
            if record.has(flag::FREED) {
                self.discard(slot);
            }
        }
    }
}
