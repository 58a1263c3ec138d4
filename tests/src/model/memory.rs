//! The model's steps that reserve, free, pin and clean up.

use std::fmt;
use std::sync::Arc;

use restow::{Handle, Layout, Lifetime, Memory, Pass, PassLimits, Request};

use super::expect::{Expect, Refusal};
use super::{Allocation, Model, Shadow, Stage};
use crate::Rng;

pub(super) fn some_limits(rng: &mut Rng) -> PassLimits {
    match rng.below(3) {
        0 => PassLimits::NONE,
        1 => PassLimits::bytes(rng.below(16 << 10)),
        _ => PassLimits::bytes(16 << 10).moves(rng.below(6)),
    }
}

pub(super) fn assert_within(pass: Option<Pass>, limits: PassLimits) {
    let within = |pass: Pass| pass.moved_bytes <= limits.bytes && pass.moves <= limits.moves;
    assert!(pass.is_none_or(within), "{pass:?} is over {limits:?}");
}

impl Model {
    pub(super) fn reserve(&mut self, lane: usize, rng: &mut Rng) {
        if self.live.len() >= self.setup.most_live {
            self.free(rng.index(self.live.len()));
        }
        let size = if rng.one_in(50) { 0 } else { rng.size(self.setup.largest_request) };
        let align = if rng.one_in(8) { 1 << rng.below(12) } else { 1 };
        let other = [Memory::Upload, Memory::Readback, Memory::Uniform];
        let memory = if rng.one_in(12) { rng.pick(&other) } else { Memory::Device };
        let lasting = [Lifetime::Persistent, Lifetime::Persistent, Lifetime::Dedicated];
        let lifetime = if rng.one_in(8) { rng.pick(&lasting) } else { Lifetime::Transient };
        let (wait, streamed, form) = (rng.one_in(8), !rng.one_in(5), rng.below(8));

        let (stream, early) = (self.lanes[lane].stream.clone(), Handle::new());
        let mut request = Request::new(size).align(align).memory(memory).wait(wait);
        let scope = rng.one_in(8).then(|| self.manager.scope(lifetime));
        request = if scope.is_none() { request.lifetime(lifetime) } else { request };
        request = if streamed { request.stream(&stream) } else { request };
        request = if rng.one_in(8) { request.handle(&early).label("early") } else { request };
        let answer = match form {
            0 => self.manager.try_reserve(request),
            1 => self.manager.reserve(request).map(Some),
            _ => {
                (self.may_move, self.may_block) =
                    (!self.is_recording(), !streamed || self.setup.park);
                let queue = self.copy_queue(rng);
                self.manager.reserve_moving(request, &mut self.copies[queue]).map(Some)
            }
        };
        self.may_block |= wait && form > 0;

        let staging = matches!(memory, Memory::Upload | Memory::Readback);
        let is_pooled = memory == Memory::Device && lifetime != Lifetime::Dedicated;
        let span = self.setup.limits.span.filter(|_| self.setup.layout == Layout::Stable);
        // A pool can have more arenas, but no more spans.
        let lacks_addresses = span.is_some_and(|span| is_pooled && span.max_size < 1 << 20);
        let largest = match self.setup.limits.max_page_size {
            _ if is_pooled && matches!(self.setup.layout, Layout::Arena | Layout::Stable) => {
                u64::MAX
            }
            largest if staging => largest.min(self.setup.staging_cap),
            largest => largest,
        };
        let short = staging
            || lacks_addresses
            || self.budget.is_some()
            || self.setup.is_cramped()
            || self.is_recording();
        let expect = Expect::SUCCESS.must(Refusal::TooBig, size > largest);
        let Some(Some(handle)) = self.judge(answer, expect.may(Refusal::Full, short && form > 0))
        else {
            assert!(!early.has_memory(), "a refused request gave a handle memory");
            return;
        };
        self.adopt(handle, size, align, memory).claims[lane].inherits =
            streamed && self.lanes[lane].is_open();
        match rng.below(4) {
            0 => {}
            // Pages stay unbacked only if most allocations are never touched.
            _ if self.setup.lazy && !rng.one_in(8) => {}
            1 if !streamed => self.write(self.live.len() - 1, rng),
            _ => self.use_in(lane, self.live.len() - 1, rng),
        }
    }

    /// Adds a new allocation to those that the model knows.
    pub(super) fn adopt(
        &mut self,
        handle: Handle,
        size: u64,
        align: u64,
        memory: Memory,
    ) -> &mut Allocation {
        self.counts.allocations += 1;
        self.live.push_mut(Allocation {
            mappings: Vec::new(),
            mapping_mut: None,
            bindings: Vec::new(),
            handle,
            size,
            align: align.max(self.setup.limits.alignment),
            memory,
            shadow: Shadow::new(size, self.setup.holds_floats),
            failed: false,
            may_be_unfilled: false,
            claims: Default::default(),
            seen: None,
            fixed: false,
        })
    }

