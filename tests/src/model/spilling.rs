//! The model's steps for spilling: operations, hints and sleep.

use restow::{Access, Error, Hint, Memory};

use super::Model;
use super::expect::{Expect, Refusal};
use super::streams::ACCESSES;
use crate::Rng;

impl Model {
    /// Lets the present step send allocations to the host and back, and says how that may end.
    fn allow_trips(&mut self) -> Expect {
        (self.may_block, self.may_move) = (self.setup.park, !self.is_recording());
        Expect::SUCCESS.may(Refusal::Full, self.setup.park)
    }

    /// Most operations take the allocations in turn, so that the manager has something to foresee.
    pub(super) fn operate(&mut self, lane: usize, index: usize, rng: &mut Rng) {
        if self.operations.len() > 1 || !rng.one_in(4) {
            self.operations.clear();
        }
        self.counts.operations += 1;
        let in_turn = self.counts.operations as usize % self.live.len();
        let mut operands = vec![(in_turn, Access::Read)];
        if rng.one_in(3) {
            operands.push((index, rng.pick(&ACCESSES)));
            operands.push((rng.index(self.live.len()), rng.pick(&ACCESSES)));
        }

        let expect = self.allow_trips().may(Refusal::Capturing, self.is_recording());
        let queue = self.copy_queue(rng);
        let named: Vec<_> =
            operands.iter().map(|&(it, how)| (&self.live[it].handle, how)).collect();
        let was_here: Vec<_> = operands.iter().map(|&(it, _)| !self.is_parked(it)).collect();
        let answer = match rng.one_in(4) {
            true => self.manager.try_make_resident(&named),
            false => self.manager.make_resident(&named, &mut self.copies[queue]).map(Some),
        };
        let Some(Some(resident)) = self.judge(answer, expect) else { return };
        let ids = operands.iter().map(|&(it, _)| self.live[it].handle.id());
        self.operations.push((resident, ids.collect()));
        self.check_operands();

        for (&(it, _), was_here) in operands.iter().zip(was_here) {
            let is_overwritten =
                operands.iter().all(|&(other, how)| other != it || how == Access::Overwrite);
            if is_overwritten && (!was_here || self.has_company) {
                let shadow = &mut self.live[it].shadow;
                shadow.doubt(shadow.whole());
            }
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

    pub(super) fn sleep_or_wake(&mut self, rng: &mut Rng) {
        if self.setup.spill.is_none() {
            return;
        }
        let expect = self.allow_trips().must(Refusal::Capturing, self.is_recording());
        let queue = self.copy_queue(rng);
        if rng.one_in(2) {
            let answer = self.manager.wake(&mut self.copies[queue]);
            self.judge(answer, expect);
            return;
        }
        let answer = self.manager.sleep(&mut self.copies[queue]);
        let is_all_free = self.guards.is_empty()
            && self.operations.is_empty()
            && self.captured.is_empty()
            && !self.lanes.iter().any(|lane| lane.is_open());
        if self.judge(answer, expect).is_some() && is_all_free && !self.has_company {
            for (index, it) in self.live.iter().enumerate() {
                let is_held =
                    !(it.bindings.is_empty() && it.mappings.is_empty() && it.mapping_mut.is_none());
                let leaves = it.memory == Memory::Device && it.size > 0 && !is_held;
                assert_eq!(self.is_parked(index), leaves);
            }
        }
    }
}
