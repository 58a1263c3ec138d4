//! Refusals, failures of the back end, and ownership.

use std::sync::atomic::{AtomicBool, Ordering};

use restow::storage::StorageError;
use restow::storage::faults::{Call, Fault};
use restow::{Config, Error, Handle, Lifetime, Location, Memory, Request};

use crate::rig::{Backend, Filled, MIB, PIECE, Rig};

fn locations<B: Backend>(rig: &Rig<B>, all: &[Filled]) -> Vec<Location> {
    all.iter().map(|it| rig.manager.location(&it.handle).unwrap()).collect()
}

pub(crate) fn a_refused_request_says_why_and_harms_nothing<B: Backend>(device: &B::Device) {
    const BUDGET: u64 = 24 * MIB;
    for &layout in B::LAYOUTS {
        let mut rig = Rig::<B>::new(device, Config::new().layout(layout).budget(BUDGET));
        let mut kept = rig.fragment();
        kept.push(rig.filled(Request::new(MIB).label("weights")));
        let _binding = rig.manager.bind(&kept[0].handle).unwrap();
        let before = locations(&rig, &kept);

        let refusal = rig.manager.reserve_moving(BUDGET - MIB, &mut rig.queue).unwrap_err();
        let Error::Full(shortage) = &refusal else { panic!("{refusal}") };
        let figures = (shortage.asked, shortage.live, shortage.pinned, shortage.budget);
        assert_eq!(figures, (BUDGET - MIB, 8 * PIECE + MIB, PIECE, Some(BUDGET)));
        assert_eq!(shortage.reserved, rig.manager.report().reserved_bytes);
        assert!(refusal.to_string().contains("\"weights\""), "{refusal}");
        assert_eq!(locations(&rig, &kept), before, "it moved, for what could never fit");

        rig.faults.inject(Fault::for_good(StorageError::OutOfMemory).on(Call::Allocate));
        rig.faults.inject(Fault::for_good(StorageError::OutOfMemory).on(Call::Grow));
        let refusal = rig.manager.reserve_moving(16 * MIB, &mut rig.queue).unwrap_err();
        assert!(matches!(refusal, Error::Full(_)), "{refusal}");
        rig.faults.heal();

        kept.push(rig.filled(4 * MIB));
        rig.assert_intact(&kept);
    }
}

pub(crate) fn sizes_past_the_limit_never_fit_and_those_near_it_never_wrap<B: Backend>(
    device: &B::Device,
) {
    let kinds: [fn(u64) -> Request<'static>; 6] = [
        Request::new,
        |size| Request::new(size).align(1 << 63),
        |size| Request::new(size).lifetime(Lifetime::Persistent),
        |size| Request::new(size).lifetime(Lifetime::Dedicated),
        |size| Request::new(size).memory(Memory::Uniform),
        |size| Request::new(size).memory(Memory::Upload),
    ];
    for &layout in B::LAYOUTS {
        let config = Config::new().layout(layout).budget(8 * MIB).staging_cap(4 * MIB);
        let mut rig = Rig::<B>::new(device, config);
        let kept = rig.filled(1000);
        for kind in kinds {
            let Err(Error::BufferTooBig { limit, .. }) = rig.manager.reserve(kind(u64::MAX)) else {
                panic!("{layout} has no limit")
            };
            let near = |edge: u64| [257, 256, 1, 0].map(|by| [edge - by, edge.saturating_add(by)]);
            let edges = [limit, 1 << 32, 1 << 56, 1 << 63, u64::MAX];
            for size in edges.into_iter().flat_map(near).flatten() {
                match rig.manager.reserve_moving(kind(size), &mut rig.queue) {
                    Err(Error::BufferTooBig { size: told, .. }) => {
                        assert!(size > limit && told == size)
                    }
                    Err(Error::Full(_)) => assert!(size <= limit),
                    Ok(handle) => assert!(size <= limit && rig.manager.size(&handle) == Ok(size)),
                    Err(other) => panic!("{size} bytes in {layout}: {other}"),
                }
            }
        }
        rig.assert_intact([&kept]);
    }
}