    pub(super) fn resize(&mut self, index: usize, rng: &mut Rng) {
        let (queue, it) = (self.copy_queue(rng), &self.live[index]);
        let size = match rng.below(4) {
            0 => rng.size(self.setup.largest_request),
            _ => it.size + rng.below(it.size / 4 + 64),
        };
        let size = size.clamp(1, 2 * self.setup.largest_request);
        let is_captured = self.captured.iter().any(|(id, ..)| *id == it.handle.id());
        let is_held =
            !(it.bindings.is_empty() && it.mappings.is_empty() && it.mapping_mut.is_none());
        let is_barred = self.setup.layout == Layout::Stable || it.memory != Memory::Device;
        let has_limit = self.budget.is_some() || self.setup.is_cramped() || self.is_recording();
        let expect = Expect::SUCCESS
            .must(Refusal::Invalid, is_barred || is_held || is_captured)
            .may(Refusal::Invalid, !self.guards.is_empty() || self.has_company)
            .must(Refusal::Empty, it.size == 0)
            .may(Refusal::TooBig, size > self.setup.limits.max_page_size)
            .may(Refusal::Unsubmitted, self.has_company || self.lanes.iter().any(|it| it.is_open()))
            .may(Refusal::Capturing, self.is_recording())
            .may(Refusal::Full, has_limit);
        (self.may_move, self.may_block) = (!self.is_recording(), true);
        let moves = self.journal.moves();
        let answer = self.manager.resize(&it.handle, size, &mut self.copies[queue]);
        // In any layout the allocation itself may move, once.
        self.counts.moving_resizes += u64::from(!self.has_company && self.journal.moves() > moves);
        if self.judge(answer, expect).is_some() {
            let it = &mut self.live[index];
            self.counts.growths += u64::from(size > it.size);
            it.shadow.resize(size as usize);
            it.size = size;
            let undone = self.lanes.iter_mut().flat_map(|lane| &mut lane.undo);
            undone
                .filter(|old| old.0 == it.handle.id())
                .for_each(|old| old.1.resize(size as usize));
            // The model marks whole allocations only, and new bytes have no mark.
            if self.live[index].failed {
                self.mark(index);
            }
        }
        assert_eq!(self.manager.size(&self.live[index].handle), Ok(self.live[index].size));
    }

    pub(super) fn free(&mut self, index: usize) {
        let id = self.live.remove(index).handle.id();
        if self.captured.iter().any(|(captured, ..)| *captured == id) {
            self.drop_capture();
        }
    }

    pub(super) fn drop_capture(&mut self) {
        self.stage = Stage::None;
        self.captured.clear();
    }

    pub(super) fn bind(&mut self, index: usize, rng: &mut Rng) {
        if rng.one_in(2) {
            self.live.iter_mut().for_each(|allocation| drop(allocation.bindings.pop()));
        } else {
            let binding = self.judge(self.manager.bind(&self.live[index].handle), Expect::SUCCESS);
            let allocation = &mut self.live[index];
            assert!(binding.is_none() || !allocation.handle.can_mut());
            allocation.bindings.extend(binding);
        }
    }

    pub(super) fn guard(&mut self, index: usize, rng: &mut Rng) {
        let Allocation { handle, size, memory, .. } = &self.live[index];
        if self.guards.len() < 2 && rng.one_in(3) {
            // Events name the driver allocation, which the pages of the other pools may share.
            let alone = *memory == Memory::Device && self.setup.layout != Layout::Exclusive;
            let page = self.manager.location(handle).ok().filter(|_| alone).map(|at| at.page);
            let expect = Expect::SUCCESS.must(Refusal::Empty, *size == 0);
            let expect = expect.must(Refusal::Invalid, self.setup.layout == Layout::Stable);
            let guard = self.judge(self.manager.guard_page(handle), expect);
            self.guards.extend(guard.map(|guard| (guard, page)));
        } else {
            self.guards.pop();
        }
        // Another thread's events may come between the manager's learning of it and the journal's.
        if !self.has_company {
            self.journal.set_guarded(self.guards.iter().filter_map(|(_, page)| *page).collect());
        }
    }

    pub(super) fn mark(&mut self, index: usize) {
        let allocation = &mut self.live[index];
        self.manager.mark_failed_with(&allocation.handle, .., Arc::new(fmt::Error)).unwrap();
        allocation.failed = allocation.size > 0;
        allocation.claims.iter_mut().for_each(|claim| claim.clears = false);
    }

    pub(super) fn set_budget(&mut self, budget: Option<u64>) {
        self.budget = budget;
        self.journal.set_budget(budget);
        self.judge(self.manager.set_budget(budget), Expect::SUCCESS);
    }

    /// Lets the present step clean up, and says how that must end.
    pub(super) fn allow_cleanup(&mut self) -> Expect {
        self.may_move = !self.is_recording();
        Expect::SUCCESS.must(Refusal::Capturing, self.is_recording())
    }

    pub(super) fn cleanup(&mut self, rng: &mut Rng) {
        let (expect, queue) = (self.allow_cleanup(), self.copy_queue(rng));
        self.may_block = true;
        let answer = self.manager.cleanup(&mut self.copies[queue]);
        self.judge(answer, expect);
    }

    pub(super) fn pass(&mut self, rng: &mut Rng) {
        let (expect, queue, limits) =
            (self.allow_cleanup(), self.copy_queue(rng), some_limits(rng));
        let answer = self.manager.cleanup_pass(limits, &mut self.copies[queue]);
        assert_within(self.judge(answer, expect), limits);
    }

    pub(super) fn poll(&mut self, chosen: Option<usize>, rng: &mut Rng) {
        let (form, chosen) = (rng.below(6), chosen.map(|index| &self.live[index]));
        self.may_block = form < 2;
        let (answer, expect) = match (form, chosen) {
            (0, _) => (self.manager.synchronize(), Expect::SUCCESS),
            (1, Some(it)) => (self.manager.wait(&it.handle), it.conflicts(None, true)),
            _ => (self.manager.poll(), Expect::SUCCESS),
        };
        self.judge(answer, expect);
    }
}
