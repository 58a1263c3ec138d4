//! Traces with operations: their format, their replay under a budget below the peak, and its traffic.

use std::collections::{BTreeSet, HashMap};
use std::num::NonZeroU64;

use restow::storage::host::HostStorage;
use restow::storage::sim::SimStorage;
use restow::{Access, Config, Layout, Manager};
use restow_trace::{
    Cause, Event, Figures, HostVerifier, Journal, Recorder, Replay, ReplayError, Trace,
};

use crate::programs::{self, Family};
use crate::support::{Disk, real};

fn read(text: &str) -> Result<Trace, restow_trace::ReadError> {
    Trace::read(text.as_bytes())
}

fn recorded(name: &str) -> Trace {
    Trace::open(real(&format!("uses/{name}.trace.gz"))).unwrap()
}

fn spilling(layout: Layout, trace: &Trace, share: f64) -> (Config, u64) {
    let budget = (trace.peak_live_bytes() as f64 * share) as u64;
    (Config::new().layout(layout).budget(budget).spill(u64::MAX), budget)
}

/// A replay on the arena, with fetching and saving ahead.
fn figures(trace: &Trace, share: f64) -> Result<Figures, ReplayError> {
    figures_in(Layout::Arena, trace, share)
}

fn figures_in(layout: Layout, trace: &Trace, share: f64) -> Result<Figures, ReplayError> {
    let storage = SimStorage::new();
    let [mut queue, fetch, copy_out] = [(); 3].map(|()| storage.queue());
    let manager = Manager::new(storage, spilling(layout, trace, share).0).unwrap();
    let manager = manager.with_spill_queues(fetch, copy_out).unwrap();
    Replay::new(trace).run(&manager, &mut queue).map(|outcome| outcome.figures)
}

/// The bytes that cross the link in it.
fn traffic(trace: &Trace, share: f64) -> u64 {
    let figures = figures(trace, share).unwrap();
    figures.spilled_bytes + figures.fetched_bytes
}

/// The same for a device with no fragmentation, that sends away what was used longest ago, or with
/// `foresees` what is next used furthest ahead.
fn yardstick(trace: &Trace, share: f64, foresees: bool) -> u64 {
    let operands = |event| match event {
        Event::Allocate(it) => vec![(it, true)],
        Event::Operation(it) => {
            it.reads().map(|it| (it, false)).chain(it.writes().map(|it| (it, true))).collect()
        }
        _ => Vec::new(),
    };
    let mut uses = vec![BTreeSet::new(); trace.allocations()];
    for (time, event) in trace.events().enumerate() {
        operands(event).iter().for_each(|(it, _)| _ = uses[it.index].insert(time));
    }
    let (mut room, mut crossed) = (spilling(Layout::Arena, trace, share).1 as i64, 0);
    let (mut here, mut order, mut dirty) = (HashMap::new(), BTreeSet::new(), BTreeSet::new());
    for (time, event) in trace.events().enumerate() {
        if let Event::Free(it) = event
            && let Some(rank) = here.remove(&it.index)
        {
            order.remove(&(rank, it.index, it.size));
            room += it.size as i64;
        }
        for (it, _) in operands(event) {
            match here.insert(it.index, usize::MAX) {
                Some(rank) => _ = order.remove(&(rank, it.index, it.size)),
                None => {
                    room -= it.size as i64;
                    crossed += if matches!(event, Event::Allocate(_)) { 0 } else { it.size };
                }
            }
        }
        while room < 0 {
            let (_, index, size) = order.pop_first().expect("each operation fits");
            here.remove(&index);
            room += size as i64;
            crossed += if dirty.remove(&index) { size } else { 0 };
        }
        for (it, is_written) in operands(event) {
            let next = uses[it.index].range(time + 1..).next();
            let rank = if foresees { next.map_or(0, |next| usize::MAX - next) } else { time };
            here.insert(it.index, rank);
            order.insert((rank, it.index, it.size));
            dirty.extend(is_written.then_some(it.index));
        }
    }
    crossed
}

#[test]
fn traffic_is_near_that_of_sending_away_the_least_recent() {
    for name in ["gpt2-train", "llama-chat", "llama-decode", "lora-checkpoint"] {
        let trace = recorded(name);
        // One of the last trace's operations takes over half of its peak.
        for share in [0.75, 0.5].into_iter().take(if name.starts_with("lora") { 1 } else { 2 }) {
            let ratio = traffic(&trace, share) as f64 / yardstick(&trace, share, false) as f64;
            assert!(ratio <= 1.25, "{name} at {share}: {ratio:.3}");
        }
    }
}

