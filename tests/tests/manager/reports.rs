//! Reports, labels, leaks, scopes, budgets that change, and the log of moves.

use restow::storage::sim::SimStorage;
use restow::{
    Access, Config, Error, Event, Handle, Layout, Lifetime, Manager, Memory, PoolKind, Request,
};
use restow_tests::{Journal, Rng};

use crate::rig::{KIB, MIB, Rig};

fn pool_of(rig: &Rig, handle: &Handle) -> PoolKind {
    rig.manager.report().pools[rig.manager.location(handle).unwrap().pool].kind
}

#[test]
fn a_report_counts_each_pool_and_prints_those_that_were_used() {
    let rig = Rig::new(Config::new().budget(64 * MIB));
    drop(rig.manager.reserve(3 * MIB).unwrap());
    let _kept = [
        Request::new(1000),
        Request::new(MIB + 1).lifetime(Lifetime::Dedicated),
        Request::new(100).memory(Memory::Upload),
    ]
    .map(|request| rig.manager.reserve(request).unwrap());
    let report = rig.manager.report();
    assert_eq!((report.live_bytes, report.peak_live_bytes), (MIB + 1001, 3 * MIB));
    assert_eq!((report.allocations, report.allocated_bytes), (3, 4 * MIB + 1001));
    let figures = |kind| {
        let pool = report.pools.iter().find(|pool| pool.kind == kind).unwrap();
        (pool.live_allocations, pool.live_bytes, pool.padding_bytes, pool.peak_live_bytes)
    };
    assert_eq!(figures(PoolKind::Device), (1, 1000, 24, 3 * MIB));
    assert_eq!(figures(PoolKind::Dedicated), (1, MIB + 1, 255, MIB + 1));
    assert_eq!((figures(PoolKind::Persistent), report.staging.live_bytes), ((0, 0, 0, 0), 100));
    let usage = rig.device.probe().usage();
    assert_eq!(report.reserved_bytes + report.staging.reserved_bytes, usage.held_bytes);

    let text = report.to_string();
    assert!(text.starts_with("compact layout: 1.00 MiB live") && text.contains("of 64.00 MiB"));
    assert!(text.contains("\ndedicated") && !text.contains("persistent"), "{text}");
}

#[test]
fn the_rows_of_a_report_add_up_to_its_total() {
    let rig = Rig::new(Config::new());
    let _kept = [
        Request::new(MIB),
        Request::new(64).memory(Memory::Uniform),
        Request::new(KIB).lifetime(Lifetime::Dedicated),
        Request::new(MIB).memory(Memory::Upload),
    ]
    .map(|request| rig.manager.reserve(request).unwrap());
    let report = rig.manager.report();
    let rows = || report.pools.iter().filter(|it| it.kind != PoolKind::Upload);
    assert_eq!(rows().map(|it| it.live_bytes).sum::<u64>(), report.live_bytes);
    let in_pools: u64 = rows().map(|it| it.reserved_bytes).sum();
    assert!(in_pools < report.reserved_bytes, "{report}");
    assert_eq!(in_pools + report.overhead_bytes, report.reserved_bytes);

    let text = report.to_string();
    let titles: Vec<_> = text.lines().filter_map(|line| line.split([' ', ',']).next()).collect();
    let last = titles.iter().position(|&it| it == "overhead").unwrap();
    assert_eq!(titles[last..last + 4], ["overhead", "total", "staging", "upload"], "{text}");
}

#[test]
fn a_streams_report_counts_its_own_allocations_and_pending_frees() {
    let rig = Rig::new(Config::new());
    let (lane, other) = (rig.lane(), rig.lane());
    let [_kept, freed] = [KIB, 2 * KIB]
        .map(|size| rig.manager.reserve(Request::new(size).stream(&lane.stream)).unwrap());
    rig.run(&lane, &freed, Access::Overwrite);
    drop(freed);
    let [own, idle]: [restow::StreamReport; 2] =
        rig.manager.report().streams[..].try_into().unwrap();
    assert_eq!((own.live_bytes, own.peak_live_bytes, own.pending_bytes), (KIB, 3 * KIB, 2 * KIB));
    assert_eq!((own.submitted, own.reached, idle.live_bytes, idle.pending_bytes), (1, 0, 0, 0));
    assert_eq!([own.id, idle.id], [lane.stream.id(), other.stream.id()]);

    drop(other);
    rig.manager.synchronize().unwrap();
    let [own] = rig.manager.report().streams[..] else { panic!() };
    assert_eq!((own.reached, own.pending_bytes), (1, 0));
}

