//! Makes room on the device by spilling the coldest allocations.

use alloc::boxed::Box;
use alloc::vec::Vec;

use restow_storage::{Memory, Storage};

use super::Reason;
use super::forecast::{Forecast, Standing};
use super::host_memory::Need;
use crate::error::Result;
use crate::pool_kind::Cap;
use crate::state::{Mover, Order, Patience, Placed, RESERVE, Record, Slot, State, flag};
use crate::{Hint, PoolKind};

/// While anything is spilled, this fraction of the limit is kept free, besides the layout's reserve.
/// With none, each placement slides much of the pool. Four times as much adds up to 14% of traffic.
const MARGIN_FRACTION: u64 = 200;
/// A request that fits by the figures, and still finds no place, spills this fraction of the device's
/// bytes more, or half its own size.
const FURTHER_FRACTION: u64 = 64;

/// Allocations that may leave, coldest first, and the sum of their sizes.
#[derive(Debug, Default)]
pub(super) struct Victims {
    pub(super) slots: Vec<Slot>,
    pub(super) bytes: u64,
}

impl Record {
    pub(super) fn standing(&self) -> Standing {
        match (self.is_parked(), self.is_clean()) {
            (true, _) => Standing::Parked,
            (false, true) => Standing::Clean,
            (false, false) => Standing::Dirty,
        }
    }

    fn can_spill(&self) -> bool {
        self.size > 0 && self.kind.memory() == Memory::Device
    }
}

impl<S: Storage> State<S> {
    pub(super) fn may_spill(&self, mover: &Mover<'_, '_, S>) -> bool {
        self.core.config.spill.is_some() && matches!(mover, Mover::Queue(..))
    }

    /// Places a request, and sends allocations to the host for it if the manager may.
    pub(crate) fn place_or_spill(
        &mut self,
        mut order: Order,
        mover: &mut Mover<'_, '_, S>,
    ) -> Result<Option<Placed>> {
        if !self.may_spill(mover) || order.pool.cap() != Cap::Budget {
            return self.place_or_park(order, mover);
        }
        if !self.make_room(self.padded(order.size), mover)? {
            return Ok(None);
        }
        loop {
            if let Some(placed) = self.place_patiently(&mut order, mover)? {
                return Ok(Some(placed));
            }
            let further = (order.size / 2).max(self.used_on_device() / FURTHER_FRACTION);
            let victims = self.choose_victims(further.max(1), 0);
            if self.send_away(&victims.slots, Reason::Cold, mover)? == 0 {
                return self.place_by_trading(order, mover);
            }
        }
    }

    pub(super) fn padded(&self, size: u64) -> u64 {
        size.next_multiple_of(self.core.storage.limits().alignment)
    }

    /// Spills until `bytes` more fit with a margin. If not even all that may leave could make them fit
    /// the budget, it spills nothing and says so.
    pub(super) fn make_room(&mut self, bytes: u64, mover: &mut Mover<'_, '_, S>) -> Result<bool> {
        let needed = self.used_on_device().saturating_add(bytes);
        // What fits without the margin is left alone, so that a workload which fits has no traffic.
        if self.spill.parked.is_empty() && needed <= self.device_limit() {
            return Ok(true);
        }
        let victims = self.choose_victims(self.excess(bytes), 0);
        let budget = self.core.pages.account(PoolKind::Device).cap.unwrap_or(u64::MAX);
        if needed - victims.bytes > budget {
            return Ok(false);
        }
        self.send_away_and_save_ahead(&victims, mover).map(|()| true)
    }

    /// The padded bytes of the allocations under the budget.
    fn used_on_device(&self) -> u64 {
        let kinds = self.pools.kinds().filter(|kind| kind.cap() == Cap::Budget);
        kinds.filter_map(|kind| self.pools.get(kind)).map(|pool| pool.used_bytes()).sum()
    }

    /// The most that the device will hold: the budget, or less if the driver says so.
    pub(super) fn device_limit(&self) -> u64 {
        let account = self.core.pages.account(PoolKind::Device);
        let estimate = account.reserved.saturating_add(self.core.estimate_for(PoolKind::Device));
        estimate.min(account.cap.unwrap_or(u64::MAX))
    }

    /// How much must leave for `bytes` more to fit with the margin.
    pub(super) fn excess(&self, bytes: u64) -> u64 {
        let limit = self.device_limit();
        let margin = limit / MARGIN_FRACTION + RESERVE.min(limit / 8) + self.room_to_spare();
        self.used_on_device().saturating_add(bytes).saturating_sub(limit - margin)
    }

    /// Whether nothing keeps an allocation on the device, apart from open operations.
    fn may_leave(&self, slot: Slot) -> bool {
        let record = self.core.table.record(slot);
        let is_in_a_batch =
            record.has(flag::MOVING) || self.core.streams.any_open(self.core.table.stamps(slot));
        !(record.is_parked() || record.is_fixed() || is_in_a_batch)
    }

