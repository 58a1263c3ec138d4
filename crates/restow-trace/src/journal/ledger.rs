//! Follows a journal's memory byte for byte. It shares no code with the pools, so that it can judge
//! them.

use std::collections::{BTreeMap, HashMap};

use crate::allowance::Allowance;
use crate::limits::Limit;
use crate::line::Place;
use crate::{Figures, ReadError};

/// Disjoint ranges that are not empty: the end of each, by page and start.
#[derive(Default)]
struct Ranges(BTreeMap<(u64, u64), u64>);

impl Ranges {
    /// The start and end of the page's last range that starts at or before `offset`.
    fn at_or_before(&self, page: u64, offset: u64) -> Option<(u64, u64)> {
        let last = self.0.range((page, 0)..=(page, offset)).next_back();
        last.map(|(&(_, start), &end)| (start, end))
    }

    fn overlaps(&self, place: Place, end: u64) -> bool {
        self.at_or_before(place.page, end - 1).is_some_and(|(_, until)| until > place.offset)
    }

    fn remove(&mut self, place: Option<Place>, size: u64) {
        if let Some(place) = place.filter(|_| size > 0) {
            self.0.remove(&(place.page, place.offset));
        }
    }

    fn covering(&self, place: Place, end: u64) -> Result<(u64, u64), ReadError> {
        let range = self.at_or_before(place.page, place.offset).filter(|&(_, until)| until >= end);
        range.ok_or_else(|| ReadError::inconsistent("no driver memory backs this range"))
    }
}

#[derive(Clone, Copy)]
struct Allocation {
    size: u64,
    /// `None` while it is parked.
    place: Option<Place>,
    has_host_copy: bool,
}

#[derive(Clone, Copy)]
struct PackedCopy {
    place: Place,
    size: u64,
    /// False once its allocation has been written.
    is_good: bool,
}

#[derive(Default)]
pub(super) struct Ledger {
    /// Neighbours are merged.
    backed: Ranges,
    used: Ranges,
    /// The live allocations, by index.
    allocations: HashMap<usize, Allocation>,
    /// By the index of their allocation.
    packed: HashMap<usize, PackedCopy>,
    allowance: Allowance,
    /// The bytes of the allocations that have a good copy on the host.
    saved_bytes: u64,
    pub(super) peak_saved_bytes: u64,
    pub(super) figures: Figures,
}

fn add(left: u64, right: u64) -> Result<u64, ReadError> {
    left.checked_add(right).ok_or_else(|| ReadError::malformed("the bytes do not fit in 64 bits"))
}

fn end_of_backing(place: Place, size: u64) -> Result<u64, ReadError> {
    if size == 0 {
        Err(ReadError::malformed("the range is empty"))
    } else {
        add(place.offset, size)
    }
}

impl Ledger {
    pub(super) fn new(allowance: Allowance) -> Self {
        Self { allowance, ..Self::default() }
    }

    /// The trace's builder has already checked that the allocation is live.
    fn live(&mut self, index: usize) -> &mut Allocation {
        self.allocations.get_mut(&index).expect("the allocation is live")
    }

    fn set_saved(&mut self, index: usize, is_saved: bool) {
        let allocation = self.live(index);
        let size = allocation.size;
        match (std::mem::replace(&mut allocation.has_host_copy, is_saved), is_saved) {
            (false, true) => self.saved_bytes += size,
            (true, false) => self.saved_bytes -= size,
            _ => {}
        }
        self.peak_saved_bytes = self.peak_saved_bytes.max(self.saved_bytes);
    }

    /// The trace's builder has already checked that the sum of all sizes fits.
    pub(super) fn allocate(&mut self, place: Place, size: u64) -> Result<(), ReadError> {
        self.occupy(place, size)?;
        let figures = &mut self.figures;
        let allocation = Allocation { size, place: Some(place), has_host_copy: false };
        self.allocations.insert(figures.allocations as usize, allocation);
        figures.allocations += 1;
        figures.allocated_bytes += size;
        figures.final_live_bytes += size;
        figures.peak_live_bytes = figures.peak_live_bytes.max(figures.final_live_bytes);
        Ok(())
    }

    pub(super) fn free(&mut self, index: usize) {
        let allocation = self.allocations.remove(&index).expect("the allocation is live");
        self.used.remove(allocation.place, allocation.size);
        self.take_packed(index);
        self.figures.final_live_bytes -= allocation.size;
        self.saved_bytes -= if allocation.has_host_copy { allocation.size } else { 0 };
    }

    pub(super) fn relocate(&mut self, index: usize, place: Place) -> Result<(), ReadError> {
        self.check_on_device(index)?;
        let size = self.vacate(index);
        self.occupy(place, size)?;
        self.live(index).place = Some(place);
        self.figures.moved_bytes = add(self.figures.moved_bytes, size)?;
        Ok(())
    }

    pub(super) fn check_on_device(&self, index: usize) -> Result<(), ReadError> {
        let place = self.allocations[&index].place;
        place
            .map(drop)
            .ok_or_else(|| ReadError::inconsistent("this allocation is not on the device"))
    }

    pub(super) fn write(&mut self, index: usize) -> Result<(), ReadError> {
        self.set_saved(index, false);
        self.packed.entry(index).and_modify(|copy| copy.is_good = false);
        self.check_on_device(index)
    }

    pub(super) fn copy_to_host(&mut self, index: usize) -> Result<(), ReadError> {
        if !self.has_good_packed_copy(index) {
            self.check_on_device(index)?;
        }
        self.set_saved(index, true);
        self.figures.spilled_bytes =
            add(self.figures.spilled_bytes, self.allocations[&index].size)?;
        Ok(())
    }

