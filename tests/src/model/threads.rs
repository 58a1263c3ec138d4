//! Models on several threads that share one manager.
//!
//! Each owns some of the allocations, and makes every kind of call while the others move and park
//! them. It still knows every byte of its own, but no longer who blocks or how much room is left.

use std::sync::{PoisonError, RwLock};

use super::{Kind, Model, Op};

impl Model {
    /// Deals the allocations out to a thread for each list, runs the lists at once with a
    /// [check](Self::check) after every `check_every` steps, and gathers what is left.
    pub fn run_on_threads(&mut self, lists: Vec<Vec<Op>>, check_every: usize) {
        self.settle();
        let mut others = std::mem::take(&mut self.companions);
        others.resize_with(lists.len().saturating_sub(1), || self.companion());
        let live = std::mem::take(&mut self.live);
        let mut all: Vec<&mut Self> = [&mut *self].into_iter().chain(&mut others).collect();
        let count = all.len();
        live.into_iter().enumerate().for_each(|(index, it)| all[index % count].live.push(it));

        let floor = &RwLock::new(());
        std::thread::scope(|scope| {
            for (thread, (model, mut ops)) in all.into_iter().zip(lists).enumerate() {
                // The journal knows of one budget.
                ops.retain(|op| thread == 0 || op.kind != Kind::Budget);
                scope.spawn(move || model.run_in_company(&ops, check_every, floor));
            }
        });

        for other in &mut others {
            other.settle();
            self.live.append(&mut other.live);
            self.counts.allocations += std::mem::take(&mut other.counts.allocations);
            self.counts.refusals += std::mem::take(&mut other.counts.refusals);
        }
        self.companions = others;
        self.settle();
        self.live.sort_by_key(|it| it.handle.id());
        self.live.iter_mut().for_each(|it| it.seen = None);
        self.set_company(false);
        self.check();
        while self.live.len() > self.setup.most_live {
            self.free(0);
        }
    }

    fn set_company(&mut self, has_company: bool) {
        self.has_company = has_company;
        self.copies.iter_mut().for_each(|queue| queue.pauses = has_company);
    }

    fn companion(&self) -> Self {
        let Self { manager, setup, device, faults, journal, .. } = self;
        let (device, faults, journal) = (device.clone(), faults.clone(), journal.clone());
        Self::of(manager.clone(), setup.clone(), device, faults, journal)
    }

    fn run_in_company(&mut self, ops: &[Op], check_every: usize, floor: &RwLock<()>) {
        self.set_company(true);
        for ops in ops.chunks(check_every) {
            for &op in ops {
                if self.must_run_alone(op) {
                    let _alone = floor.write().unwrap_or_else(PoisonError::into_inner);
                    self.step(op);
                } else {
                    let _shared = floor.read().unwrap_or_else(PoisonError::into_inner);
                    self.step(op);
                }
            }
            self.check();
        }
    }

    fn must_run_alone(&self, op: Op) -> bool {
        match op.kind {
            // The manager and the journal must learn of it at the same moment.
            Kind::Budget => true,
            // The device would report the harmless race that `Manager::record_pass` describes.
            Kind::Submit | Kind::Operate => self.lanes.iter().any(|lane| lane.has_moves),
            _ => false,
        }
    }
}
