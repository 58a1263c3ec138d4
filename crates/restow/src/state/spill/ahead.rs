//! Fetches and saves before it is needed, so that the link and the processors work at once.
//!
//! That takes queues of the manager's own. On the runtime's, it would only add traffic.

use alloc::vec;

use restow_storage::{CopyQueue, Storage};

use super::Reason;
use super::carrying::Contents;
use super::forecast::Ranked;
use super::host_memory::Need;
use super::room::Victims;
use crate::PoolKind;
use crate::error::Result;
use crate::state::{Effort, Mover, Slot, State, flag};

/// At most this fraction of the parked bytes, or of the device's, is fetched ahead. What comes early
/// takes room from what would have stayed, so the traffic grows by about as much.
const WINDOW_FRACTION: u64 = 12;
/// This fraction of that is saved ahead. More is too often written or freed before it leaves.
const SAVED_FRACTION: u64 = 3;
/// And this fraction of it is kept free. That adds 2 to 9% of traffic, and spares most of the moves.
const SPARE_FRACTION: u64 = 2;
/// What to save is looked for this many times while as much leaves, so at a constant cost for each byte.
const SEARCHES: u64 = 4;
/// What leaves for an allocation that is fetched ahead must be due this many times later. Otherwise
/// the two would soon have to change places again.
const FURTHER: u64 = 2;

impl<S: Storage> State<S> {
    /// How many bytes may be fetched ahead.
    fn window(&self) -> u64 {
        let parked = self.core.tallies.by_pool[PoolKind::Host as usize].bytes;
        let on_device = self.core.pages.account(PoolKind::Device).reserved;
        parked.min(on_device) / WINDOW_FRACTION
    }

    /// How much more is kept free, so that most requests find a hole. A move makes the runtime's work
    /// wait for any fetch in its way, and the next fetch wait for that work.
    pub(super) fn room_to_spare(&self) -> u64 {
        if self.spill.queues.is_some() { self.window() / SPARE_FRACTION } else { 0 }
    }

    pub(super) fn next_to_fetch(&self) -> Option<Ranked> {
        let may_fetch = self.spill.queues.is_some() && self.core.recordings == 0;
        self.spill.forecast.as_ref().filter(|_| may_fetch)?.next_to_fetch(self.window())
    }

    /// Fetches what is due soon. It never waits, and leaves a failure to the call that needs the bytes.
    pub(super) fn fetch_ahead(&mut self, queue: &mut dyn CopyQueue<S>) {
        let awaited = core::mem::take(&mut self.core.awaited);
        while let Some(next) = self.next_to_fetch() {
            let fetched = self.with_queue(queue, |state, mover| state.fetch_early(next, mover));
            let Some(forecast) = &mut self.spill.forecast else { break };
            match fetched {
                Ok(true) => forecast.note_fetched_ahead(next.slot),
                Ok(false) | Err(_) => forecast.rest(next.distance / 2 + 1),
            }
        }
        self.core.awaited = awaited;
    }

    /// Says whether there was room.
    fn fetch_early(&mut self, next: Ranked, mover: &mut Mover<'_, '_, S>) -> Result<bool> {
        let order = self.order_to_fetch(next.slot, Effort::Prompt, mover);
        let excess = self.excess(self.padded(order.size));
        let victims = self.choose_victims(excess, FURTHER * next.distance + 1);
        if victims.bytes < excess {
            return Ok(false);
        }
        self.send_away_and_save_ahead(&victims, mover)?;
        let Some(placed) = self.place_anywhere(order, mover)? else { return Ok(false) };
        self.fetch(vec![(next.slot, placed)], Contents::Wanted, mover).map(|()| true)
    }

    /// Also saves the allocations that would leave next, so that whatever takes their room need not wait.
    pub(super) fn send_away_and_save_ahead(
        &mut self,
        victims: &Victims,
        mover: &mut Mover<'_, '_, S>,
    ) -> Result<()> {
        if self.send_away(&victims.slots, Reason::Cold, mover)? == 0 || self.spill.queues.is_none()
        {
            return Ok(());
        }
        let bytes = self.window() / SAVED_FRACTION;
        self.spill.left_since_saving += victims.bytes;
        if self.spill.left_since_saving < bytes / SEARCHES {
            return Ok(());
        }
        self.spill.left_since_saving = 0;
        let mut slots = self.choose_victims(bytes, 0).slots;
        slots.retain(|&slot: &Slot| {
            let record = self.core.table.record(slot);
            !record.is_clean() && !record.has(flag::EXPOSED)
        });
        // Each has a submission of its own, so that the first is not kept until the last is done.
        slots.into_iter().try_for_each(|slot| self.save(&[slot], Need::Later, mover).map(drop))
    }
}
