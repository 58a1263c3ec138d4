//! A workload together with where its memory lay.
//!
//! Every `Journal` is valid one record at a time: an allocation lies in backed memory and overlaps
//! no other, a bound one never moves, and memory goes back to the driver only when empty.

pub(crate) mod ending;
mod entries;
mod ledger;

use std::io::Read;

use restow::storage::{Limits, Storage};
use restow::{HandleId, Manager};

use crate::allowance::Allowance;
use crate::builder::Builder;
use crate::limits::Limit;
use crate::line::Record;
use crate::read::{Content, recognise, records};
use crate::{Cause, Event, Figures, Format, Position, ReadError, Trace};
use ending::Ending;
use entries::Entries;
pub(crate) use entries::Entry;
use ledger::Ledger;

/// A journal that has been read and checked, with figures worked out from its records alone.
#[derive(Clone, Debug)]
pub struct Journal {
    pub(crate) trace: Trace,
    pub(crate) entries: Entries,
    pub(crate) ending: Ending,
    /// The most bytes that had a good copy on the host at once.
    pub(crate) peak_saved_bytes: u64,
    figures: Figures,
}

impl Journal {
    /// Reads a journal, gzipped or not, and checks that no two allocations ever share a byte, that
    /// each lies in backed memory, and that none moves while bound. Takes `O(n log n)`.
    ///
    /// # Errors
    /// As [`Trace::read`]. Any other workload gives [`Cause::NotAJournal`], no later than at its
    /// first allocation.
    pub fn read(input: impl Read) -> Result<Self, ReadError> {
        Self::read_within(input, Allowance::default())
    }

    pub(crate) fn read_within(input: impl Read, allowance: Allowance) -> Result<Self, ReadError> {
        let Content::Records { lines, notes } = recognise(input, allowance)? else {
            return Err(not_a_journal());
        };
        let (mut assembly, mut ending) = (Assembly::new(lines.allowance), Ending::default());
        records::read(lines, |record, line| assembly.push(record, line), |text| ending.read(text))?;
        let mut journal = Self { ending, ..assembly.finish() };
        journal.trace.notes = notes;
        Ok(journal)
    }

    /// The present state of a manager, as a journal that would lead straight to it. Holds the
    /// manager's lock for time linear in its allocations, and does not wait for the device.
    ///
    /// # Errors
    /// [`Cause::Limit`] past [`crate::limits::EVENTS`] allocations, or [`Cause::Inconsistent`] if an
    /// allocation lies in a lazily carved page that has no memory behind it yet.
    pub fn of<S: Storage>(manager: &Manager<S>) -> Result<Self, ReadError> {
        let mut assembly = Assembly::new(Allowance::default());
        let (mut result, mut line, mut operands) = (Ok(()), 0, Vec::new());
        manager.describe(|event| {
            if let (Ok(()), Some(record)) =
                (&result, Record::of(event, HandleId::get, &mut operands))
            {
                line += 1;
                result = assembly.push(record, line);
            }
        });
        result.map(|()| assembly.finish())
    }

    /// The workload, without the places.
    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    /// What it cost.
    pub fn figures(&self) -> Figures {
        self.figures
    }

    /// Checks that this is a journal of `trace` on a device with these limits: the events are the
    /// same, offsets are aligned, and pages come and go whole. If `limits` has an arena, all memory
    /// may instead come and go in its blocks. Takes linear time.
    ///
    /// # Errors
    /// [`Cause::Inconsistent`], with the journal's line and the rule that it breaks.
    pub fn audit(&self, trace: &Trace, limits: &Limits) -> Result<(), ReadError> {
        let (mut ours, mut theirs) = (self.trace.events(), trace.events());
        let mut pages = std::collections::HashMap::new();
        let (mut paged, mut block) = (true, limits.arena.map(|arena| arena.block_size));
        let aligned = |offset: u64| offset.is_multiple_of(limits.alignment);
        for (entry, line) in self.entries.iter() {
            let broken = match entry {
                Entry::Event(_) if ours.next().map(unlabelled) != theirs.next().map(unlabelled) => {
                    "this is not the trace's next event"
                }
                Entry::Event(Some(place))
                | Entry::Move(_, place)
                | Entry::Fetch(_, place)
                | Entry::Keep(_, _, place)
                    if !aligned(place.offset) =>
                {
                    "the offset is not aligned"
                }
                Entry::Back(place, size) | Entry::Unback(place, size) => {
                    let whole = match entry {
                        Entry::Back(..) => pages.insert(place.page, size).is_none(),
                        _ => pages.remove(&place.page) == Some(size),
                    };
                    paged &= whole && place.offset == 0 && size <= limits.max_page_size;
                    block = block.filter(|&block| {
                        [place.offset, size].iter().all(|n| n.is_multiple_of(block))
                    });
                    if paged || block.is_some() {
                        continue;
                    }
                    "memory comes and goes neither in whole pages within the largest size, nor in whole blocks of an arena"
                }
                _ => continue,
            };
            return Err(ReadError::inconsistent(broken).at(Position::Line(line)));
        }
        match theirs.next() {
            Some(_) => Err(ReadError::inconsistent("the journal ends before the trace does")),
            None => Ok(()),
        }
    }
}

