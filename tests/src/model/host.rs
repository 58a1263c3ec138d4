//! The model's steps in which the host, or work with no stream, touches bytes.

use std::ops::Range;
use std::time::Duration;

use restow::storage::reorder::Commands;
use restow::storage::{Timeline, Wait};
use restow::{Access, Error, Memory};

use super::expect::{Expect, Refusal};
use super::{Allocation, Model};
use crate::{Rng, pattern};

impl Model {
    /// How a read or a write of `span` may end.
    fn transfer(&mut self, index: usize, span: &Range<usize>, write: bool) -> Expect {
        self.may_block = true;
        let allocation = &self.live[index];
        let crowded = self.live.iter().any(Allocation::is_staging)
            || self.guards.iter().any(|(_, page)| page.is_none())
            || self.lanes.iter().any(|lane| lane.is_open() && lane.uses_staging)
            || self.setup.is_cramped();
        let expect = allocation.bars(None, write).may(Refusal::Full, crowded);
        let expect = if span.is_empty() { expect.without(Refusal::Failed) } else { expect };
        let is_copied = match allocation.memory {
            Memory::Uniform => !write && !self.setup.limits.plain_readback,
            memory => memory == Memory::Device,
        };
        // No copy is made of no bytes, so nothing conflicts with it.
        match span.is_empty() && is_copied {
            true => expect,
            false => expect.and(allocation.conflicts(None, write)),
        }
    }

    pub(super) fn write(&mut self, index: usize, rng: &mut Rng) {
        let span = self.live[index].shadow.some_span(rng);
        let (expect, queue) = (self.transfer(index, &span, true), self.copy_queue(rng));
        let (bytes, it) = (self.live[index].shadow.some_bytes(&span, rng), &mut self.live[index]);
        let answer =
            self.manager.write(&it.handle, span.start as u64, &bytes, &mut self.copies[queue]);
        match answer {
            Ok(()) => {
                it.shadow.store(span.start, &bytes);
                it.failed &= span != it.shadow.whole();
            }
            Err(Error::Mapped | Error::Unsubmitted) => {}
            Err(_) => it.shadow.doubt(span),
        }
        // The model marks whole allocations only, and a partial write has cleared part of the mark.
        if self.judge(answer, expect).is_some() && self.live[index].failed {
            self.mark(index);
        }
    }

    pub(super) fn read(&mut self, index: usize, rng: &mut Rng) {
        self.read_span(index, self.live[index].shadow.some_span(rng), rng);
    }

    /// Returns whether the bytes could be read.
    pub(super) fn read_span(&mut self, index: usize, span: Range<usize>, rng: &mut Rng) -> bool {
        let (expect, queue) = (self.transfer(index, &span, false), self.copy_queue(rng));
        let (mut bytes, it) = (vec![0; span.len()], &self.live[index]);
        let answer =
            self.manager.read(&it.handle, span.start as u64, &mut bytes, &mut self.copies[queue]);
        if answer.is_ok() {
            it.shadow.assert_holds(span.start, &bytes);
        }
        self.judge(answer, expect).is_some()
    }

    /// Checks and writes an allocation with work that the manager never hears of, and waits for it.
    pub(super) fn resolve(&mut self, index: usize, rng: &mut Rng) {
        self.may_block = true;
        let it = &self.live[index];
        let is_mapped = it.mapping_mut.is_some() || !it.mappings.is_empty();
        // Another thread's call could move it from under the work.
        let binding = self.has_company.then(|| self.manager.bind(&it.handle)).transpose();
        let access = [None, Some(Access::Read), Some(Access::Write)][rng.index(3)];
        let write = access != Some(Access::Read);
        let expect = access.map_or(Expect::SUCCESS, |_| it.bars(None, write));
        let expect = expect.and(it.conflicts(None, write)).must(Refusal::Empty, it.size == 0);
        let resolve = || match access {
            Some(access) => self.manager.resolve_for(&it.handle, access),
            None => self.manager.resolve(&it.handle),
        };
        let resolved = binding.and_then(|binding| Ok((resolve()?, binding)));
        let Some((at, _binding)) = self.judge(resolved, expect) else { return };
        let (it, mut commands) = (&mut self.live[index], Commands::new());
        assert!(at.offset % it.align == 0 && at.size == it.size, "{at:?}");
        if is_mapped {
            return;
        }
        it.shadow.expect(&at, &mut commands);
        if write {
            it.shadow.write(&at, it.shadow.some_span(rng), &mut commands, rng);
        }
        let (queue, timeline) = &self.plain;
        let signal = Wait { timeline: timeline.clone(), value: timeline.submitted() + 1 };
        let done = queue.execute(commands, &[], &signal);
        let done = done.and_then(|()| timeline.wait(signal.value, Duration::MAX));
        self.judge(done.map_err(Error::from), Expect::SUCCESS);
    }

    pub(super) fn map(&mut self, index: usize, rng: &mut Rng) {
        if rng.one_in(2) {
            for allocation in &mut self.live {
                (allocation.mappings, allocation.mapping_mut) = (Vec::new(), None);
            }
            return;
        }
        let (it, write) = (&self.live[index], rng.one_in(2));
        let hidden = it.memory == Memory::Device && !self.setup.limits.maps_device_memory;
        let is_any_open = self.has_company || self.lanes.iter().any(|lane| lane.is_open());
        let expect = (it.bars(None, write).and(it.conflicts(None, write)))
            .must(Refusal::Unsupported, hidden && it.size > 0)
            .may(Refusal::Busy, true)
            // An open batch may have recorded a move of it.
            .may(Refusal::Unsubmitted, write && is_any_open);
        if write {
            let Some(mut mapped) = self.judge(self.manager.map_mut(&it.handle), expect) else {
                return;
            };
            let it = &mut self.live[index];
            it.shadow.assert_holds(0, &mapped);
            let span = it.shadow.some_span(rng);
            mapped[span.clone()].copy_from_slice(&pattern(rng.any(), span.len() as u64));
            it.shadow.store(span.start, &mapped[span]);
            it.mapping_mut = Some(mapped);
        } else if let Some(mapped) = self.judge(self.manager.map(&it.handle), expect) {
            let it = &mut self.live[index];
            assert_eq!(mapped.len() as u64, it.size);
            it.shadow.assert_holds(0, &mapped);
            it.mappings.truncate(2);
            it.mappings.push(mapped);
        }
    }
}
