//! `resize`: how far one allocation grows, what growing many costs, and what is refused.

use restow::storage::sim::{SimQueue, SimStorage};
use restow::{Access, Config, Error, Handle, Layout, Manager, Memory, Request};
use restow_tests::{Rng, pattern};

use crate::rig::{KIB, MIB, Rig, own_bytes};
use crate::spilling::options;

const MOVING: [Layout; 2] = [Layout::Compact, Layout::Arena];

fn simulated(config: Config) -> (Manager<SimStorage>, SimQueue) {
    let storage = SimStorage::new();
    let queue = storage.queue();
    (Manager::new(storage, config).unwrap(), queue)
}

#[track_caller]
fn assert_starts_with(rig: &Rig, handle: &Handle, bytes: &[u8]) {
    let mut found = vec![0; bytes.len()];
    rig.manager.read(handle, 0, &mut found, &mut rig.queue.clone()).unwrap();
    assert!(found == bytes, "bytes were lost");
}

#[test]
fn one_allocation_grows_to_the_budget_less_the_reserve_and_keeps_its_bytes() {
    for (layout, spills) in MOVING.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let config = Config::new().layout(layout).budget(32 * MIB);
        let rig = Rig::new(if spills { config.spill(64 * MIB) } else { config });
        let [before, cache, after] = [MIB, MIB, 2 * MIB].map(|size| rig.filled(size));
        let mut bytes = own_bytes(&cache, MIB);
        while bytes.len() as u64 + 3 * MIB < 24 * MIB {
            let (old, more) = (bytes.len() as u64, pattern(bytes.len() as u64, MIB));
            rig.manager.resize(&cache, old + MIB, &mut rig.queue.clone()).unwrap();
            rig.manager.write(&cache, old, &more, &mut rig.queue.clone()).unwrap();
            bytes.extend(more);
        }
        let refusal = rig.manager.resize(&cache, 33 * MIB, &mut rig.queue.clone());
        assert!(matches!(refusal, Err(Error::Full(_))), "{refusal:?}");
        assert_eq!(rig.manager.size(&cache), Ok(21 * MIB));
        assert_starts_with(&rig, &cache, &bytes);
        [before, after].iter().for_each(|other| rig.assert_intact(other));
    }
}

#[test]
fn the_last_allocation_of_an_arena_grows_with_no_copy() {
    let (manager, mut queue) = simulated(Config::new().layout(Layout::Arena).budget(1024 * MIB));
    let [_weights, cache] = [100 * MIB, MIB].map(|size| manager.reserve(size).unwrap());
    (2..=916).for_each(|size| manager.resize(&cache, size * MIB, &mut queue).unwrap());
    let report = manager.report();
    assert_eq!((report.moved_bytes, report.spilled_bytes), (0, 0));
}

/// The bytes that restow copies while 64 caches grow a token at a time beside temporaries, over those that
/// copying each cache at each step would take. The budget is a multiple of what is live at the end.
fn share_copied(layout: Layout, token: u64, prompts: u64, steps: u64, budget: Option<f64>) -> f64 {
    let rng = &mut Rng::new(token + steps);
    let mut sizes: Vec<_> = (0..64).map(|_| token * (1 + rng.below(prompts))).collect();
    let last = sizes.iter().sum::<u64>() + 64 * token * steps + 8 * MIB;
    let config = budget.iter().fold(Config::new().layout(layout), |config, times| {
        config.budget((last as f64 * times) as u64)
    });
    let (manager, mut queue) = simulated(config);
    let reserve = |size, queue: &mut SimQueue| manager.reserve_moving(size, queue).unwrap();
    let caches: Vec<_> = sizes.iter().map(|&size| reserve(size, &mut queue)).collect();
    let (mut copying_each, mut _temporary) = (0, Handle::new());
    for _ in 0..steps {
        for (cache, size) in caches.iter().zip(&mut sizes) {
            _temporary = reserve(1 + rng.below(4 * token), &mut queue);
            copying_each += std::mem::replace(size, *size + token);
            manager.resize(cache, *size, &mut queue).unwrap();
        }
    }
    manager.check_invariants();
    let report = manager.report();
    (report.moved_bytes + report.spilled_bytes + report.fetched_bytes) as f64 / copying_each as f64
}

#[test]
fn growing_64_caches_by_a_token_copies_under_a_tenth_of_what_copying_each_would() {
    let mut shares = Vec::new();
    for layout in MOVING {
        for (token, prompts, steps) in [(4 * KIB, 1, 256), (16 * KIB, 1000, 200), (1000, 4000, 300)]
        {
            for budget in [None, Some(1.25), Some(1.1)] {
                let share = share_copied(layout, token, prompts, steps, budget);
                shares.push((share, format!("{share:.3}: {layout}, {token} a token, {budget:?}")));
            }
        }
    }
    shares.iter().for_each(|(_, case)| println!("{case}"));
    assert!(shares.iter().all(|&(share, _)| share < 0.1));
}