#[test]
fn traffic_for_a_scan_over_weights_is_near_that_of_knowing_the_future() {
    let sizes = [8, 2, 2, 8, 28, 28, 28].repeat(24).into_iter().zip(0..);
    let mut text: String = sizes.map(|(size, id)| format!("a {id} {}\n", size << 20)).collect();
    text.extend((0..168).cycle().take(168 * 30).map(|id| format!("o {id} >\n")));
    let (scan, decode) = (read(&text).unwrap(), recorded("llama-decode"));
    for (trace, share) in [(&scan, 0.9), (&scan, 0.75), (&scan, 0.5), (&decode, 0.4)] {
        let ratio = traffic(trace, share) as f64 / yardstick(trace, share, true) as f64;
        assert!(ratio <= 1.3, "at {share}: {ratio:.3}");
    }
}

/// Holds members of a family to `most` times a yardstick, at budgets from 0.3 to 0.75 of their peaks.
fn assert_near_yardstick(name: &str, family: Family, foresees: bool, most: f64) {
    let ratios = [(0, 0.75), (1, 0.3), (2, 0.45), (3, 0.6)].map(|(seed, share)| {
        let trace = read(&programs::member(family, seed)).unwrap();
        traffic(&trace, share) as f64 / yardstick(&trace, share, foresees) as f64
    });
    println!("{name}: {ratios:.2?}");
    assert!(ratios.iter().all(|&ratio| ratio <= most), "{name}: {ratios:.3?}");
}

#[test]
fn families_of_scans_and_bursts_are_near_knowing_the_future() {
    assert_near_yardstick("scan", programs::scan, true, 1.15);
    assert_near_yardstick("bursts", programs::bursts, true, 1.25);
    assert_near_yardstick("uneven bursts", programs::uneven_bursts, true, 1.25);
    assert_near_yardstick("layer bursts", programs::layer_bursts, true, 1.25);
}

#[test]
fn families_with_no_period_are_near_sending_away_the_least_recent() {
    assert_near_yardstick("chats", programs::chats, false, 1.1);
    assert_near_yardstick("random models", programs::random_models, false, 1.1);
    assert_near_yardstick("experts", programs::experts, false, 1.1);
}

#[test]
fn a_model_that_barely_fits_is_not_evicted_for_the_cache_of_another_chat() {
    let trace = read(&programs::member(programs::few_chats, 0)).unwrap();
    // The model and one cache take 0.28 of the peak.
    for share in [0.3, 0.32] {
        let ratio = traffic(&trace, share) as f64 / yardstick(&trace, share, false) as f64;
        assert!(ratio <= 1.1, "at {share}: {ratio:.3}");
    }
}

/// These members have so little traffic that a few wasted saves, or a late change of guide, are a tenth of it.
#[test]
fn chats_whose_caches_nearly_fit_are_near_sending_away_the_least_recent_in_both_layouts() {
    let [chats, few]: [Family; 2] = [programs::chats, programs::few_chats];
    for (family, seed, share) in
        [(chats, 4, 0.512), (few, 1, 0.578), (few, 1, 0.7), (few, 114, 0.503)]
    {
        let trace = read(&programs::member(family, seed)).unwrap();
        for layout in [Layout::Arena, Layout::Compact] {
            let Figures { spilled_bytes, fetched_bytes, .. } =
                figures_in(layout, &trace, share).unwrap();
            let ratio =
                (spilled_bytes + fetched_bytes) as f64 / yardstick(&trace, share, false) as f64;
            assert!(ratio <= 1.1, "{layout}, seed {seed} at {share}: {ratio:.3}");
        }
    }
}

#[test]
fn families_that_change_are_near_sending_away_the_least_recent() {
    assert_near_yardstick("moving hot set", programs::moving_hot_set, false, 1.1);
    assert_near_yardstick("changing phases", programs::changing_phases, false, 1.1);
    assert_near_yardstick("changing lengths", programs::changing_lengths, false, 1.15);
}

#[test]
fn a_model_that_is_taken_up_again_is_not_fetched_at_every_pass() {
    let mut dice = fastrand::Rng::with_seed(1);
    let mut text: String = (0..96).map(|id| format!("a {id} {}\n", 32 << 20)).collect();
    for _ in 0..120 {
        let (first, passes) = (16 * dice.usize(..6), dice.usize(2..10));
        text.extend((0..16 * passes).map(|at| format!("o {} >\n", first + at % 16)));
    }
    let trace = read(&text).unwrap();
    // At 0.5 the yardstick, which keeps nothing free, holds three whole models where restow holds two.
    for share in [0.75, 0.55] {
        let ratio = traffic(&trace, share) as f64 / yardstick(&trace, share, false) as f64;
        assert!(ratio <= 1.25, "at {share}: {ratio:.3}");
    }
}

