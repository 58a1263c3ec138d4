//! Writes that are recorded into a batch, and reads that are polled.

use std::task::Poll;

use restow::storage::reorder::{Commands, Options};
use restow::{Access, Config, Error, Memory, Request};
use restow_tests::pattern;

use crate::rig::{KIB, MIB, Rig, own_bytes};

#[test]
fn a_recorded_write_goes_to_memory_that_its_batch_has_freed() {
    const SIZE: u64 = 9 * MIB + 3;
    let rig = Rig::on(Options::new().non_coherent(), Config::new().budget(12 * MIB));
    let (lane, old) = (rig.lane(), rig.filled(SIZE));
    rig.manager.synchronize().unwrap();
    let mut batch = rig.manager.begin(&lane.stream).unwrap();
    let mut commands = rig.work(&mut batch, &old, Access::Read);
    drop(old);
    let new = rig.manager.reserve(Request::new(SIZE).stream(&lane.stream)).unwrap();
    let bytes = own_bytes(&new, SIZE);
    assert_eq!(rig.manager.write(&new, 0, &bytes, &mut rig.queue.clone()), Err(Error::Unsubmitted));

    rig.manager.mark_failed_with(&new, .., std::sync::Arc::new(std::fmt::Error)).unwrap();
    rig.manager.record_write(&mut batch, &new, 0, &bytes, &mut commands).unwrap();
    // This would take the same staging, if the batch did not hold it.
    let other = rig.filled(MIB);
    rig.submit(&lane, batch, commands);
    rig.assert_intact(&new);
    rig.assert_intact(&other);
}

#[test]
fn a_recorded_write_changes_only_its_bytes_and_a_refused_one_none() {
    let options = Options::new().limits(|limits| limits.copy_alignment = 4);
    let rig = Rig::on(options, Config::new().staging_cap(2 * MIB));
    let (lane, handle) = (rig.lane(), rig.filled(4 * MIB + 1));
    let (mut batch, mut commands) = (rig.manager.begin(&lane.stream).unwrap(), Commands::new());
    let mut write = |offset, len| {
        rig.manager.record_write(&mut batch, &handle, offset, &vec![7; len], &mut commands)
    };
    assert!(matches!(write(2, 2), Err(Error::Invalid(_))));
    assert!(matches!(write(4, 3), Err(Error::Invalid(_))));
    assert!(matches!(write(4 * MIB, 4), Err(Error::OutOfRange { .. })));
    assert!(matches!(write(0, 3 << 20), Err(Error::Full(_))));
    assert_eq!((write(8, 4), write(4 * MIB, 1)), (Ok(()), Ok(())));
    rig.submit(&lane, batch, commands);

    let mut expected = own_bytes(&handle, 4 * MIB + 1);
    expected[8..12].fill(7);
    expected[4 << 20] = 7;
    let mut bytes = vec![0; expected.len()];
    rig.manager.read(&handle, 0, &mut bytes, &mut rig.queue.clone()).unwrap();
    assert!(bytes == expected);
}

#[test]
fn a_polled_read_never_waits_and_gives_the_bytes_as_they_were() {
    const SIZE: u64 = 9 * MIB;
    let rig = Rig::on(Options::new().steps_per_poll(0).non_coherent(), Config::new());
    let (handle, queue) = (rig.filled(SIZE), &mut rig.queue.clone());
    let (expected, waits) = (own_bytes(&handle, SIZE), rig.device.host_waits());
    let reading = rig.manager.begin_read(&handle, 3.., queue).unwrap();
    rig.manager.write(&handle, 0, &pattern(0, SIZE), queue).unwrap();
    drop(handle);

    assert_eq!(rig.manager.poll_read(&reading), Ok(Poll::Pending));
    while rig.device.step() {
        if let Poll::Ready(bytes) = rig.manager.poll_read(&reading).unwrap() {
            assert!(bytes == expected[3..]);
        }
    }
    assert!(rig.manager.poll_read(&reading) == Ok(Poll::Ready(expected[3..].to_vec())));
    assert_eq!(rig.device.host_waits(), waits);
    drop(reading);
    assert_eq!(rig.manager.report().staging.live_bytes, 0);
}

#[test]
fn a_polled_read_finds_what_is_parked_and_refuses_what_it_cannot_stage() {
    let rig = Rig::new(Config::new().staging_cap(2 * MIB).spill(64 * MIB));
    let (handle, queue) = (rig.filled(3 * MIB), &mut rig.queue.clone());
    assert!(matches!(rig.manager.begin_read(&handle, .., queue), Err(Error::Full(_))));
    let uniform = rig.manager.reserve(Request::new(KIB).memory(Memory::Uniform)).unwrap();
    assert!(matches!(rig.manager.begin_read(&uniform, .., queue), Err(Error::Invalid(_))));

    rig.manager.sleep(queue).unwrap();
    let reading = rig.manager.begin_read(&handle, ..KIB, queue).unwrap();
    let expected = own_bytes(&handle, 3 * MIB)[..KIB as usize].to_vec();
    assert_eq!(rig.manager.poll_read(&reading), Ok(Poll::Ready(expected)));
}
