//! The reordering device runs work late, and reports each misuse and nothing else.

use std::collections::BTreeSet;
use std::time::Duration;

use restow_storage::reorder::{
    Commands, Options, Order, ReorderDevice, ReorderQueue, ReorderStorage, ReorderTimeline,
    Violation,
};
use restow_storage::{
    CopyQueue, Memory, PageId, PageRequest, Storage, StorageError, StorageRange, Timeline, Wait,
};

type Point = Wait<ReorderTimeline>;

fn open(options: Options) -> (ReorderStorage, ReorderDevice, PageId) {
    let mut storage = ReorderStorage::with_options(options);
    let page = storage.allocate(&PageRequest::new(1024, Memory::Device)).unwrap().id;
    let device = storage.device();
    (storage, device, page)
}

fn submit(queue: &ReorderQueue, waits: &[Point], record: impl FnOnce(&mut Commands)) -> Point {
    let mut commands = Commands::new();
    record(&mut commands);
    let signal =
        Wait { timeline: queue.timeline().clone(), value: queue.timeline().submitted() + 1 };
    queue.execute(commands, waits, &signal).unwrap();
    signal
}

fn wait(point: &Point) {
    point.timeline.wait(point.value, Duration::MAX).unwrap();
}

#[test]
fn a_poll_runs_nothing_and_a_wait_only_what_it_needs() {
    let (_storage, device, page) = open(Options::new());
    let [a, b, c] = [(); 3].map(|()| device.queue());
    let first = submit(&a, &[], |work| work.write(page, 0, [2]));
    submit(&a, &[], |work| work.write(page, 1, [4]));
    submit(&c, &[], |work| work.write(page, 2, [6]));
    let mut result = None;
    let last = submit(&b, &[first], |work| result = Some(work.read(StorageRange::new(page, 0, 1))));
    let result = result.unwrap();
    assert_eq!((last.timeline.reached(), device.pending(), result.take()), (Ok(0), 4, None));
    assert_eq!(last.timeline.wait(1, Duration::ZERO), Err(StorageError::TimedOut));

    wait(&last);
    wait(&last);
    assert_eq!((device.pending(), device.host_waits(), result.take()), (2, 1, Some(vec![2])));
    device.finish();
    assert_eq!(device.peek(StorageRange::new(page, 0, 3)).unwrap(), [2, 4, 6]);
    device.assert_clean();
}

#[test]
fn a_missing_wait_is_a_race_and_gives_wrong_bytes() {
    let (_storage, device, page) = open(Options::new());
    submit(&device.queue(), &[], |work| work.write(page, 0, [2; 8]));
    submit(&device.queue(), &[], |work| work.expect(page, 6, [2; 2]));
    device.finish();
    let violations = device.take_violations();
    assert_eq!(violations[0], Violation::Race { range: StorageRange::new(page, 6, 2) });
    assert!(matches!(violations[1..], [Violation::WrongByte { index: 0, expected: 2, .. }]));
}

#[test]
fn two_uses_race_only_if_they_overlap_and_one_writes() {
    for (first, second, offset) in (0..8).map(|n| (n & 1 > 0, n & 2 > 0, 7 + n / 4)) {
        let (_storage, device, page) = open(Options::new());
        for (writes, offset) in [(first, 0), (second, offset)] {
            submit(&device.queue(), &[], |work| match writes {
                true => work.write(page, offset, [0; 8]),
                false => drop(work.read(StorageRange::new(page, offset, 8))),
            });
        }
        assert_eq!(device.take_violations().len(), usize::from((first || second) && offset < 8));
    }
}

#[test]
fn order_passes_through_other_queues_and_through_the_host() {
    let (mut storage, device, page) = open(Options::new());
    let [a, b, c] = [(); 3].map(|()| device.queue());
    let written = submit(&a, &[], |work| work.write(page, 0, [2]));
    let relayed = submit(&b, &[written], |_| {});
    wait(&submit(&c, &[relayed], |work| work.write(page, 0, [4])));
    wait(&submit(&a, &[], |work| work.expect(page, 0, [4])));
    storage.release(page);
    device.assert_clean();
}

#[test]
fn work_that_ran_is_unfinished_until_the_host_sees_it() {
    for polls in [false, true] {
        let (mut storage, device, page) = open(Options::new());
        let end = submit(&device.queue(), &[], |work| work.write(page, 8, [2]));
        assert!(device.step() && !device.step());
        if polls {
            assert_eq!(end.timeline.reached(), Ok(1));
        }
        let range = StorageRange::new(page, 8, 1);
        storage.map(range).unwrap();
        storage.release(page);
        let unseen = [Violation::MappedInUse { range }, Violation::ReleasedInUse { range }];
        assert_eq!(device.take_violations(), if polls { &[][..] } else { &unseen });
    }
}