    pub(super) fn evict(&mut self, index: usize) -> Result<(), ReadError> {
        self.check_on_device(index)?;
        self.check_has_a_copy(index)?;
        self.vacate(index);
        Ok(())
    }

    pub(super) fn fetch(&mut self, index: usize, place: Place) -> Result<(), ReadError> {
        let Allocation { size, place: None, .. } = self.allocations[&index] else {
            return Err(ReadError::inconsistent("this allocation is on the device already"));
        };
        self.occupy(place, size)?;
        self.live(index).place = Some(place);
        if self.has_good_packed_copy(index) { Ok(()) } else { self.count_fetch(index) }
    }

    /// A packed copy moves here, or is made from the allocation, or else is fetched from the host.
    pub(super) fn keep_packed(
        &mut self,
        index: usize,
        place: Place,
        size: u64,
    ) -> Result<(), ReadError> {
        let moved = self.take_packed(index);
        if moved.is_some() {
            self.figures.moved_bytes = add(self.figures.moved_bytes, size)?;
        } else if self.allocations[&index].place.is_none() {
            self.count_fetch(index)?;
        }
        self.occupy(place, size)?;
        let is_good = moved.is_none_or(|copy| copy.is_good);
        self.packed.insert(index, PackedCopy { place, size, is_good });
        Ok(())
    }

    pub(super) fn discard_packed(&mut self, index: usize) -> Result<(), ReadError> {
        let taken = self.take_packed(index).map(drop);
        taken.ok_or_else(|| ReadError::inconsistent("this allocation has no packed copy"))
    }

    fn take_packed(&mut self, index: usize) -> Option<PackedCopy> {
        self.packed.remove(&index).inspect(|copy| self.used.remove(Some(copy.place), copy.size))
    }

    fn has_good_packed_copy(&self, index: usize) -> bool {
        self.packed.get(&index).is_some_and(|copy| copy.is_good)
    }

    fn check_has_a_copy(&self, index: usize) -> Result<(), ReadError> {
        if self.allocations[&index].has_host_copy || self.has_good_packed_copy(index) {
            Ok(())
        } else {
            Err(ReadError::inconsistent("the host has no good copy of this allocation"))
        }
    }

    /// Counts a trip back from the host, for an allocation with no good packed copy on the device.
    fn count_fetch(&mut self, index: usize) -> Result<(), ReadError> {
        self.check_has_a_copy(index)?;
        self.figures.fetched_bytes =
            add(self.figures.fetched_bytes, self.allocations[&index].size)?;
        Ok(())
    }

    fn occupy(&mut self, place: Place, size: u64) -> Result<(), ReadError> {
        if size > 0 {
            let end = add(place.offset, size)?;
            self.backed.covering(place, end)?;
            if self.used.overlaps(place, end) {
                return Err(ReadError::inconsistent("this overlaps a live allocation"));
            }
            self.used.0.insert((place.page, place.offset), end);
        }
        Ok(())
    }

    /// Takes an allocation off the device, and gives its size.
    fn vacate(&mut self, index: usize) -> u64 {
        let allocation = *self.live(index);
        self.used.remove(allocation.place, allocation.size);
        self.live(index).place = None;
        allocation.size
    }

    pub(super) fn lend(&mut self, from: Place, to: Place, size: u64) -> Result<(), ReadError> {
        self.take_memory(from, size)?;
        self.give_memory(to, size)
    }

    fn give_memory(&mut self, place: Place, size: u64) -> Result<(), ReadError> {
        let end = end_of_backing(place, size)?;
        if self.backed.overlaps(place, end) {
            return Err(ReadError::inconsistent("part of this range is already backed"));
        }
        let before = self.backed.at_or_before(place.page, place.offset);
        let start =
            before.filter(|&(_, until)| until == place.offset).map_or(place.offset, |b| b.0);
        let end = self.backed.0.remove(&(place.page, end)).unwrap_or(end);
        self.backed.0.insert((place.page, start), end);
        self.allowance.check(Limit::RANGES, self.backed.0.len() as u64)
    }

    pub(super) fn back(&mut self, place: Place, size: u64) -> Result<(), ReadError> {
        self.give_memory(place, size)?;
        let figures = &mut self.figures;
        figures.driver_allocations += 1;
        figures.driver_bytes = add(figures.driver_bytes, size)?;
        figures.final_reserved_bytes += size;
        figures.peak_reserved_bytes = figures.peak_reserved_bytes.max(figures.final_reserved_bytes);
        Ok(())
    }

    pub(super) fn unback(&mut self, place: Place, size: u64) -> Result<(), ReadError> {
        self.take_memory(place, size)?;
        self.figures.final_reserved_bytes -= size;
        Ok(())
    }

    fn take_memory(&mut self, place: Place, size: u64) -> Result<(), ReadError> {
        let end = end_of_backing(place, size)?;
        if self.used.overlaps(place, end) {
            return Err(ReadError::inconsistent(
                "this returns memory that holds a live allocation",
            ));
        }
        let (low, high) = self.backed.covering(place, end)?;
        self.backed.0.remove(&(place.page, low));
        for (start, end) in [(low, place.offset), (end, high)] {
            if start < end {
                self.backed.0.insert((place.page, start), end);
            }
        }
        self.allowance.check(Limit::RANGES, self.backed.0.len() as u64)
    }
}
