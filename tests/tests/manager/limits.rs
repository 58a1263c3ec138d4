//! Frugal devices at their true scale, and counts past 16 bits. The model tries the same limits
//! scaled down, with every byte checked.

use std::collections::HashSet;

use restow::storage::reorder::Options;
use restow::storage::sim::SimStorage;
use restow::{Config, Error, Handle, Layout, Lifetime, Manager, Memory, Request};
use restow_tests::{Journal, pattern};

use crate::rig::{GIB, KIB, MIB, Rig};

#[test]
fn each_of_seventy_thousand_pages_keeps_its_own_memory() {
    for (layout, lifetime) in
        [(Layout::Exclusive, Lifetime::Transient), (Layout::Compact, Lifetime::Dedicated)]
    {
        let manager = Manager::new(SimStorage::new(), Config::new().layout(layout)).unwrap();
        let journal = Journal::of(&manager);
        let reserve = |_| manager.reserve(Request::new(KIB).lifetime(lifetime)).unwrap();
        let all: Vec<Handle> = (0..70_000).map(reserve).collect();
        let pages: HashSet<_> = all.iter().map(|it| manager.resolve(it).unwrap().page).collect();
        assert_eq!(pages.len(), all.len());
        manager.check_invariants();
        drop(all);
        manager.cleanup(&mut SimStorage::new().queue()).unwrap();
        assert_eq!(manager.report().reserved_bytes, 0);
        journal.assert_valid();
    }
}

fn frugal() -> Options {
    Options::new().non_coherent().one_heap().limits(|limits| {
        (limits.max_page_size, limits.max_driver_allocations) = (GIB, 4096);
        (limits.max_binding_size, limits.capacity) = (128 * MIB, Some(6 * GIB));
    })
}

#[test]
fn only_an_arena_or_a_span_passes_the_largest_driver_allocation_and_nothing_heeds_the_binding_range()
 {
    for &layout in Layout::ALL {
        let rig = Rig::on(frugal(), Config::new().layout(layout));
        let (largest, mut queue) = (rig.manager.reserve(GIB).unwrap(), rig.queue.clone());
        let (mut found, bytes) = ([0; 99], pattern(1, 99));
        rig.manager.write(&largest, GIB - 99, &bytes, &mut queue).unwrap();
        rig.manager.read(&largest, GIB - 99, &mut found, &mut queue).unwrap();
        // The device gives addresses only to its spans.
        let has_address = rig.manager.resolve(&largest).unwrap().address.is_some();
        assert_eq!((&found[..], has_address), (&bytes[..], layout == Layout::Stable));
        match rig.manager.reserve(GIB + 1) {
            Ok(_) => assert!(matches!(layout, Layout::Arena | Layout::Stable)),
            Err(error) => assert!(matches!(error, Error::BufferTooBig { limit: GIB, .. })),
        }
    }
}

#[test]
fn ten_thousand_allocations_fit_in_four_thousand_of_the_drivers() {
    for &layout in Layout::ALL {
        let rig = Rig::on(frugal(), Config::new().layout(layout));
        let all: Vec<_> = (0..10_000).map(|_| rig.manager.reserve(300 * KIB).unwrap()).collect();
        assert!(rig.device.probe().usage().held_allocations <= 2048, "{layout}");
        drop(all);
    }
}

#[test]
fn at_the_count_of_driver_allocations_a_request_is_refused_until_one_is_freed() {
    let rig = Rig::on(frugal(), Config::new());
    let reserve = || rig.manager.reserve(Request::new(KIB).lifetime(Lifetime::Dedicated));
    let mut all: Vec<_> = (0..4096).map(|_| reserve().unwrap()).collect();
    assert!(matches!(reserve(), Err(Error::Full(_))));
    all.pop();
    reserve().unwrap();
}

#[test]
fn on_one_heap_staging_and_device_memory_give_way_to_each_other() {
    for &layout in Layout::ALL {
        let options = frugal().limits(|limits| limits.capacity = Some(64 * MIB));
        let rig = Rig::on(options, Config::new().layout(layout));
        for memory in [Memory::Device, Memory::Upload, Memory::Device, Memory::Readback] {
            let reserved = rig.manager.reserve(Request::new(40 * MIB).memory(memory));
            reserved.unwrap_or_else(|error| panic!("{layout}: {error}"));
        }
    }
}

#[test]
fn neighbours_in_non_coherent_memory_can_be_mapped_at_once() {
    let rig = Rig::on(frugal(), Config::new());
    let all = [1, 255, 257].map(|size| rig.manager.reserve(size).unwrap());
    let mut mappings = all.each_ref().map(|handle| rig.manager.map_mut(handle).unwrap());
    for (handle, mapping) in all.iter().zip(&mut mappings) {
        let bytes = crate::rig::own_bytes(handle, mapping.len() as u64);
        mapping.copy_from_slice(&bytes);
    }
    drop(mappings);
    all.iter().for_each(|handle| rig.assert_intact(handle));
}

#[test]
fn a_lazy_manager_measures_a_workload_with_no_memory_and_no_copy() {
    for &layout in Layout::ALL.iter().filter(|&&layout| layout != Layout::Stable) {
        let figures = |lazy| {
            let mut rig = Rig::new(Config::new().layout(layout).lazy(lazy));
            let all: Vec<_> =
                (1..12).map(|n| rig.manager.reserve(n * MIB / 4 + 2 * MIB).unwrap()).collect();
            let kept: Vec<_> = all.into_iter().step_by(3).collect();
            rig.manager.cleanup(&mut rig.queue).unwrap();
            let (report, usage) = (rig.manager.report(), rig.device.probe().usage());
            assert_eq!(lazy, usage.total_bytes + usage.copies == 0);
            assert_eq!(lazy, report.unbacked_bytes == report.reserved_bytes);
            drop(kept);
            (report.peak_reserved_bytes, report.reserved_bytes, report.moves)
        };
        assert_eq!(figures(true), figures(false), "{layout}");
    }
}