#[test]
fn labels_name_the_largest_holders_in_refusals_and_leaks() {
    let manager = Manager::new(SimStorage::new(), Config::new().budget(16 * MIB)).unwrap();
    let _kept = [(MIB, "cache"), (3 * MIB, "weights"), (MIB, "cache")]
        .map(|(size, label)| manager.reserve(Request::new(size).label(label)).unwrap());
    drop(manager.reserve(Request::new(4 * MIB).label("gone")).unwrap());
    let _unlabelled = manager.reserve(KIB).unwrap();
    let holders = manager.holders();
    let rows: Vec<_> =
        holders.iter().map(|it| (it.label.as_deref(), it.allocations, it.bytes)).collect();
    assert_eq!(rows, [(Some("weights"), 1, 3 * MIB), (Some("cache"), 2, 2 * MIB), (None, 1, KIB)]);
    assert!(matches!(manager.reserve(12 * MIB), Err(Error::Full(it)) if it.holders == holders));
    let leaks = manager.shutdown().unwrap();
    assert!(leaks.holders == holders && leaks.to_string().contains("\"cache\" 2.00 MiB in 2"));
}

#[test]
fn a_scope_sets_the_lifetime_of_its_own_threads_requests_that_name_none() {
    let rig = Rig::new(Config::new());
    let pool = |request: Request<'_>| pool_of(&rig, &rig.manager.reserve(request).unwrap());
    let (plain, outer) = (Request::new(8), rig.manager.scope(Lifetime::Persistent));
    let inner = rig.manager.scope(Lifetime::Dedicated);
    assert_eq!(pool(plain), PoolKind::Dedicated);
    assert_eq!(pool(plain.lifetime(Lifetime::Transient)), PoolKind::Device);
    std::thread::scope(|scope| drop(scope.spawn(|| assert_eq!(pool(plain), PoolKind::Device))));
    drop(inner);
    assert_eq!(pool(plain), PoolKind::Persistent);
    drop(outer);
    assert_eq!(pool(plain), PoolKind::Device);
}

#[test]
fn a_lower_budget_releases_what_is_empty_and_stops_growth_until_it_is_lifted() {
    for &layout in Layout::ALL {
        let rig = Rig::new(Config::new().layout(layout));
        let kept = rig.filled(3 * MIB);
        drop(rig.manager.reserve(40 * MIB).unwrap());
        rig.manager.set_budget(Some(MIB)).unwrap();
        assert!(rig.manager.report().reserved_bytes <= 6 * MIB, "{layout}");
        assert!(matches!(rig.manager.reserve(4 * MIB), Err(Error::Full(_))));
        rig.manager.set_budget(None).unwrap();
        rig.manager.reserve(4 * MIB).unwrap();
        rig.assert_intact(&kept);
    }
}

#[test]
fn a_hook_that_is_set_late_is_first_told_the_present() {
    let mut rig = Rig::new(Config::new());
    let all: Vec<_> = (0..20).map(|_| rig.manager.reserve(300 * KIB).unwrap()).collect();
    let kept: Vec<_> = all.into_iter().step_by(3).collect();
    let binding = rig.manager.bind(&kept[0]).unwrap();
    rig.journal = Journal::of(&rig.manager);
    drop(binding);
    rig.manager.cleanup(&mut rig.queue).unwrap();
    assert!(
        rig.journal.moves() > 0 && rig.journal.reserved() == rig.manager.report().reserved_bytes
    );

    let (sender, heard) = std::sync::mpsc::channel();
    rig.manager.set_event_hook(move |event| sender.send(*event == Event::Step).unwrap());
    rig.manager.mark_step();
    rig.manager.clear_event_hook();
    rig.manager.mark_step();
    assert_eq!(heard.iter().filter(|&is_step| is_step).count(), 1);
}

#[test]
fn the_log_of_moves_says_when_it_no_longer_reaches_back() {
    let storage = SimStorage::new();
    let mut queue = storage.queue();
    let manager = Manager::new(storage, Config::new().layout(Layout::Arena)).unwrap();
    let all: Vec<_> = (0..80_000).map(|_| manager.reserve(KIB).unwrap()).collect();
    let _kept: Vec<_> = all.into_iter().step_by(2).collect();
    let before = manager.generation();
    assert!(manager.cleanup(&mut queue).unwrap().moves > 16_384);
    assert_eq!(manager.moved_since(before), None);
    assert_eq!(manager.moved_since(manager.generation()), Some(Vec::new()));
}

#[test]
fn the_figures_stay_exact_among_so_many_allocations_that_drops_are_taken_in_late() {
    let (manager, mut rng) = (Manager::new(SimStorage::new(), Config::new()).unwrap(), Rng::new(1));
    let (mut all, mut live, mut peak) = (Vec::new(), 0, 0);
    for step in 0..60_000 {
        while all.len() > 10_000 && rng.one_in(2) {
            live -= manager.size(&all.swap_remove(rng.index(all.len()))).unwrap();
        }
        let size = rng.size(MIB);
        all.push(manager.reserve(size).unwrap());
        live += size;
        peak = peak.max(live);
        if step % 997 == 0 {
            let report = manager.report();
            assert_eq!((report.live_bytes, report.peak_live_bytes), (live, peak));
        }
    }
    manager.check_invariants();
    Journal::of(&manager).assert_valid();
}