    /// The coldest allocations that may leave, until they come to `bytes`. None of them is due within
    /// `distance` uses.
    pub(super) fn choose_victims(&mut self, bytes: u64, distance: u64) -> Victims {
        let (mut victims, mut seen) = (Victims::default(), Vec::new());
        let kept = self.spill.operations.kept();
        while victims.bytes < bytes
            && let Some(coldest) = self.forecast().take_coldest()
        {
            let (slot, record) = (coldest.slot, *self.core.table.record(coldest.slot));
            if coldest.standing != record.standing() {
                // It was written since it was ranked.
                self.refile(slot);
                continue;
            }
            seen.push(slot);
            if record.is_fixed() {
                // It is in use for all that is known, and need not be met again by the next search.
                self.forecast().expect_now(slot);
            } else if coldest.distance < distance {
                break;
            } else if self.may_leave(slot) && kept.binary_search(&slot).is_err() {
                victims.slots.push(slot);
                victims.bytes += self.padded(record.size);
            }
        }
        seen.into_iter().for_each(|slot| self.refile(slot));
        victims
    }

    /// Saves and evicts allocations, as far as the host has room. Returns how many left.
    pub(super) fn send_away(
        &mut self,
        slots: &[Slot],
        reason: Reason,
        mover: &mut Mover<'_, '_, S>,
    ) -> Result<usize> {
        if slots.is_empty() {
            return Ok(0);
        }
        let saved = self.save(slots, Need::Now, mover)?;
        saved.iter().for_each(|&slot| self.evict(slot, reason));
        Ok(saved.len())
    }

    /// Sends away all that may leave. Returns the size of one that the host had no room for, if any.
    pub(crate) fn send_all_away(&mut self, mover: &mut Mover<'_, '_, S>) -> Result<Option<u64>> {
        let kept = self.spill.operations.kept();
        let live = self.core.table.live().filter(|(_, record)| record.can_spill());
        let mut slots: Vec<Slot> = live.map(|(slot, _)| slot).collect();
        slots.retain(|slot| self.may_leave(*slot) && kept.binary_search(slot).is_err());
        slots.sort_unstable();
        self.send_away(&slots, Reason::Interlude, mover)?;
        let mut records = slots.iter().map(|&slot| self.core.table.record(slot));
        Ok(records.find(|record| !record.is_parked()).map(|record| record.size))
    }

    /// Call when a binding or a guard ends. A budget that could not be met is tried again only once less
    /// is fixed than was then, since a try in vain sends away all that it can.
    pub(crate) fn note_unfixed(&mut self) {
        let fixed = self.core.tallies.fixed[Cap::Budget as usize];
        self.spill.has_chores |= fixed < self.spill.fixed_when_over_budget;
    }

    /// Spills and packs until no more is reserved than a budget that was lowered, as far as it can.
    pub(super) fn meet_budget(&mut self, mover: &mut Mover<'_, '_, S>) -> Result<()> {
        let over = |state: &Self| {
            let account = state.core.pages.account(PoolKind::Device);
            account.reserved.saturating_sub(account.cap.unwrap_or(u64::MAX))
        };
        let mut to_spill =
            if self.used_on_device() > self.device_limit() { self.excess(0) } else { 0 };
        while over(self) > 0 {
            let victims = self.choose_victims(to_spill, 0);
            let left = self.send_away(&victims.slots, Reason::Cold, mover)?;
            for kind in self.pools.kinds().filter(|kind| kind.cap() == Cap::Budget) {
                let bytes = over(self);
                self.with_host(kind, mover, Patience::Wait, |pool, host| {
                    pool.give_back(bytes, host)
                })?;
                let retiring = self.core.pages.retiring_stamps();
                self.core.await_now(&retiring)?;
                self.core.release_retired();
            }
            if to_spill > 0 && left == 0 {
                break;
            }
            to_spill = over(self);
        }
        let fixed = self.core.tallies.fixed[Cap::Budget as usize];
        self.spill.fixed_when_over_budget = if over(self) > 0 { fixed } else { 0 };
        Ok(())
    }

    /// The forecast. When it is made, what is live is taken to have been used in the order of making.
    fn forecast(&mut self) -> &mut Forecast {
        let table = &mut self.core.table;
        self.spill.forecast.get_or_insert_with(|| {
            let live = table.live().filter(|(_, record)| record.can_spill());
            let mut live: Vec<_> = live.map(|(slot, record)| (record.id, slot)).collect();
            live.sort_unstable();
            let mut forecast = Box::<Forecast>::default();
            for (_, slot) in live {
                let record = table.record_mut(slot);
                record.flags |= flag::FORECAST;
                forecast.add(slot, record.size, record.standing());
            }
            forecast
        })
    }

    /// Tells the forecast and the open operations of a new allocation.
    pub(crate) fn watch(&mut self, slot: Slot) {
        if let Some(key) = self.spill.operations.keep_result(slot) {
            self.tell_of_result(key, slot);
        }
        let record = self.core.table.record_mut(slot);
        if let Some(forecast) = self.spill.forecast.as_mut().filter(|_| record.can_spill()) {
            record.flags |= flag::FORECAST;
            forecast.add(slot, record.size, record.standing());
        }
    }

    /// Tells the forecast where an allocation now is.
    pub(super) fn refile(&mut self, slot: Slot) {
        if let Some(forecast) = &mut self.spill.forecast {
            forecast.file(slot, self.core.table.record(slot).standing());
        }
    }

    pub(crate) fn take_hint(&mut self, slot: Slot, hint: Hint) {
        match hint {
            _ if self.core.config.spill.is_none() => {}
            Hint::Soon => self.forecast().expect_soon(slot),
            Hint::Cold => self.forecast().expect_never(slot),
        }
    }
}