#[test]
fn growing_64_caches_until_they_fill_an_arena_copies_under_a_tenth_too() {
    for (token, prompts, steps) in
        [(16 * KIB, 1000, 200), (128 * KIB, 1000, 200), (64 * KIB, 1, 400)]
    {
        for budget in [1.03, 1.01, 1.0] {
            let share = share_copied(Layout::Arena, token, prompts, steps, Some(budget));
            println!("{share:.3}: arena, {token} a token, {budget}");
            assert!(share < 0.1);
        }
    }
}

#[test]
fn caches_that_share_the_last_free_bytes_keep_their_own() {
    for layout in MOVING {
        let rig = Rig::on(options(), Config::new().layout(layout).budget(2 * MIB));
        let (queue, mut size) = (&mut rig.queue.clone(), 100 * KIB);
        let caches: Vec<_> = (0..16).map(|_| rig.filled(size)).collect();
        while size < 126 * KIB {
            size += 512;
            caches.iter().for_each(|it| rig.manager.resize(it, size, queue).unwrap());
        }
        caches.iter().for_each(|it| assert_starts_with(&rig, it, &own_bytes(it, 100 * KIB)));
    }
}

#[test]
fn caches_that_have_outgrown_the_budget_grow_without_sliding_the_pool_for_each() {
    const TOKEN: u64 = 128 * KIB;
    for layout in MOVING {
        let budget = 64 * 1000 * TOKEN;
        let (manager, mut queue) =
            simulated(Config::new().layout(layout).budget(budget).spill(u64::MAX));
        let reserve = |_| manager.reserve_moving(1010 * TOKEN, &mut queue).unwrap();
        let caches: Vec<_> = (0..64).map(reserve).collect();
        for tokens in 1011..=1060 {
            caches.iter().for_each(|it| manager.resize(it, tokens * TOKEN, &mut queue).unwrap());
        }
        let moved = manager.report().moved_bytes;
        assert!(moved <= 50 * 3 * budget, "{layout}: {} budgets a token", moved / budget / 50);
    }
}

#[test]
fn headroom_goes_back_before_a_request_is_refused_or_spills() {
    for (layout, spills) in MOVING.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let config = Config::new().layout(layout).budget(256 * MIB);
        let (manager, mut queue) = simulated(if spills { config.spill(u64::MAX) } else { config });
        let cache = manager.reserve(90 * MIB).unwrap();
        manager.resize(&cache, 100 * MIB, &mut queue).unwrap();
        assert!(manager.report().pools[0].padding_bytes > 20 * MIB);
        let _rest = manager.reserve_moving(148 * MIB, &mut queue).unwrap();
        assert_eq!(manager.report().parked_bytes, 0);
    }
}

#[test]
fn a_resize_shows_in_generations_labels_and_marks() {
    let rig = Rig::new(Config::new());
    let (manager, queue) = (&rig.manager, &mut rig.queue.clone());
    let handle = rig.filled(Request::new(4 * KIB).label("cache"));
    manager.mark_failed_with(&handle, 2 * KIB.., std::sync::Arc::new(std::fmt::Error)).unwrap();
    let (generation, before) = (manager.generation(), manager.resolve(&handle).unwrap());
    manager.resize(&handle, KIB, queue).unwrap();
    let after = manager.resolve_for(&handle, Access::Read).unwrap();
    assert!(after.size == KIB && after.generation != before.generation);
    assert_eq!(manager.moved_since(generation), Some(vec![handle.id()]));
    assert_eq!((manager.holders()[0].bytes, manager.report().pools[0].padding_bytes), (KIB, 0));
    rig.assert_intact(&handle);
    manager.resize(&handle, 0, queue).unwrap();
    assert_eq!(manager.resolve(&handle).unwrap().size, 0);
}

#[test]
fn what_cannot_be_resized_is_refused_and_stays_as_it_is() {
    let rig = Rig::new(Config::new());
    let (manager, lane, handle) = (&rig.manager, rig.lane(), rig.filled(KIB));
    let resize = |handle: &Handle, size| manager.resize(handle, size, &mut rig.queue.clone());
    assert!(matches!(resize(&handle, u64::MAX), Err(Error::BufferTooBig { .. })));
    assert_eq!(resize(&manager.reserve(0).unwrap(), KIB), Err(Error::Empty));
    assert_eq!(resize(&Handle::new(), KIB), Err(Error::NoMemory));
    let uniform = manager.reserve(Request::new(KIB).memory(Memory::Uniform)).unwrap();
    assert!(matches!(resize(&uniform, 2 * KIB), Err(Error::Invalid(_))));
    let binding = manager.bind(&handle).unwrap();
    assert!(matches!(resize(&handle, 2 * KIB), Err(Error::Invalid(_))));
    drop(binding);
    let mut batch = manager.begin(&lane.stream).unwrap();
    let commands = rig.work(&mut batch, &handle, Access::Read);
    assert_eq!(resize(&handle, 2 * KIB), Err(Error::Unsubmitted));
    rig.submit(&lane, batch, commands);
    assert_eq!(manager.size(&handle), Ok(KIB));
    rig.assert_intact(&handle);
}
