//! Criterion benchmarks of restow alone, on the simulated back end.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{BatchSize, BenchmarkId, Criterion, Throughput};
use restow::storage::sim::SimStorage;
use restow::{Access, Config, Layout, Manager};
use restow_bench::{
    CHURN_COUNTS, Churn, Index, Moves, Player, RANGE, Resolver, Restow, Subject, Workload, player,
};

fn compact(moves: Moves, slots: usize) -> Box<dyn Player> {
    player(Restow::simulated(Layout::Compact, moves, None), slots)
}

fn reserve_and_free(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("reserve and free");
    for &layout in Layout::ALL {
        let mut restow = Restow::simulated(layout, Moves::Forbidden, None);
        group.bench_function(layout.to_string(), |bencher| {
            bencher.iter(|| restow.allocate(black_box(64 << 10)).expect("there is no budget"));
        });
    }
}

fn resolve(criterion: &mut Criterion) {
    const LIVE: usize = 1_000;
    let resolver = Resolver::new(LIVE);
    let mut group = criterion.benchmark_group(format!("resolve {LIVE} handles"));
    group.throughput(Throughput::Elements(LIVE as u64));
    group.bench_function("alone", |bencher| bencher.iter(|| resolver.resolve_all()));
    group.bench_function("in a batch", |bencher| bencher.iter(|| resolver.batch_all()));
}

/// Times a layer of a model that fits: it names its operands, reserves its result and resolves all three.
fn operation(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("operation that fits");
    for (name, spills) in [("spilling off", false), ("spilling on", true)] {
        let (storage, config) = (SimStorage::new(), Config::new().budget(1 << 30));
        let [mut queue, fetch, copy_out] = [(); 3].map(|()| storage.queue());
        let manager = match spills {
            true => Manager::new(storage, config.spill(u64::MAX))
                .and_then(|manager| manager.with_spill_queues(fetch, copy_out)),
            false => Manager::new(storage, config),
        };
        let manager = manager.expect("the simulated device can spill");
        let reserve = || manager.reserve(4 << 20).expect("it fits");
        let (weights, mut input) = ([(); 128].map(|()| reserve()), reserve());
        let mut weights = weights.iter().cycle();
        let mut layer = || -> restow::Result<()> {
            let weight = weights.next().expect("they go round");
            let [first, second] = [(&input, Access::Read), (weight, Access::Read)];
            let _resident = manager.make_resident(&[first, second], &mut queue)?;
            let result = manager.reserve_moving(4 << 20, &mut queue)?;
            black_box(manager.resolve_all(&[first, second, (&result, Access::Overwrite)])?);
            input = result;
            Ok(())
        };
        group.bench_function(name, |bencher| bencher.iter(|| layer().expect("it fits")));
    }
}

/// Times one free and one allocate. The state carries on from sample to sample.
fn churn(criterion: &mut Criterion, name: &str, start: impl Fn(usize) -> Box<dyn Player>) {
    /// Pairs drawn at once, outside the timing: few enough to stay in the cache.
    const DRAWN: u64 = 4096;
    let mut group = criterion.benchmark_group(name);
    for live in CHURN_COUNTS {
        let mut state = None;
        group.bench_function(BenchmarkId::from_parameter(live), |bencher| {
            let (churn, player) = state.get_or_insert_with(|| {
                let (mut churn, mut player) = (Churn::new(live, 1), start(live));
                player.play(&[churn.fill(), churn.warm_up()].concat()).expect("there is no budget");
                (churn, player)
            });
            bencher.iter_custom(|pairs| {
                let time = |done: u64| {
                    let ops = churn.pairs((pairs - done).min(DRAWN) as usize);
                    let start = Instant::now();
                    player.play(&ops).expect("there is no budget");
                    start.elapsed()
                };
                (0..pairs).step_by(DRAWN as usize).map(time).sum()
            });
        });
    }
}

fn traces(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("trace");
    group.sample_size(20);
    for trace in Workload::six() {
        group.bench_function(&trace.name, |bencher| {
            bencher.iter_batched_ref(
                || compact(Moves::Allowed, trace.slots),
                |player| player.play(&trace.ops).expect("there is no budget"),
                BatchSize::PerIteration,
            );
        });
    }
}

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_millis(1500))
        .configure_from_args();
    reserve_and_free(&mut criterion);
    resolve(&mut criterion);
    operation(&mut criterion);
    churn(&mut criterion, "churn without moves", |live| compact(Moves::Forbidden, live));
    churn(&mut criterion, "churn with moves", |live| compact(Moves::Allowed, live));
    churn(&mut criterion, "churn on the index alone", |live| player(Index::new(RANGE), live));
    traces(&mut criterion);
    criterion.final_summary();
}
