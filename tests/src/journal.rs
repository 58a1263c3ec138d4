//! Rebuilds a manager's state from its events alone, and checks that each is valid when it comes.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use restow::storage::Storage;
use restow::{Event, HandleId, Layout, Manager};

use crate::Rng;

/// The page and offset of what is on the host.
const PARKED: (u64, u64) = (u64::MAX, 0);

#[derive(Clone, Copy, Debug)]
struct Entry {
    size: u64,
    at: (u64, u64),
    bindings: u32,
}

#[derive(Debug, Default)]
struct Ledger {
    live: BTreeMap<HandleId, Entry>,
    /// The size and the place of each packed copy.
    packed: BTreeMap<HandleId, (u64, (u64, u64))>,
    /// The end of the allocation at each page and offset.
    taken: BTreeMap<(u64, u64), u64>,
    /// The end of the memory at each page and offset. No two of these ranges touch.
    backed: BTreeMap<(u64, u64), u64>,
    /// Whether memory may come and go anywhere in a page, as in a span, and not only at its end.
    has_spans: bool,
    reserved: u64,
    budget: Option<u64>,
    guarded: Vec<u64>,
    moves: u64,
    slides: u64,
    loans: u64,
    digest: u64,
    /// A hook must not panic, so the first fault waits here.
    fault: Option<String>,
}

fn ensure(holds: bool, rule: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(rule) }
}

/// The end of the last range of a page that starts below `offset`.
fn last_end(ranges: &BTreeMap<(u64, u64), u64>, page: u64, offset: u64) -> u64 {
    ranges.range((page, 0)..(page, offset)).next_back().map_or(0, |(_, &end)| end)
}

impl Ledger {
    fn occupy(&mut self, (page, offset): (u64, u64), size: u64) -> Result<(), &'static str> {
        self.digest = Rng::new(self.digest ^ page.rotate_left(40) ^ offset).any();
        if size == 0 {
            return Ok(());
        }
        let end = offset + size;
        ensure(end <= last_end(&self.backed, page, offset + 1), "it is not backed")?;
        ensure(last_end(&self.taken, page, end) <= offset, "it overlaps a live allocation")?;
        self.taken.insert((page, offset), end);
        Ok(())
    }

    fn back(&mut self, page: u64, offset: u64, size: u64) -> Result<(), &'static str> {
        ensure(last_end(&self.backed, page, offset + size) <= offset, "it is backed already")?;
        let end = self.backed.remove(&(page, offset + size)).unwrap_or(offset + size);
        match self.backed.range_mut((page, 0)..(page, offset)).next_back() {
            Some((_, before)) if *before == offset => *before = end,
            _ => _ = self.backed.insert((page, offset), end),
        }
        Ok(())
    }

    fn unback(&mut self, page: u64, offset: u64, size: u64) -> Result<(), &'static str> {
        let around = self.backed.range((page, 0)..=(page, offset)).next_back();
        let around = around.filter(|&(_, &end)| offset + size <= end);
        let (&(_, start), &end) = around.ok_or("it is not backed")?;
        self.backed.remove(&(page, start));
        self.backed.extend((start < offset).then_some(((page, start), offset)));
        self.backed.extend((offset + size < end).then_some(((page, offset + size), end)));
        ensure(!self.guarded.contains(&page), "the page is guarded")?;
        ensure(last_end(&self.taken, page, offset + size) <= offset, "it holds a live allocation")
    }

    fn entry(&mut self, id: HandleId) -> Result<&mut Entry, &'static str> {
        self.live.get_mut(&id).ok_or("it is not live")
    }

    fn apply(&mut self, event: &Event<'_>) -> Result<(), &'static str> {
        match *event {
            Event::Allocated { id, size, page, offset, .. } => {
                let entry = Entry { size, at: (page, offset), bindings: 0 };
                ensure(self.live.insert(id, entry).is_none(), "it is live already")?;
                ensure(size == 0 || !self.guarded.contains(&page), "its page is guarded")?;
                self.occupy(entry.at, size)
            }
            Event::Freed { id, .. } => {
                let entry = self.live.remove(&id).ok_or("it is not live")?;
                if entry.size > 0 {
                    self.taken.remove(&entry.at);
                }
                ensure(!self.packed.contains_key(&id), "it has a packed copy")?;
                ensure(entry.bindings == 0, "it is bound")
            }
            Event::Bound { id, .. } => self.entry(id).map(|entry| entry.bindings += 1),
            Event::Unbound { id, .. } => {
                let entry = self.entry(id)?;
                entry.bindings = entry.bindings.checked_sub(1).ok_or("it is not bound")?;
                Ok(())
            }
            Event::Moved { id, page, offset, .. } => {
                let Entry { size, at, bindings } = *self.entry(id)?;
                ensure(bindings == 0, "it is bound")?;
                ensure(!self.guarded.contains(&at.0), "its page is guarded")?;
                self.taken.remove(&at);
                self.entry(id)?.at = (page, offset);
                self.moves += 1;
                self.slides += u64::from(at.0 == page && at.1.abs_diff(offset) < size);
                self.occupy((page, offset), size)
            }
            Event::Evicted { id, .. } => {
                let Entry { at, bindings, .. } = *self.entry(id)?;
                ensure(bindings == 0 && !self.guarded.contains(&at.0), "it must stay")?;
                ensure(self.taken.remove(&at).is_some(), "it is not on the device")?;
                self.entry(id).map(|entry| entry.at = PARKED)
            }
            Event::Fetched { id, page, offset, .. } => {
                let Entry { size, at, .. } = *self.entry(id)?;
                ensure(at == PARKED, "it is not parked")?;
                self.entry(id)?.at = (page, offset);
                self.occupy((page, offset), size)
            }
            Event::Packed { id, size, page, offset, .. } => {
                ensure(size < self.entry(id)?.size, "packing has saved nothing")?;
                ensure(!self.guarded.contains(&page), "its page is guarded")?;
                if let Some((_, at)) = self.packed.insert(id, (size, (page, offset))) {
                    self.taken.remove(&at);
                    self.moves += 1;
                }
                self.occupy((page, offset), size)
            }
            Event::PackedFreed { id, .. } => {
                let (_, at) = self.packed.remove(&id).ok_or("it has no packed copy")?;
                ensure(self.taken.remove(&at).is_some(), "its packed copy has no place")
            }
            Event::Backed { page, offset, size, .. } => {
                let is_at_end = last_end(&self.backed, page, u64::MAX) == offset;
                ensure(is_at_end || self.has_spans, "it is not at the page's end")?;
                self.back(page, offset, size)?;
                self.reserved += size;
                ensure(self.budget.is_none_or(|cap| self.reserved <= cap), "it passes the budget")
            }
            Event::Unbacked { page, offset, size, .. } => {
                let is_at_end = last_end(&self.backed, page, u64::MAX) == offset + size;
                ensure(is_at_end || self.has_spans, "it is not a page's end")?;
                self.unback(page, offset, size)?;
                self.reserved -= size;
                Ok(())
            }
            Event::Lent { from_page, from_offset, page, offset, size, .. } => {
                ensure(self.has_spans, "only a span lends memory")?;
                self.loans += 1;
                self.unback(from_page, from_offset, size)?;
                self.back(page, offset, size)
            }
            _ => Ok(()),
        }
    }
}

