//! Every kind of intrusion, between every two steps of a move.

use restow::storage::StorageError;
use restow::storage::faults::Fault;
use restow::{Binding, Config, Error, Location, PassLimits};

use crate::rig::{Filled, Job, PIECE, Rig, Runtime};

#[derive(Clone, Copy, Debug)]
enum Step {
    Record,
    /// Submits the batch that holds the recorded pass.
    Submit,
    /// A pass that the manager submits.
    Pass,
    Run,
    Poll,
}

#[derive(Clone, Copy, Debug)]
enum Intrusion {
    HostWrite,
    /// A write on another stream, submitted at once or after the move's last step.
    Write,
    OpenWrite,
    Binding,
    /// A drop, and a new allocation in its stead.
    Drop,
    Mark,
    /// The back end's next call fails, and any batch with a recorded pass is given up.
    Failure,
}

struct Scene<B: Runtime> {
    source: Filled,
    kept: Vec<Filled>,
    bound: Vec<(Binding, Location)>,
    moving: Option<Job<B>>,
    writing: Option<Job<B>>,
    rig: Rig<B>,
}

impl<B: Runtime> Scene<B> {
    fn step(&mut self, step: Step) {
        let rig = &mut self.rig;
        let answer = match step {
            Step::Record => {
                let Job { batch, work, .. } = self.moving.as_mut().unwrap();
                B::record_pass(rig, PassLimits::NONE, batch, work).map(drop)
            }
            Step::Submit => return self.moving.take().into_iter().for_each(|job| rig.submit(job)),
            Step::Pass => rig.manager.cleanup_pass(PassLimits::NONE, &mut rig.queue).map(drop),
            Step::Run => return rig.backend.run(),
            Step::Poll => rig.manager.poll(),
        };
        assert!(answer.is_ok() || (answer == Err(Error::TimedOut) && rig.faults.struck() == 1));
    }

    /// Strikes every other allocation, so that some moves are hit and some are not.
    fn intrude(&mut self, intrusion: Intrusion) {
        let Self { rig, source, .. } = self;
        let victims = self.kept.iter_mut().skip(1).step_by(2);
        match intrusion {
            Intrusion::HostWrite => victims.for_each(|it| *it = rig.fill(it.handle.clone())),
            Intrusion::Write | Intrusion::OpenWrite => {
                let mut job = rig.begin(1);
                victims.for_each(|it| rig.copy(&mut job, source, it));
                match intrusion {
                    Intrusion::Write => rig.submit(job),
                    _ => self.writing = Some(job),
                }
            }
            Intrusion::Binding => self.bound.extend(victims.map(|Filled { handle, .. }| {
                (rig.manager.bind(handle).unwrap(), rig.manager.location(handle).unwrap())
            })),
            Intrusion::Drop => victims.for_each(|it| {
                it.handle = restow::Handle::new();
                let handle = rig.manager.reserve(PIECE).unwrap();
                *it = rig.fill(handle);
            }),
            Intrusion::Mark => {
                let cause = std::sync::Arc::new(std::fmt::Error);
                victims.for_each(|it| {
                    rig.manager.mark_failed_with(&it.handle, .., cause.clone()).unwrap()
                })
            }
            Intrusion::Failure => {
                rig.faults.inject(Fault::once(StorageError::TimedOut));
                // A batch that has recorded nothing yet is kept, so that recording is what fails.
                self.moving
                    .take_if(|_| rig.faults.calls_of(restow::storage::faults::Call::Record) > 0);
            }
        }
    }

    fn finish(self, intrusion: Intrusion) {
        let Self { mut rig, source, mut kept, bound, writing, .. } = self;
        rig.faults.heal();
        writing.into_iter().for_each(|job| rig.submit(job));
        for (binding, location) in bound {
            assert_eq!(rig.manager.location(binding.handle()), Ok(location));
        }
        if let Intrusion::Mark = intrusion {
            kept.retain(|it| !matches!(rig.bytes(&it.handle), Err(Error::FailedWith(_))));
            assert_eq!(kept.len(), 4);
        }
        rig.assert_intact(kept.iter().chain([&source]));
        rig.cleanup();
        assert!(rig.journal.moves() > 0 || matches!(intrusion, Intrusion::Drop));
        rig.assert_intact(&kept);
        drop((kept, source));
        rig.assert_nothing_leaks();
    }
}

fn try_all<B: Runtime>(device: &B::Device, steps: &[Step]) {
    use Intrusion::{Binding, Drop, Failure, HostWrite, Mark, OpenWrite, Write};
    for layout in B::compacting() {
        for gap in 0..steps.len() {
            for intrusion in [HostWrite, Write, OpenWrite, Binding, Drop, Mark, Failure] {
                println!("{layout}: {intrusion:?} before {:?}, step {gap}", steps[gap]);
                let mut rig = Rig::<B>::new(device, Config::new().layout(layout));
                let (source, kept) = (rig.filled(PIECE), rig.fragment());
                let moving = matches!(steps[0], Step::Record).then(|| rig.begin(0));
                let mut scene =
                    Scene { source, kept, bound: Vec::new(), moving, writing: None, rig };
                steps[..gap].iter().for_each(|&step| scene.step(step));
                // With no intrusion yet, the move that the test is about must really be under way.
                assert!(gap < 2 || scene.rig.journal.moves() > 0);
                scene.intrude(intrusion);
                steps[gap..].iter().for_each(|&step| scene.step(step));
                scene.finish(intrusion);
            }
        }
    }
}

pub(crate) fn anything_may_happen_between_two_steps_of_a_recorded_move<B: Runtime>(
    device: &B::Device,
) {
    try_all::<B>(device, &[Step::Record, Step::Submit, Step::Run, Step::Poll]);
}

pub(crate) fn anything_may_happen_between_two_steps_of_a_submitted_move<B: Runtime>(
    device: &B::Device,
) {
    try_all::<B>(device, &[Step::Pass, Step::Run, Step::Poll, Step::Pass]);
}
