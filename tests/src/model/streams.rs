//! The model's steps on streams: batches, recorded passes and captures.
//!
//! A batch changes the shadow as it is recorded, and changes it back if it is given up. Nobody else
//! can see those bytes meanwhile, since the manager must refuse them.

use restow::storage::{PageId, StorageError};
use restow::{Access, Batch, NewPages, Resolved};

use super::expect::{Expect, Refusal};
use super::lane::Lane;
use super::memory::{assert_within, some_limits};
use super::{Claim, Model, Stage};
use crate::Rng;

pub(super) const ACCESSES: [Access; 4] =
    [Access::Read, Access::Read, Access::Write, Access::Overwrite];

impl Model {
    /// Takes the lane's batch, which is opened if need be. The caller puts it back.
    fn batch(&mut self, lane: usize) -> Option<Batch> {
        let open = self.lanes[lane].batch.take();
        open.or_else(|| self.judge(self.manager.begin(&self.lanes[lane].stream), Expect::SUCCESS))
    }

    fn expect_use(&self, lane: usize, index: usize, access: Access) -> Expect {
        let (it, write) = (&self.live[index], access != Access::Read);
        it.bars(Some(lane), write).and(it.conflicts(Some(lane), write))
    }

    fn add_work(
        &mut self,
        lane: usize,
        index: usize,
        (at, access): (&Resolved<PageId>, Access),
        rng: &mut Rng,
    ) {
        let (it, open) = (&mut self.live[index], &mut self.lanes[lane]);
        assert!(at.offset % it.align == 0 && at.size == it.size, "{at:?}");
        open.uses_staging |= it.is_staging();
        let claim = &mut it.claims[lane];
        claim.reads = true;
        claim.clears |= it.failed && access == Access::Overwrite;
        if access != Access::Overwrite {
            it.shadow.expect(at, &mut open.commands);
        }
        if access != Access::Read {
            if !std::mem::replace(&mut claim.writes, true) {
                open.undo.push((it.handle.id(), it.shadow.clone()));
            }
            let part = access == Access::Write;
            let span = if part { it.shadow.some_span(rng) } else { it.shadow.whole() };
            it.shadow.write(at, span, &mut open.commands, rng);
        }
    }

    pub(super) fn use_in(&mut self, lane: usize, index: usize, rng: &mut Rng) {
        self.access_in(lane, index, rng.pick(&ACCESSES), rng);
    }

    pub(super) fn access_in(&mut self, lane: usize, index: usize, access: Access, rng: &mut Rng) {
        let Some(mut batch) = self.batch(lane) else { return };
        let it = &self.live[index];
        let expect = self.expect_use(lane, index, access).must(Refusal::Empty, it.size == 0);
        if let Some(at) =
            self.judge(self.manager.resolve_in(&mut batch, &it.handle, access), expect)
        {
            self.add_work(lane, index, (&at, access), rng);
        }
        self.lanes[lane].batch = Some(batch);
    }

    pub(super) fn submit(&mut self, lane: usize) {
        let open = &mut self.lanes[lane];
        let Some(batch) = open.batch.take() else { return };
        let (commands, moves) = (std::mem::take(&mut open.commands), self.journal.moves());
        let answer =
            self.manager.submit(batch, |waits, signal| open.queue.execute(commands, waits, signal));
        self.may_move = open.has_moves && !self.is_recording();
        self.counts.recorded_moves += self.journal.moves() - moves;
        let submitted = self.judge(answer, Expect::SUCCESS).is_some();
        self.close(lane, submitted);
    }

    pub(super) fn give_up(&mut self, lane: usize, refused: bool) {
        if let Some(batch) = self.lanes[lane].batch.take().filter(|_| refused) {
            let answer = self.manager.submit(batch, |_, _| Err(StorageError::Unsupported("this")));
            self.judge(answer, Expect::SUCCESS.must(Refusal::Unsupported, true));
        }
        self.close(lane, false);
    }

