//! The model's steps for spilling: operations, hints and sleep.

use restow::{Access, Error, Hint, Layout, Memory, Request};

use super::Model;
use super::expect::{Expect, Refusal};
use super::streams::ACCESSES;
use crate::Rng;

impl Model {
    /// Lets the present step send allocations to the host and back, and says how that may end.
    fn allow_trips(&mut self) -> Expect {
        let may_travel = self.setup.park || self.manager.report().parked_bytes > 0;
        (self.may_block, self.may_move) = (may_travel, !self.is_recording());
        Expect::SUCCESS.may(Refusal::Full, may_travel)
    }

    pub(super) fn end_operations(&mut self) {
        self.operations.clear();
    }

    /// Most operations take the allocations in turn, so that the manager has something to foresee.
    pub(super) fn operate(&mut self, lane: usize, index: usize, rng: &mut Rng) {
        if self.operations.len() > 1 || !rng.one_in(4) {
            self.end_operations();
        }
        self.counts.operations += 1;
        let in_turn = self.counts.operations as usize % self.live.len();
        let mut operands = vec![(in_turn, Access::Read)];
        if rng.one_in(3) {
            operands.push((index, rng.pick(&ACCESSES)));
            operands.push((rng.index(self.live.len()), rng.pick(&ACCESSES)));
        }

        let (form, largest) = (rng.below(8), self.setup.limits.max_page_size);
        let has_result = form % 4 == 0 && self.live.len() < self.setup.most_live;
        let size = has_result.then(|| rng.size(self.setup.largest_request).min(largest));
        let results: Vec<_> = size.into_iter().map(Request::new).collect();
        let expect = self.allow_trips().may(Refusal::Capturing, self.is_recording());
        let expect = expect.may(Refusal::Full, has_result);
        self.may_block |= has_result;
        let queue = self.copy_queue(rng);
        let named: Vec<_> =
            operands.iter().map(|&(it, how)| (&self.live[it].handle, how)).collect();
        let was_here: Vec<_> = operands.iter().map(|&(it, _)| !self.is_parked(it)).collect();
        let (manager, queue) = (&self.manager, &mut self.copies[queue]);
        let alone = |resident| (resident, Vec::new());
        let answer = match form {
            // A submission that fails ends the operation before anything has moved.
            0 => match manager.prepare(&named, &results, queue, || Err(Error::BatchOpen)) {
                Err(Error::BatchOpen) => Ok(None),
                prepared => prepared.map(Some),
            },
            1 => manager.try_make_resident(&named).map(|resident| resident.map(alone)),
            2..5 => manager.prepare(&named, &results, queue, || Ok(())).map(Some),
            _ => manager.make_resident(&named, queue).map(alone).map(Some),
        };
        let answer = self.judge(answer, expect).flatten();
        for (&(it, _), was_here) in operands.iter().zip(was_here) {
            let is_overwritten =
                operands.iter().all(|&(other, how)| other != it || how == Access::Overwrite);
            let it = &mut self.live[it];
            it.may_be_unfilled |= is_overwritten && (!was_here || self.has_company);
            if answer.is_some() {
                it.may_be_unfilled &= is_overwritten || it.claims.iter().any(|claim| claim.writes);
            }
        }
        let Some((resident, results)) = answer else { return };
        for (handle, size) in results.into_iter().zip(size) {
            operands.push((self.live.len(), Access::Overwrite));
            self.adopt(handle, size, 1, Memory::Device);
        }
        let ids = operands.iter().map(|&(it, _)| self.live[it].handle.id());
        self.operations.push((resident, ids.collect()));
        self.check_operands();

        // An operation that is given up has overwritten nothing.
        if rng.one_in(8) {
            let promised = operands.iter().filter(|&&(it, _)| self.live[it].may_be_unfilled);
            self.counts.given_up_overwrites += promised.count() as u64;
            return;
        }
        operands.into_iter().for_each(|(it, access)| self.access_in(lane, it, access, rng));
        if rng.one_in(2) {
            self.submit(lane);
            self.may_move = !self.is_recording();
        }
    }

    fn is_parked(&self, index: usize) -> bool {
        self.manager.location(&self.live[index].handle) == Err(Error::Parked)
    }

    /// Only a trade that the driver cuts short takes an open operation's operands away.
    pub(super) fn check_operands(&self) {
        if self.faults.struck() == 0 && !self.setup.is_cramped() && self.setup.budget == self.budget
        {
            let operands = self.operations.iter().flat_map(|(_, ids)| ids);
            let mut operands = operands.filter_map(|&id| self.index_of(id));
            assert!(
                self.has_company || !operands.any(|it| self.is_parked(it)),
                "an operand has left"
            );
        }
    }

    pub(super) fn hint(&mut self, index: usize, rng: &mut Rng) {
        let hint = rng.pick(&[Hint::Soon, Hint::Cold]);
        self.manager.hint(&self.live[index].handle, hint).unwrap();
    }

    /// A manager that does not spill mostly wakes at once, as little else would bring its allocations back.
    pub(super) fn sleep_or_wake(&mut self, rng: &mut Rng) {
        let (sleeps, spills) = (rng.one_in(2), self.setup.spill.is_some());
        if sleeps {
            self.sleep(rng);
        }
        if !sleeps || !(spills || rng.one_in(8)) {
            let expect = self.allow_trips().must(Refusal::Capturing, self.is_recording());
            let queue = self.copy_queue(rng);
            let answer = self.manager.wake(&mut self.copies[queue]);
            self.may_block = true;
            self.judge(answer, expect);
        }
    }

    fn sleep(&mut self, rng: &mut Rng) {
        let host_may_fill = self.setup.spill.is_some() || self.setup.is_cramped();
        let expect = self.allow_cleanup().may(Refusal::Full, host_may_fill);
        let expect = expect.must(Refusal::Invalid, self.setup.layout == Layout::Stable);
        let queue = self.copy_queue(rng);
        let answer = self.manager.sleep(&mut self.copies[queue]);
        self.may_block = true;
        let captured = self.captured.iter().filter_map(|(id, ..)| self.index_of(*id));
        self.counts.sleeping_captures += captured.filter(|&it| self.is_parked(it)).count() as u64;
        let is_all_free = self.guards.is_empty()
            && self.operations.is_empty()
            && !self.lanes.iter().any(|lane| lane.is_open());
        let Some(asleep) = self.judge(answer, expect).filter(|_| is_all_free && !self.has_company)
        else {
            return;
        };
        let mut staying = 0;
        for (index, it) in self.live.iter().enumerate().filter(|(_, it)| !it.is_staging()) {
            let is_held =
                !(it.bindings.is_empty() && it.mappings.is_empty() && it.mapping_mut.is_none());
            let leaves = it.memory == Memory::Device && it.size > 0 && !is_held;
            let is_captured = self.captured.iter().any(|(id, ..)| *id == it.handle.id());
            if !(leaves && is_captured && self.setup.layout == Layout::Arena) {
                assert_eq!(self.is_parked(index), leaves && !is_captured, "{asleep}");
            }
            staying += if self.is_parked(index) { 0 } else { it.size };
        }
        assert_eq!(asleep.bound_bytes + asleep.captured_bytes + asleep.uniform_bytes, staying);
        assert!(
            asleep.in_use_bytes == 0 && (staying > 0 || asleep.reserved_bytes == 0),
            "{asleep}"
        );
    }
}
