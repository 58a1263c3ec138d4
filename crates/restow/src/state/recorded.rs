//! Moves that are recorded into a batch of the runtime's, and the closing of batches.
//!
//! Such a move takes effect when its batch is submitted, unless the allocation was written, bound or
//! freed since it was recorded. Either way the copy runs, so both its ranges get the batch's stamp.

use alloc::vec::Vec;

use restow_relocation::{InFlight, Move, Relocation};
use restow_storage::{CopyRecorder, Storage, StorageError, StorageRange};

use super::stamps::{Point, Stamps, StreamId};
use super::{Core, State, flag};
use crate::PoolKind;

#[derive(Debug)]
pub(crate) struct Recorded<T> {
    pool: PoolKind,
    flight: InFlight<T>,
    /// Each target and then the scratch, with the stamps that it had when it was free.
    written: Vec<(StorageRange, Stamps)>,
}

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
            .for_each(|step| self.table.record_mut(step.owner).flags |= flag::MOVING);
        let written = flight.moves().iter().map(|step| step.target).chain(scratch);
        let written = written.map(|range| (range, self.busy.take(range))).collect();
        let batch =
            self.streams.clock_mut(end.stream).batch.as_mut().expect("moves go into an open batch");
        batch.after.inherit(&uses);
        batch.recorded.push(Recorded { pool, flight, written });
        Ok(())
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
                table.update_extras(slot, |extras| extras.failure = None);
            }
        }
        for recorded in batch.recorded {
            self.finish_moves(recorded, submitted.then_some(end));
        }
    }

    fn finish_moves(&mut self, recorded: Recorded<S::Timeline>, copy: Option<Point>) {
        let Recorded { pool, mut flight, written } = recorded;
        let table = &self.core.table;
        flight.cancel(|step| copy.is_none() || table.record(step.owner).has(flag::CANCELLED));
        let moves: Vec<Move> = flight.moves().to_vec();
        self.pools.of(pool).commit(flight.ordered()).expect("the pool made this plan");

        let generation = self.core.generations.current();
        for (index, (range, mut stamps)) in written.into_iter().enumerate() {
            copy.map(|copy| stamps.add(copy, true));
            let Some(&Move { owner: slot, source, target }) = moves.get(index) else {
                self.core.note_freed(range, stamps);
                continue;
            };
            copy.map(|copy| self.core.table.stamps_mut(slot).add(copy, false));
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
