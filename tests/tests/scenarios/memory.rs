//! Budgets, transfers, slides, generations and marks.

use restow::{Config, Error, Layout, Lifetime, Memory, POISON, PoolKind, Request};
use restow_tests::{Rng, pattern};

use crate::rig::{Backend, KIB, MIB, PIECE, Rig};

pub(crate) fn no_path_passes_the_budget<B: Backend>(device: &B::Device) {
    const BUDGET: u64 = 17 * MIB + 5;
    let paths = [
        Request::new(40 * KIB + 1),
        Request::new(3 * MIB + 1),
        Request::new(MIB + 1).lifetime(Lifetime::Persistent),
        Request::new(MIB + 1).lifetime(Lifetime::Dedicated),
        Request::new(100 * KIB).memory(Memory::Uniform),
    ];
    for (layout, park) in B::LAYOUTS.iter().flat_map(|&it| [(it, false), (it, true)]) {
        let mut rig = Rig::<B>::new(device, Config::new().layout(layout).budget(BUDGET).park(park));
        let mut held = Vec::new();
        for request in paths.iter().chain(paths.iter().rev()) {
            let refusal = loop {
                match rig.manager.reserve_moving(*request, &mut rig.queue) {
                    Ok(handle) => held.push(handle),
                    Err(error) => break error,
                }
            };
            assert!(matches!(refusal, Error::Full(_)), "{refusal}");
            // Holes all over, so that the next path must move, with scratch, to make room.
            held = held.into_iter().step_by(3).collect();
        }
        let report = rig.manager.report();
        assert!((BUDGET * 3 / 4..=BUDGET).contains(&report.peak_reserved_bytes), "{report}");
        // The driver counts the host pages of a trade too.
        let counted =
            report.peak_reserved_bytes..=report.peak_reserved_bytes + report.peak_host_bytes;
        assert!(park || report.peak_host_bytes == 0);
        assert!(rig.backend.driver_peak().is_none_or(|peak| counted.contains(&peak)));
    }
}

pub(crate) fn staging_keeps_to_its_own_cap_whatever_the_size_of_a_transfer<B: Backend>(
    device: &B::Device,
) {
    const CAP: u64 = 3 * MIB;
    let mut rig = Rig::<B>::new(device, Config::new().layout(B::LAYOUTS[0]).staging_cap(CAP));
    let large = rig.filled(4 * CAP + 1);
    rig.assert_intact([&large]);

    let upload = Request::new(MIB / 2).memory(Memory::Upload).wait(true);
    let held: Vec<_> = std::iter::from_fn(|| rig.manager.reserve(upload).ok()).take(7).collect();
    let Err(Error::Full(shortage)) = rig.manager.reserve(upload) else { panic!("{}", held.len()) };
    assert_eq!((shortage.pool, shortage.budget), (PoolKind::Upload, Some(CAP)));
    let too_big = rig.manager.reserve(Request::new(CAP + 1).memory(Memory::Readback));
    assert!(matches!(too_big, Err(Error::BufferTooBig { limit: CAP, .. })));

    drop(held);
    rig.assert_intact([&large]);
    let report = rig.manager.report();
    assert!(report.staging.peak_reserved_bytes <= CAP && report.live_bytes == 4 * CAP + 1);
    assert!(rig.backend.driver_peak().is_none_or(|peak| peak <= report.peak_reserved_bytes + CAP));
}

pub(crate) fn any_bytes_of_an_allocation_can_be_written_and_read<B: Backend>(device: &B::Device) {
    const SIZE: u64 = 40 * KIB + 3;
    let config = Config::new().layout(B::LAYOUTS[0]).staging_cap(128 * KIB);
    let (mut rig, mut rng) = (Rig::<B>::new(device, config), Rng::new(1));
    let [before, target, after] = [(); 3].map(|()| rig.filled(SIZE));
    let mut shadow = pattern(target.seed, SIZE);
    let spans = (0..20).map(|_| (rng.below(SIZE / 2), rng.size(SIZE / 2)));
    for (offset, len) in spans.chain([(0, 1), (1, 2), (SIZE - 1, 1), (SIZE, 0), (3, SIZE - 4)]) {
        let bytes = pattern(offset + len, len);
        rig.manager.write(&target.handle, offset, &bytes, &mut rig.queue).unwrap();
        shadow[offset as usize..][..bytes.len()].copy_from_slice(&bytes);
        let (from, mut found) = (offset.saturating_sub(5), vec![0; len as usize]);
        rig.manager.read(&target.handle, from, &mut found, &mut rig.queue).unwrap();
        assert!(shadow[from as usize..].starts_with(&found), "{len} bytes at {from}");
    }
    assert!(rig.bytes(&target.handle).unwrap() == shadow);
    rig.assert_intact([&before, &after]);
}