/// What the events of one manager add up to.
#[derive(Clone, Debug, Default)]
pub struct Journal(Arc<Mutex<Ledger>>);

impl Journal {
    /// Becomes the event hook of `manager`.
    pub fn of<S: Storage>(manager: &Manager<S>) -> Self {
        let journal = Self::default();
        journal.set_budget(manager.report().budget);
        journal.ledger().has_spans = manager.report().layout == Layout::Stable;
        let hook = journal.clone();
        manager.set_event_hook(move |event| {
            let mut ledger = hook.ledger();
            if let Err(rule) = ledger.apply(event) {
                ledger.fault.get_or_insert_with(|| format!("{event:?}: {rule}"));
            }
        });
        journal
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap()
    }

    /// Panics if an event so far was not valid.
    #[track_caller]
    pub fn assert_valid(&self) {
        let fault = self.ledger().fault.take();
        assert_eq!(fault, None, "an event is not valid");
    }

    /// The cap that no later growth may pass.
    pub fn set_budget(&self, budget: Option<u64>) {
        self.ledger().budget = budget;
    }

    /// The pages in which nothing may be placed, moved or released from now on.
    pub fn set_guarded(&self, pages: Vec<u64>) {
        self.ledger().guarded = pages;
    }

    /// The page and offset of a live allocation.
    pub fn position(&self, id: HandleId) -> Option<(u64, u64)> {
        self.ledger().live.get(&id).map(|entry| entry.at)
    }

    /// The bytes that are backed.
    pub fn reserved(&self) -> u64 {
        self.ledger().reserved
    }

    /// The sizes of the packed copies, without padding.
    pub fn packed_bytes(&self) -> u64 {
        self.ledger().packed.values().map(|(size, _)| size).sum()
    }

    /// How many moves there have been.
    pub fn moves(&self) -> u64 {
        self.ledger().moves
    }

    /// How many of them overlapped their own source.
    pub fn slides(&self) -> u64 {
        self.ledger().slides
    }

    /// How many parts of stitched allocations have been lent to a view and come back.
    pub fn stitched_parts(&self) -> u64 {
        self.ledger().loans / 2
    }

    /// A hash of every placement so far.
    pub fn digest(&self) -> u64 {
        self.ledger().digest
    }
}