fn unlabelled(event: Event<'_>) -> Record<'_> {
    match event.record() {
        Record::Allocate { id, size, .. } => {
            Record::Allocate { id, size, place: None, label: None }
        }
        other => other,
    }
}

fn not_a_journal() -> ReadError {
    let message = "this workload does not say where its allocations lie, so it is no journal";
    ReadError::new(Cause::NotAJournal, message)
}

struct Assembly {
    builder: Builder,
    ledger: Ledger,
    entries: Entries,
}

impl Assembly {
    fn new(allowance: Allowance) -> Self {
        let (ledger, entries) = (Ledger::new(allowance), Entries::default());
        Self { builder: Builder::new(allowance), ledger, entries }
    }

    fn push(&mut self, record: Record<'_>, line: u64) -> Result<(), ReadError> {
        self.builder.allowance.check(Limit::EVENTS, self.entries.len() as u64 + 1)?;
        let freed = if let Record::Free(id) = record { self.builder.live(id).ok() } else { None };
        self.builder.push(record, line)?;
        let entry = match record {
            Record::Allocate { size, place, .. } => {
                self.ledger.allocate(place.ok_or_else(not_a_journal)?, size)?;
                Entry::Event(place)
            }
            Record::Move(id, place) => {
                let index = self.unbound(id)?;
                self.ledger.relocate(index as usize, place)?;
                Entry::Move(index, place)
            }
            Record::CopyToHost(id) => {
                let index = self.builder.live(id)?.index;
                self.ledger.copy_to_host(index as usize)?;
                Entry::CopyToHost(index)
            }
            Record::Evict(id) => {
                let index = self.unbound(id)?;
                self.ledger.evict(index as usize)?;
                Entry::Evict(index)
            }
            Record::Fetch(id, place) => {
                let index = self.builder.live(id)?.index;
                self.ledger.fetch(index as usize, place)?;
                Entry::Fetch(index, place)
            }
            Record::Keep(id, size, place) => {
                let index = self.builder.live(id)?.index;
                self.ledger.keep_packed(index as usize, place, size)?;
                Entry::Keep(index, size, place)
            }
            Record::Discard(id) => {
                let index = self.builder.live(id)?.index;
                self.ledger.discard_packed(index as usize)?;
                Entry::Discard(index)
            }
            Record::Bind(id) => {
                self.ledger.check_on_device(self.builder.live(id)?.index as usize)?;
                Entry::Event(None)
            }
            Record::Operation { reads, writes } => {
                for &id in reads {
                    self.ledger.check_on_device(self.builder.live(id)?.index as usize)?;
                }
                for &id in writes {
                    self.ledger.write(self.builder.live(id)?.index as usize)?;
                }
                Entry::Event(None)
            }
            Record::Back(place, size) => {
                self.ledger.back(place, size)?;
                Entry::Back(place, size)
            }
            Record::Unback(place, size) => {
                self.ledger.unback(place, size)?;
                Entry::Unback(place, size)
            }
            Record::Lend(from, to, size) => {
                self.ledger.lend(from, to, size)?;
                Entry::Lend(from, to, size)
            }
            _ => {
                freed.inspect(|live| self.ledger.free(live.index as usize));
                Entry::Event(None)
            }
        };
        self.entries.push(entry, line);
        Ok(())
    }

    /// The index of an allocation that is about to move.
    fn unbound(&mut self, id: u64) -> Result<u32, ReadError> {
        let live = self.builder.live(id)?;
        if live.bindings > 0 {
            return Err(ReadError::inconsistent(format!("id {id} moves while it is bound")));
        }
        Ok(live.index)
    }

    fn finish(self) -> Journal {
        let trace = self.builder.finish(Format::Journal);
        let Ledger { figures, peak_saved_bytes, .. } = self.ledger;
        Journal {
            trace,
            entries: self.entries,
            ending: Ending::default(),
            peak_saved_bytes,
            figures,
        }
    }
}
