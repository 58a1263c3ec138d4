//! Threads that share one manager, pass handles to each other, and check every byte.

use std::sync::{Barrier, Mutex, RwLock};

use restow::storage::reorder::{Commands, Options, Order};
use restow::{Access, Config, Error, Handle, Layout, PassLimits, Request};
use restow_tests::Rng;

use crate::rig::{KIB, MIB, Rig, own_bytes};

const THREADS: u64 = 8;
const STEPS: u64 = 1500;

/// Every handle in `shared` holds its own bytes, and is written no more.
///
/// Writers share `writing`, and a recorded pass has it alone while it is submitted. The device would
/// otherwise report the race that `Manager::record_pass` describes, which has a test in `ordering`.
fn work(rig: &Rig, shared: &Mutex<Vec<Handle>>, writing: &RwLock<()>, mut rng: Rng) {
    let (manager, lane, mut queue) = (&rig.manager, rig.lane(), rig.device.queue());
    for _ in 0..STEPS {
        let chosen = {
            let mut shared = shared.lock().unwrap();
            let index = rng.index(shared.len());
            let is_taken = shared.len() > 100 || (rng.one_in(8) && !shared.is_empty());
            if is_taken { Some(shared.swap_remove(index)) } else { shared.get(index).cloned() }
        };
        match (rng.below(12), chosen) {
            (0..4, _) => {
                let (size, streamed) = (rng.size(8 * KIB), rng.one_in(2));
                let request =
                    if streamed { Request::new(size).stream(&lane.stream) } else { size.into() };
                let handle = match manager.reserve_moving(request, &mut queue) {
                    Err(Error::Full(_)) => continue,
                    reserved => reserved.unwrap(),
                };
                let _shared = writing.read().unwrap();
                match streamed {
                    true => rig.run(&lane, &handle, Access::Overwrite),
                    false => {
                        manager.write(&handle, 0, &own_bytes(&handle, size), &mut queue).unwrap()
                    }
                }
                shared.lock().unwrap().push(handle);
            }
            (4..7, Some(handle)) => rig.run(&lane, &handle, Access::Read),
            (7, Some(handle)) => rig.assert_intact(&handle),
            (8, Some(handle)) => {
                let (_binding, place) = (manager.bind(&handle).unwrap(), manager.location(&handle));
                std::thread::yield_now();
                match manager.map(&handle) {
                    Ok(mapped) => assert!(*mapped == own_bytes(&handle, mapped.len() as u64)),
                    Err(error) => assert_eq!(error, Error::Busy),
                }
                assert_eq!(manager.location(&handle), place);
            }
            (9, _) => drop(manager.cleanup_pass(PassLimits::bytes(32 * KIB), &mut queue).unwrap()),
            (10, _) => {
                let (mut batch, mut commands) =
                    (manager.begin(&lane.stream).unwrap(), Commands::new());
                manager
                    .record_pass(PassLimits::bytes(32 * KIB), &mut batch, &mut commands)
                    .unwrap();
                std::thread::yield_now();
                let _alone = writing.write().unwrap();
                rig.submit(&lane, batch, commands);
            }
            _ => manager.poll().unwrap(),
        }
    }
}

#[test]
fn eight_threads_pass_handles_around_and_no_byte_is_lost() {
    for (seed, &layout) in (0..).zip(Layout::ALL) {
        let options =
            Options::new().order(Order::Seeded(seed)).steps_per_poll(1).limits(|limits| {
                limits.min_page_size = 4 * KIB;
                limits
                    .arena
                    .iter_mut()
                    .chain(&mut limits.span)
                    .for_each(|arena| arena.block_size = KIB);
            });
        let budget = if layout == Layout::Exclusive { 4 * MIB } else { 256 * KIB };
        let (mut rig, shared, writing) = (
            Rig::on(options, Config::new().layout(layout).budget(budget).park(true)),
            Mutex::default(),
            RwLock::default(),
        );
        std::thread::scope(|scope| {
            for thread in 0..THREADS {
                let (rig, shared, writing) = (&rig, &shared, &writing);
                scope.spawn(move || work(rig, shared, writing, Rng::new(seed * THREADS + thread)));
            }
        });
        shared.into_inner().unwrap().into_iter().for_each(|handle| rig.assert_intact(&handle));
        assert!(
            matches!(layout, Layout::Exclusive | Layout::Adaptive | Layout::Stable)
                || rig.journal.moves() > 0,
            "{layout}"
        );
        rig.manager.cleanup(&mut rig.queue).unwrap();
        assert_eq!(rig.device.probe().usage().held_bytes, 0);
    }
}

#[test]
fn threads_that_transfer_at_once_share_staging_that_has_room_for_one() {
    let (rig, start) =
        (Rig::new(Config::new().staging_cap(32 * KIB)), Barrier::new(THREADS as usize));
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                start.wait();
                (0..20).for_each(|_| rig.assert_intact(&rig.filled(MIB)));
            });
        }
    });
}