pub(crate) fn memory_for_the_host_maps_and_lies_in_a_pool_of_its_own<B: Backend>(
    device: &B::Device,
) {
    let mut rig = Rig::<B>::new(device, Config::new().layout(B::LAYOUTS[0]));
    for (memory, kind) in [(Memory::Upload, PoolKind::Upload), (Memory::Uniform, PoolKind::Uniform)]
    {
        let handle = rig.manager.reserve(Request::new(1001).memory(memory)).unwrap();
        let mut mapped = rig.manager.map_mut(&handle).unwrap();
        mapped.copy_from_slice(&pattern(7, 1001));
        assert_eq!(rig.manager.map(&handle).err(), Some(Error::Mapped));
        assert!(!handle.can_mut());
        mapped.finish().unwrap();
        assert!(rig.bytes(&handle).unwrap() == pattern(7, 1001));
        let pool = &rig.manager.report().pools[rig.manager.location(&handle).unwrap().pool];
        assert_eq!((pool.kind, pool.live_bytes), (kind, 1001));
    }
    let readback = rig.manager.reserve(Request::new(1001).memory(Memory::Readback)).unwrap();
    assert_eq!(rig.manager.map(&readback).unwrap().len(), 1001);
    assert_eq!(rig.manager.report().staging.live_bytes, 1001);
}

pub(crate) fn a_slide_over_its_own_source_keeps_every_byte<B: Backend>(device: &B::Device) {
    const PAGE: u64 = 16 * MIB;
    for layout in B::compacting() {
        // An arena would sooner grow by a block than slide by less.
        let gaps: &[u64] = if layout == Layout::Arena { &[MIB] } else { &[256, 4352, MIB] };
        for &gap in gaps {
            let config = Config::new().layout(layout).budget(PAGE + 256 * KIB);
            let mut rig = Rig::<B>::new(device, config);
            drop(rig.manager.reserve(PAGE).unwrap());
            let hole = rig.manager.reserve(MIB + gap).unwrap();
            let sliding = [rig.filled(5 * MIB - 253), rig.filled(3 * MIB - 1)];
            drop(hole);
            let first = rig.filled(MIB);
            let last = rig.filled(PAGE - 9 * MIB);
            assert!(rig.journal.slides() > 0, "no slide by {gap}: {}", rig.manager.report());
            rig.assert_intact(sliding.iter().chain([&first, &last]));
        }
    }
}

pub(crate) fn a_generation_shows_that_a_cached_address_is_stale<B: Backend>(device: &B::Device) {
    for layout in B::compacting() {
        let mut rig = Rig::<B>::new(device, Config::new().layout(layout));
        let kept = rig.fragment();
        let cache: Vec<_> =
            kept.iter().map(|it| rig.manager.resolve(&it.handle).unwrap()).collect();
        let generation = rig.manager.generation();
        drop(rig.manager.reserve(PIECE).unwrap());
        assert_eq!(rig.manager.generation(), generation);
        assert_eq!(rig.manager.moved_since(generation), Some(Vec::new()));

        rig.cleanup();
        let moved = rig.manager.moved_since(generation).unwrap();
        assert!(rig.manager.generation() > generation && !moved.is_empty());
        for (it, cached) in kept.iter().zip(cache) {
            let now = rig.manager.resolve(&it.handle).unwrap();
            let is_stale = (now.page, now.offset) != (cached.page, cached.offset);
            assert_eq!(now.generation != cached.generation, is_stale);
            assert_eq!(moved.contains(&it.handle.id()), is_stale);
        }

        // Nothing moves here, but the driver may give the name of a destroyed buffer to the next.
        let dedicated = rig.manager.reserve(Request::new(MIB).lifetime(Lifetime::Dedicated));
        let generation = rig.manager.generation();
        drop(dedicated.unwrap());
        rig.manager.poll().unwrap();
        assert!(rig.manager.generation() > generation);
    }
}

pub(crate) fn a_failure_mark_follows_a_move_until_an_overwrite_clears_it<B: Backend>(
    device: &B::Device,
) {
    let mut rig = Rig::<B>::new(device, Config::new().layout(B::LAYOUTS[0]));
    let kept = rig.fragment();
    for it in &kept {
        rig.manager.mark_failed_with(&it.handle, .., std::sync::Arc::new(std::fmt::Error)).unwrap();
    }
    assert!(rig.cleanup().moves > 0);
    for it in &kept {
        rig.manager.write(&it.handle, 1, &[0; 8], &mut rig.queue).unwrap();
        assert!(
            matches!(rig.bytes(&it.handle), Err(Error::FailedWith(it)) if it.range() == (0..1))
        );
    }
    let overwritten = rig.fill(kept[0].handle.clone());
    rig.assert_intact([&overwritten]);
    drop(kept);
    let reused = rig.manager.reserve(PIECE).unwrap();
    assert_eq!(rig.manager.failures(&reused), Ok(vec![]));
}

pub(crate) fn poison_shows_through_a_stale_address<B: Backend>(device: &B::Device) {
    for &layout in B::LAYOUTS {
        let mut rig = Rig::<B>::new(device, Config::new().layout(layout).poison(true));
        let [before, freed, after] = [(); 3].map(|()| rig.filled(PIECE));
        let stale = rig.manager.location(&freed.handle).unwrap();
        drop(freed);
        // Whoever is given that range next sees what the stale address would.
        let heir = rig.manager.reserve_moving(PIECE, &mut rig.queue).unwrap();
        assert_eq!(rig.manager.location(&heir).unwrap(), stale);
        assert!(rig.bytes(&heir).unwrap().iter().all(|&byte| byte == POISON), "{layout}");
        rig.assert_intact([&before, &after]);
    }
}