#[test]
fn shrinking_or_dropping_under_work_is_reported() {
    let (mut storage, device, _) = open(Options::new());
    let arena = storage.create_arena().unwrap().id;
    storage.grow(arena, &[64 << 10; 3]).unwrap();
    submit(&device.queue(), &[], |work| work.write(arena, (64 << 10) - 1, [2; 2]));
    storage.shrink(arena, 128 << 10).unwrap();
    device.assert_clean();
    storage.shrink(arena, 64 << 10).unwrap();
    drop(storage);
    device.finish();
    let at =
        |offset, size| Violation::ReleasedInUse { range: StorageRange::new(arena, offset, size) };
    assert_eq!(device.take_violations(), [at(64 << 10, 1), at((64 << 10) - 1, 2)]);
}

#[test]
fn what_would_hang_or_stray_is_refused_and_reported() {
    let (mut storage, device, page) = open(Options::new());
    let (queue, timeline) = (device.queue(), device.timeline());
    let at = |value| Wait { timeline: timeline.clone(), value };
    queue.execute(Commands::new(), &[], &at(5)).unwrap();
    assert_eq!(timeline.wait(6, Duration::MAX), Err(StorageError::TimedOut));
    assert!(queue.execute(Commands::new(), &[at(6)], &at(7)).is_err());
    assert!(queue.execute(Commands::new(), &[], &at(5)).is_err());
    assert!(device.queue().execute(Commands::new(), &[], &at(6)).is_err());
    let mut commands = Commands::new();
    commands.write(page, 0, [2]);
    let range = StorageRange::new(page, 0, 1);
    let mapping = storage.map(range).unwrap();
    assert_eq!(queue.execute(commands.clone(), &[], &at(6)), Err(StorageError::Mapped));
    drop(mapping);
    storage.release(page);
    assert!(queue.execute(commands, &[], &at(6)).is_err());
    assert!(ReorderStorage::new().queue().execute(Commands::new(), &[], &at(6)).is_err());

    let never = Violation::NeverSubmitted { value: 6, submitted: 5 };
    let expected = [
        never.clone(),
        never,
        Violation::SignalOutOfOrder { value: 5 },
        Violation::SignalOutOfOrder { value: 6 },
        Violation::MappedInUse { range },
        Violation::Refused(StorageError::Invalid("no such page")),
    ];
    assert_eq!(device.take_violations(), expected);
    // A value that was skipped passes with the next one.
    wait(&at(3));
    assert_eq!(timeline.reached(), Ok(5));
}

#[test]
fn seeds_reach_every_order_and_each_repeats() {
    let order = |seed| {
        let (_storage, device, _) = open(Options::new().order(Order::Seeded(seed)));
        let ends = [(); 3].map(|()| submit(&device.queue(), &[], |_| {}));
        [(); 2].map(|()| {
            device.step();
            ends.each_ref().map(|end| end.timeline.reached().unwrap())
        })
    };
    assert_eq!((0..64).map(order).collect::<BTreeSet<_>>().len(), 6);
    assert!((0..64).all(|seed| order(seed) == order(seed)));
}

#[test]
fn non_coherent_mappings_conflict_in_whole_atoms() {
    for (options, violations) in [(Options::new(), 0), (Options::new().non_coherent(), 1)] {
        let (mut storage, device, page) = open(options);
        submit(&device.queue(), &[], |work| work.write(page, 255, [2]));
        storage.map_mut(StorageRange::new(page, 256, 1)).unwrap();
        storage.map_mut(StorageRange::new(page, 1, 1)).unwrap();
        assert_eq!(device.take_violations().len(), violations);
    }
}

#[test]
fn new_and_regrown_memory_holds_junk() {
    let (mut storage, device, page) = open(Options::new());
    let arena = storage.create_arena().unwrap().id;
    storage.grow(arena, &[64 << 10]).unwrap();
    storage.map_mut(StorageRange::new(arena, 0, 64 << 10)).unwrap().fill(0);
    storage.shrink(arena, 0).unwrap();
    storage.grow(arena, &[1 << 30]).unwrap();
    for range in [StorageRange::new(page, 0, 1024), StorageRange::new(arena, 0, 64 << 10)] {
        assert!(!device.peek(range).unwrap().contains(&0));
    }
}

#[test]
fn small_pages_share_a_block_that_goes_with_the_last_of_them() {
    let mut storage = ReorderStorage::new();
    let probe = storage.device().probe();
    let mut request = PageRequest::new(256, Memory::Device);
    request.may_share = true;
    let first = storage.allocate(&request).unwrap();
    request.room = 0;
    let second = storage.allocate(&request).unwrap();
    assert_eq!((second.backing.id, second.backing.offset), (first.backing.id, 256));
    storage.release(first.id);
    assert_eq!(probe.usage().held_bytes, 2 << 20);
    storage.release(second.id);
    assert_eq!(probe.usage().held_bytes, 0);
}

#[test]
fn a_lost_device_runs_nothing_and_lets_all_be_released() {
    let (mut storage, device, page) = open(Options::new());
    let end = submit(&device.queue(), &[], |work| work.expect(page, 0, [0]));
    device.lose();
    assert_eq!(end.timeline.wait(1, Duration::MAX), Err(StorageError::DeviceLost));
    storage.release(page);
    device.finish();
    device.assert_clean();
}