    fn close(&mut self, lane: usize, submitted: bool) {
        let open = &mut self.lanes[lane];
        (open.commands, open.has_moves, open.uses_staging) = Default::default();
        for (id, shadow) in std::mem::take(&mut open.undo).into_iter().filter(|_| !submitted) {
            if let Some(index) = self.index_of(id) {
                self.live[index].shadow = shadow;
            }
        }
        for allocation in &mut self.live {
            let Claim { clears, reads, .. } = std::mem::take(&mut allocation.claims[lane]);
            allocation.failed &= !(clears && submitted);
            allocation.fixed &= !reads || allocation.claims.iter().any(|claim| claim.reads);
        }
    }

    pub(super) fn restream(&mut self, lane: usize, rng: &mut Rng) {
        self.give_up(lane, false);
        let (queue, mut timeline) = (self.device.queue(), self.device.timeline());
        if rng.one_in(3) {
            // The old timeline serves again, once the stream that had it is gone.
            self.device.finish();
            let spare = Lane::new(&self.manager, &self.faults, queue.clone(), timeline);
            let Some(spare) = self.judge(spare, Expect::SUCCESS) else { return };
            timeline = std::mem::replace(&mut self.lanes[lane], spare).timeline;
        }
        let new = Lane::new(&self.manager, &self.faults, queue, timeline);
        if let Some(new) = self.judge(new, Expect::SUCCESS) {
            self.lanes[lane] = new;
        }
    }

    pub(super) fn record(&mut self, lane: usize, rng: &mut Rng) {
        let (Some(mut batch), limits) = (self.batch(lane), some_limits(rng)) else { return };
        let (expect, open) = (self.allow_cleanup(), &mut self.lanes[lane]);
        let recorder = &mut self.faults.recorder(&mut open.commands);
        let answer = self.manager.record_pass(limits, &mut batch, recorder);
        (open.batch, open.has_moves, self.may_move) = (Some(batch), true, false);
        assert_within(self.judge(answer, expect), limits);
    }

    pub(super) fn capture(&mut self, index: usize, rng: &mut Rng) {
        self.stage = match std::mem::take(&mut self.stage) {
            Stage::None => {
                (self.may_block, self.may_move) = (true, true);
                let (pages, queue) =
                    (rng.pick(&[NewPages::Allow, NewPages::Forbid]), self.copy_queue(rng));
                let answer = self.manager.begin_capture(pages, &mut self.copies[queue]);
                self.judge(answer, Expect::SUCCESS).map_or(Stage::None, Stage::Recording)
            }
            Stage::Recording(mut recording) => {
                for index in (index..self.live.len()).take(3) {
                    let (it, access) = (&self.live[index], rng.pick(&ACCESSES));
                    let (id, expect) =
                        (it.handle.id(), Expect::SUCCESS.must(Refusal::Empty, it.size == 0));
                    if self.captured.iter().all(|(captured, ..)| *captured != id) {
                        let answer =
                            self.manager.resolve_captured(&mut recording, &it.handle, access);
                        let at = self.judge(answer, expect);
                        self.captured.extend(at.map(|at| (id, at, access)));
                    }
                }
                match rng.one_in(4) {
                    true => Stage::Recording(recording),
                    false => Stage::Finished(recording.finish()),
                }
            }
            Stage::Finished(_) if rng.one_in(3) => return self.drop_capture(),
            finished => finished,
        };
    }

    pub(super) fn replay(&mut self, lane: usize, rng: &mut Rng) {
        let Some(mut batch) = self.batch(lane) else { return };
        if let Stage::Finished(capture) = &self.stage {
            let uses = self.captured.iter().cloned();
            let uses: Vec<_> =
                uses.map(|(id, at, access)| (self.index_of(id).unwrap(), at, access)).collect();
            let expects =
                uses.iter().map(|&(index, _, access)| self.expect_use(lane, index, access));
            let expect = expects.fold(Expect::SUCCESS, Expect::and);
            if self.judge(self.manager.replay(&mut batch, capture), expect).is_some() {
                uses.iter().for_each(|(index, at, access)| {
                    self.add_work(lane, *index, (at, *access), rng)
                });
            }
        }
        self.lanes[lane].batch = Some(batch);
    }
}