#[test]
fn fetching_ahead_moves_less_on_the_device_than_crosses_the_link() {
    let mut text = String::new();
    let sizes = [9, 9, 9, 9, 36, 36].repeat(12);
    text.extend(sizes.iter().zip(0..).map(|(size, id)| format!("a {id} {}\n", size << 20)));
    for (id, weight) in (100..).zip((0..72).cycle().take(72 * 20)) {
        let size = (12 << 20) + id * 1024;
        text += &format!("a {id} {size}\no {weight} > {id}\n");
        text.extend((id >= 172).then(|| format!("o {} > {id}\nf {}\n", id - 72, id - 72)));
    }
    let figures = figures(&read(&text).unwrap(), 0.4).unwrap();
    assert!(figures.moved_bytes < figures.fetched_bytes, "{figures:?}");
}

#[test]
fn a_recording_says_that_a_result_needs_room_beside_its_operands() {
    let (storage, file) = (SimStorage::new(), Disk::new());
    let manager = Manager::new(storage, Config::new()).unwrap();
    let recorder = Recorder::start(&manager, file.clone());
    let [operand, dropped, _idle] = [40, 1, 40].map(|mib| manager.reserve(mib << 20).unwrap());
    let operands = [(&operand, Access::Read), (&dropped, Access::Read)];
    let _resident = manager.try_make_resident(&operands).unwrap();
    drop(dropped);
    let _result = manager.reserve(40 << 20).unwrap();
    recorder.finish().unwrap();
    let trace = read(&file.text()).unwrap();
    assert!(figures(&trace, 0.8).is_ok() && figures(&trace, 0.6).is_err());
}

#[test]
fn a_replay_at_half_its_peak_keeps_every_byte_and_its_journal_has_the_same_figures() {
    let trace = recorded("gpt2-train").scaled(NonZeroU64::new(4096).unwrap());
    let (storage, file) = (HostStorage::new(), Disk::new());
    let ([mut queue, fetch, copy_out], limits) =
        ([(); 3].map(|()| storage.queue()), restow::storage::Storage::limits(&storage).clone());
    let manager = Manager::new(storage, spilling(Layout::Compact, &trace, 0.6).0).unwrap();
    let manager = manager.with_spill_queues(fetch, copy_out).unwrap();
    let verifier = &mut HostVerifier::new();
    let replay = Replay::new(&trace).journal(file.clone()).verifier(verifier);
    let outcome = replay.run(&manager, &mut queue).unwrap();
    assert!(outcome.figures.fetched_bytes > 0 && outcome.verified_bytes > trace.allocated_bytes());

    let journal = Journal::read(file.text().as_bytes()).unwrap();
    journal.audit(&trace, &limits).unwrap();
    assert_eq!(journal.figures(), outcome.figures);
}

#[test]
fn binding_what_was_spilled_fetches_it_and_adds_no_record_to_the_trace() {
    let trace = read("a 1 67108864\na 2 67108864\np 1\nu 1\n").unwrap();
    let (storage, file) = (SimStorage::new(), Disk::new());
    let mut queue = storage.queue();
    let manager = Manager::new(storage, spilling(Layout::Arena, &trace, 0.75).0).unwrap();
    Replay::new(&trace).journal(file.clone()).run(&manager, &mut queue).unwrap();
    let journal = Journal::read(file.text().as_bytes()).unwrap();
    journal.audit(&trace, &SimStorage::default_limits()).unwrap();
    assert_eq!(journal.figures().fetched_bytes, 64 << 20);
}

#[test]
fn operations_are_read_in_any_spacing_and_written_in_version_2() {
    let trace = read("a 1 8\na 2 8\no 1 2 > 2\no 1>2 # add\no > 1\no,1,2,>,,\no >\n").unwrap();
    let mut written = Vec::new();
    trace.write(&mut written).unwrap();
    let text = "# restow trace 2\na 1 8\na 2 8\no 1 2 > 2\no 1 > 2\no > 1\no 1 2 >\no >\n";
    assert_eq!(String::from_utf8(written).unwrap(), text);
}

#[test]
fn an_operation_that_is_cut_off_or_uses_what_is_not_live_is_refused() {
    for (record, cause) in [
        ("o 1", Cause::Malformed),
        ("o 1 > 1 > 1", Cause::Malformed),
        ("o x > 1", Cause::Malformed),
        ("o 1 > 2", Cause::Inconsistent),
    ] {
        assert_eq!(read(&format!("a 1 8\n{record}\n")).unwrap_err().cause(), cause, "{record}");
    }
}

#[test]
fn a_journal_may_not_rely_on_a_host_copy_that_an_operation_made_stale() {
    let journal =
        |record| Journal::read(format!("+ 0 0 8\na 1 8 0 0\nh 1\n{record}\ne 1\n").as_bytes());
    assert!(journal("o 1 >").is_ok());
    assert_eq!(journal("o > 1").unwrap_err().cause(), Cause::Inconsistent);
}

#[test]
fn a_recording_that_changes_to_version_2_at_its_first_operation_opens_whole() {
    let text = "# restow journal 1\n+ 0 0 8\na 1 8 0 0\n# restow journal 2\no > 1\n";
    assert_eq!(Journal::read(text.as_bytes()).unwrap().trace().operations(), 1);
}
