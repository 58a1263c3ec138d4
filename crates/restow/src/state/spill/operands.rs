//! Begins an operation: fetches its operands, and notes their uses.

use alloc::boxed::Box;
use alloc::vec;
use alloc::vec::Vec;

use restow_handle::HandleId;
use restow_storage::{CopyQueue, Storage};

use super::Reason;
use super::carrying::Contents;
use super::history::Part;
use super::operations::Kept;
use crate::error::Result;
use crate::state::{Effort, Mover, Record, Slot, State, flag};
use crate::{Access, Error, Event, PoolKind};

impl<S: Storage> State<S> {
    /// Whether an operation can begin with no queue.
    pub(crate) fn is_ready(&self, key: u64) -> bool {
        let is_here = |kept: Kept| !self.core.table.record(kept.slot).is_parked();
        self.spill.operations.of(key).all(is_here)
            && !self.spill.has_chores
            && self.next_to_fetch().is_none()
    }

    /// Notes the uses of an operation whose operands are all on the device.
    pub(crate) fn begin_operation(&mut self, key: u64) {
        let (operands, table) = (self.spill.operations.of(key), &mut self.core.table);
        for kept in operands.clone().filter(|kept| kept.access != Access::Read) {
            table.record_mut(kept.slot).note_write();
        }
        if let Some(forecast) = &mut self.spill.forecast {
            let count = operands.clone().count() as u8;
            for (index, Kept { slot, access, .. }) in operands.clone().enumerate() {
                let (index, is_written) = (index as u8, access != Access::Read);
                let part = Part::Operand { index, count, is_written };
                forecast.note_use(slot, part, table.record(slot).standing());
            }
        }
        if self.core.events.0.is_some() {
            let ids = |is_written: bool| -> Vec<HandleId> {
                let chosen =
                    operands.clone().filter(|it| (it.access != Access::Read) == is_written);
                let records = chosen.map(|kept| table.record(kept.slot));
                records.filter(|record| !record.kind.is_staging()).map(|record| record.id).collect()
            };
            let (reads, writes) = (&ids(false), &ids(true));
            self.core.events.emit(PoolKind::Device, || Event::Operation { reads, writes });
        }
    }

    /// Tells the hook that a new allocation must be on the device with all that its operation keeps.
    pub(super) fn tell_of_result(&mut self, key: u64, result: Slot) {
        if self.core.events.0.is_some() {
            let table = &self.core.table;
            let others = self.spill.operations.of(key).filter(|kept| kept.slot != result);
            let others = others.filter_map(|kept| table.live_record(kept.slot));
            let reads: &Vec<_> =
                &others.filter(|it| !it.kind.is_staging()).map(|it| it.id).collect();
            let &Record { id, kind, .. } = table.record(result);
            self.core
                .events
                .emit(kind, || Event::Operation { reads, writes: core::slice::from_ref(&id) });
        }
    }

    /// Notes that an allocation was resolved, which is a use of its own unless an operation names it.
    #[inline]
    pub(crate) fn note_resolved(&mut self, slot: Slot) {
        if let Some(forecast) = &mut self.spill.forecast
            && !self.spill.operations.keeps(slot)
        {
            forecast.note_use(slot, Part::Alone, self.core.table.record(slot).standing());
        }
    }

    /// Fetches an operation's operands and begins it, and then fetches ahead.
    pub(crate) fn fetch_and_begin(&mut self, key: u64, queue: &mut dyn CopyQueue<S>) -> Result<()> {
        let mut unfilled = Vec::new();
        let fetched = self.with_queue(queue, |state, mover| {
            state.do_chores(mover)?;
            state.fetch_operands(key, &mut unfilled, mover)
        });
        if fetched.is_err() {
            // Nothing will overwrite these now, and only the host has their bytes.
            let is_here = |record: &Record| record.has(flag::SAVED) && !record.is_parked();
            unfilled.retain(|&slot| is_here(self.core.table.record(slot)));
            unfilled.into_iter().for_each(|slot| self.evict(slot, Reason::Cold));
            return fetched;
        }
        unfilled.into_iter().for_each(|slot| self.drop_host_copy(slot));
        self.begin_operation(key);
        self.fetch_ahead(queue);
        Ok(())
    }

    /// The operands that are parked, each once. Those whose bytes are not wanted are last, since they
    /// must leave again whenever the call fails or starts again.
    fn missing(&self, key: u64) -> Vec<(Slot, Contents)> {
        // Without spilling, a host copy is dropped at once, so there would be no way back.
        let may_skip = self.core.config.spill.is_some() && self.core.takes_short_cuts();
        let (operands, mut missing) = (self.spill.operations.of(key), Vec::new());
        for Kept { slot, .. } in operands.clone() {
            let needs_bytes = |kept: Kept| kept.slot == slot && kept.access != Access::Overwrite;
            if self.core.table.record(slot).is_parked() {
                let is_wanted = !may_skip || operands.clone().any(needs_bytes);
                let entry = (slot, if is_wanted { Contents::Wanted } else { Contents::Unwanted });
                missing.extend((!missing.contains(&entry)).then_some(entry));
            }
        }
        missing.sort_by_key(|&(_, contents)| contents == Contents::Unwanted);
        missing
    }

    /// Adds those that come back without their bytes to `unfilled`.
    fn fetch_operands(
        &mut self,
        key: u64,
        unfilled: &mut Vec<Slot>,
        mover: &mut Mover<'_, '_, S>,
    ) -> Result<()> {
        let missing = self.missing(key);
        let Some(&(first, _)) = missing.first() else { return Ok(()) };
        if matches!(mover, Mover::None) {
            return Err(Error::Capturing);
        }
        let sizes = missing.iter().map(|&(slot, _)| self.core.table.record(slot).size);
        let (size, padded) = (sizes.clone().sum(), sizes.map(|size| self.padded(size)).sum());
        let kind = self.core.table.record(first).kind;
        let full = |state: &Self, size| Error::Full(Box::new(state.shortage(kind, size)));
        if self.may_spill(mover) && !self.make_room(padded, mover)? {
            return Err(full(self, size));
        }
        for (slot, contents) in missing {
            let order = self.order_to_fetch(slot, Effort::Prompt, mover);
            let placed =
                self.place_or_spill(order, mover)?.ok_or_else(|| full(self, order.size))?;
            self.fetch(vec![(slot, placed)], contents, mover)?;
            if contents == Contents::Unwanted {
                self.spill.copies.spare.remove(&slot);
                unfilled.push(slot);
            }
        }
        // A trade that the driver cut short may have left some of them parked.
        if self.missing(key).is_empty() { Ok(()) } else { Err(full(self, size)) }
    }
}