pub(crate) fn a_copy_that_fails_moves_nothing_and_a_retry_works<B: Backend>(device: &B::Device) {
    for layout in B::compacting() {
        let mut rig = Rig::<B>::new(device, Config::new().layout(layout));
        let kept = rig.fragment();
        let (before, failure) = (locations(&rig, &kept), StorageError::Driver("no".into()));
        rig.faults.inject(Fault::once(failure.clone()).on(Call::Submit));
        assert_eq!(rig.manager.cleanup(&mut rig.queue), Err(Error::Storage(failure)));
        assert_eq!(locations(&rig, &kept), before);
        rig.assert_intact(&kept);

        assert!(rig.cleanup().finished);
        assert_ne!(locations(&rig, &kept), before);
        rig.assert_intact(&kept);
        drop(kept);
        rig.assert_nothing_leaks();
    }
}

pub(crate) fn a_wait_that_times_out_frees_nothing_early_and_leaks_nothing_for_good<B: Backend>(
    device: &B::Device,
) {
    for layout in B::compacting() {
        let mut rig = Rig::<B>::new(device, Config::new().layout(layout));
        let kept = rig.fragment();
        rig.manager.synchronize().unwrap();
        let before = rig.manager.report().reserved_bytes;
        for call in [Call::Wait, Call::Poll] {
            rig.faults.inject(Fault::for_good(StorageError::TimedOut).on(call));
        }
        assert_eq!(rig.manager.cleanup(&mut rig.queue), Err(Error::TimedOut));
        let report = rig.manager.report();
        assert!(report.moves > 0 && report.pending_bytes >= PIECE, "{report:?}");

        rig.faults.heal();
        rig.cleanup();
        let report = rig.manager.report();
        assert!(report.pending_bytes == 0 && report.reserved_bytes <= before * 2 / 3, "{report}");
        rig.assert_intact(&kept);
        drop(kept);
        rig.assert_nothing_leaks();
    }
}

pub(crate) fn a_bound_allocation_is_never_movable_whatever_other_threads_do<B: Backend>(
    device: &B::Device,
) {
    let mut rig = Rig::<B>::new(device, Config::new().layout(B::LAYOUTS[0]));
    let bound = rig.fragment().pop().unwrap();
    let (binding, place) =
        (rig.manager.bind(&bound.handle).unwrap(), rig.manager.location(&bound.handle));
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let cloner = || {
            while !done.load(Ordering::Relaxed) {
                assert!(!binding.clone().handle().clone().can_mut() && !bound.handle.can_mut());
                std::thread::yield_now();
            }
        };
        let _cloners = [scope.spawn(cloner), scope.spawn(cloner)];
        let churned = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for _ in 0..4 {
                let others = rig.fragment();
                rig.cleanup();
                assert_eq!(rig.manager.location(&bound.handle), place);
                rig.assert_intact(others.iter().chain([&bound]));
            }
        }));
        done.store(true, Ordering::Relaxed);
        churned.unwrap();
    });
    assert!(rig.journal.moves() > 0, "one binding stopped the rest from compacting");
    drop(binding);
    assert!(bound.handle.can_mut());
}

pub(crate) fn no_owner_of_a_shared_handle_may_mutate_it_with_memory_or_without<B: Backend>(
    device: &B::Device,
) {
    let mut rig = Rig::<B>::new(device, Config::new().layout(B::LAYOUTS[0]));
    let first = Handle::new();
    let second = first.clone();
    assert!(!first.can_mut() && !second.can_mut());
    assert_eq!(rig.manager.size(&second), Err(Error::NoMemory));

    let Filled { handle, seed } = rig.filled(Request::new(1000).handle(&first));
    assert!(handle.id() == second.id() && !first.can_mut() && !second.can_mut());
    assert_eq!(rig.manager.reserve(Request::new(1).handle(&second)).err(), Some(Error::HasMemory));
    drop((handle, first));
    assert!(second.can_mut());
    rig.assert_intact([&Filled { handle: second, seed }]);
}
