//! The one call for an operation, on a device that reorders all that it may.

use restow::storage::reorder::{
    Commands, ReorderDevice, ReorderQueue, ReorderStorage, ReorderTimeline,
};
use restow::storage::{StorageError, Wait};
use restow::{
    Access, Config, Error, Handle, Lanes, Layout, Manager, Memory, NewPages, Request, Submit,
};
use restow_tests::{Rng, pattern};

use crate::rig::{KIB, MIB};

struct Recorded {
    commands: Commands,
    timeline: ReorderTimeline,
    queue: ReorderQueue,
    submissions: u64,
}

impl Submit<ReorderStorage> for Recorded {
    fn timeline(&self) -> &ReorderTimeline {
        &self.timeline
    }

    fn submit(
        &mut self,
        waits: &[Wait<ReorderTimeline>],
        signal: &Wait<ReorderTimeline>,
    ) -> Result<(), StorageError> {
        self.submissions += 1;
        self.queue.execute(std::mem::replace(&mut self.commands, Commands::new()), waits, signal)
    }
}

type Two = Lanes<ReorderStorage, Recorded>;

fn two_lanes(config: Config) -> (Two, ReorderDevice) {
    let storage = ReorderStorage::new();
    let (queue, device) = (storage.queue(), storage.device());
    let commands = [(); 2].map(|()| Recorded {
        commands: Commands::new(),
        timeline: device.timeline(),
        queue: device.queue(),
        submissions: 0,
    });
    (Lanes::new(Manager::new(storage, config).unwrap(), queue, commands).unwrap(), device)
}

/// Records work that checks the bytes of `inputs`, and writes those of a new allocation.
fn operate(lanes: &mut Two, lane: usize, inputs: &[&Handle], size: u64) -> Handle {
    let operands: Vec<_> = inputs.iter().map(|&input| (input, Access::Read)).collect();
    let mut operation = lanes.prepare(lane, &operands, &[size.into()]).unwrap();
    let (commands, result) = (&mut lanes.commands(lane).commands, operation.results.remove(0));
    for (input, at) in inputs.iter().zip(&operation.places) {
        commands.expect(at.page, at.offset, pattern(input.id().get(), at.size));
    }
    let at = &operation.places[inputs.len()];
    commands.write(at.page, at.offset, pattern(result.id().get(), size));
    result
}

#[test]
fn two_lanes_share_allocations_that_take_several_times_the_budget() {
    for (layout, seed) in [Layout::Compact, Layout::Arena].into_iter().zip(0..) {
        let config = Config::new().layout(layout).budget(12 * MIB).spill(u64::MAX);
        let ((mut lanes, device), rng) = (two_lanes(config), &mut Rng::new(seed));
        let mut live = vec![operate(&mut lanes, 0, &[], KIB)];
        for _ in 0..200 {
            let inputs = [(); 2].map(|()| &live[rng.index(live.len())]);
            let result = operate(&mut lanes, rng.index(2), &inputs, 1 + rng.below(600 * KIB));
            live.push(result);
            if rng.one_in(3) {
                live.swap_remove(rng.index(live.len()));
            }
        }
        for handle in &live {
            let mut bytes = vec![0; lanes.manager().size(handle).unwrap() as usize];
            lanes.read(handle, 0, &mut bytes).unwrap();
            assert!(bytes == pattern(handle.id().get(), bytes.len() as u64));
        }
        assert!(lanes.manager().report().fetched_bytes > 12 * MIB);
        device.finish();
        device.assert_clean();
    }
}

#[test]
fn a_lane_is_submitted_only_when_something_needs_its_work() {
    let (mut lanes, device) = two_lanes(Config::new());
    let mut last = operate(&mut lanes, 0, &[], KIB);
    (0..100).for_each(|_| last = operate(&mut lanes, 0, &[&last], KIB));
    let submissions = |lanes: &mut Two| [0, 1].map(|lane| lanes.commands(lane).submissions);
    lanes.resize(&last, KIB).unwrap();
    assert_eq!(submissions(&mut lanes), [0, 0]);

    let other = operate(&mut lanes, 1, &[&last], KIB);
    assert_eq!(submissions(&mut lanes)[0], 1);
    lanes.write(&other, 0, &[7; 8]).unwrap();
    let mut bytes = [0; 8];
    lanes.read(&other, 0, &mut bytes).unwrap();
    assert_eq!(bytes, [7; 8]);
    device.assert_clean();
}

#[test]
fn misuse_of_lanes_is_refused() {
    let (mut lanes, _) = two_lanes(Config::new());
    assert!(matches!(lanes.prepare(2, &[], &[]), Err(Error::Invalid(_))));
    assert!(matches!(lanes.end_capture(), Err(Error::Invalid(_))));
    assert_eq!(lanes.prepare(0, &[], &[0.into()]).unwrap().places[0].size, 0);
    lanes.begin_capture(NewPages::Allow).unwrap();
    assert_eq!(lanes.begin_capture(NewPages::Allow), Err(Error::Capturing));
}

#[test]
fn a_write_goes_in_parts_and_a_request_past_the_staging_cap_names_it() {
    let (mut lanes, _) = two_lanes(Config::new().staging_cap(MIB));
    let (handle, bytes) = (lanes.reserve(1, 5 * MIB).unwrap(), pattern(1, 5 * MIB));
    lanes.write(&handle, 0, &bytes).unwrap();
    let mut found = vec![0; bytes.len()];
    lanes.read(&handle, 0, &mut found).unwrap();
    assert!(found == bytes);
    let refusal =
        lanes.manager().reserve(Request::new(5 * MIB).memory(Memory::Upload)).unwrap_err();
    assert!(refusal.to_string().contains("`Config::staging_cap`"), "{refusal}");
}

#[test]
fn a_reserve_meets_a_lowered_budget_once_the_pin_that_blocked_it_has_ended() {
    let config = Config::new().layout(Layout::Arena).budget(32 * MIB).spill(u64::MAX);
    let (mut lanes, _device) = two_lanes(config);
    let mut all: Vec<_> = (0..28).map(|_| operate(&mut lanes, 0, &[], MIB)).collect();
    let manager = lanes.manager().clone();
    let last = all.iter().max_by_key(|it| manager.location(it).unwrap().offset).unwrap();
    let binding = manager.bind(last).unwrap();
    manager.set_budget(Some(16 * MIB)).unwrap();
    all.push(lanes.reserve(0, MIB).unwrap());
    assert!(manager.report().reserved_bytes > 16 * MIB);
    drop(binding);
    all.push(lanes.reserve(0, MIB).unwrap());
    assert!(manager.report().reserved_bytes <= 16 * MIB, "{}", manager.report());
}
