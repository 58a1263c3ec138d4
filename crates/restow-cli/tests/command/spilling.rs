//! `--spill`: a replay below the peak, and the traffic that `fit` foretells.

use restow::storage::sim::SimStorage;
use restow_trace::{Journal, Trace};

use crate::support::Folder;

/// Eight allocations of 8 MiB, each read three times in turn.
fn scan() -> Folder {
    let made = (0..8).map(|id| format!("a {id} {}\n", 8 << 20));
    Folder::with(made.chain((0..24).map(|turn| format!("o {} >\n", turn % 8))).collect::<String>())
}

#[test]
fn half_the_peak_passes_only_with_enough_host_memory() {
    let (folder, replay) = (scan(), "replay in --backend sim --budget 0.5x");
    let report = folder.audited(1, "--backend sim --budget 0.5x --spill 1GiB");
    assert!(report["fetched_bytes"].as_u64() >= Some(64 << 20));
    assert!(report["peak_reserved_bytes"].as_u64() <= Some(32 << 20));
    assert!(folder.fails(1, replay).contains("out of device memory"));
    assert!(folder.fails(1, &format!("{replay} --spill 16MiB")).contains("of a cap of 16.00 MiB"));
    assert!(folder.fails(2, &format!("{replay} --spill --layout adaptive")).contains("compact or"));
    assert!(folder.fails(2, &format!("{replay} --spill --no-park")).contains("--no-park"));
}

#[test]
fn fit_gives_the_traffic_that_a_replay_then_has() {
    let folder = scan();
    let budgets = folder.json("fit in --spill")["spill"]["budgets"].take();
    let replayed = folder.json("replay in --backend sim --layout arena --budget 0.5x --spill");
    let at_half = budgets.as_array().unwrap().iter().find(|it| it["budget_bytes"] == 32 << 20);
    for key in ["spilled_bytes", "fetched_bytes", "peak_host_bytes"] {
        assert_eq!(at_half.unwrap()[key], replayed[key]);
    }
    assert!(folder.text("fit in --spill").contains("With spilling, in the arena layout"));
    assert!(folder.json("fit in")["spill"].is_null());
}

#[test]
fn the_stable_layout_pages_within_its_budget_and_its_host_memory() {
    let (folder, replay) = (scan(), "replay in --backend sim --layout stable");
    let report = folder.json(&format!("{replay} --budget 0.5x --spill 1GiB"));
    assert!(report["peak_reserved_bytes"].as_u64() <= Some(32 << 20));
    assert!(report["fetched_bytes"].as_u64() >= Some(64 << 20));
    // Nothing is written after its allocation, so nothing is saved twice.
    assert!((Some(32 << 20)..=Some(64 << 20)).contains(&report["spilled_bytes"].as_u64()));
    assert_eq!(folder.audited(1, "--backend sim --layout stable --spill")["spilled_bytes"], 0);
    let full = folder.fails(1, &format!("{replay} --budget 0.5x --spill 16MiB"));
    assert!(full.contains("the host has no room for more than 16.00 MiB"), "{full}");
    let cramped = folder.text(&format!("{replay} --budget 4MiB --spill"));
    assert!(cramped.contains("up to 4.00 MiB of one operation"), "{cramped}");
}

/// Random sizes, so that pieces are shared and stitched, with every kind of record.
fn random_program(seed: u64) -> String {
    let (mut rng, mut live, mut lines) = (fastrand::Rng::with_seed(seed), Vec::new(), Vec::new());
    for id in 0..150 {
        let size = if rng.u8(..20) == 0 { 0 } else { rng.u64(1..40 << 20) >> rng.u32(..5) };
        lines.push(format!("a {id} {size}"));
        live.push(id);
        let [read, written, bound] = [(); 3].map(|()| live[rng.usize(..live.len())]);
        lines.push(format!("p {bound}\no {read} {id} > {written}\nu {bound}"));
        while live.len() > rng.usize(20..60) {
            lines.push(format!("f {}", live.swap_remove(rng.usize(..live.len()))));
        }
        lines.extend(
            [(10, "s"), (40, "c")].map(|(odds, it)| it.repeat((rng.u8(..odds) == 0).into())),
        );
    }
    lines.join("\n") + "\n"
}

#[test]
fn the_journal_of_a_paged_replay_is_valid_and_shows_what_left() {
    for seed in 0..12 {
        let folder = Folder::with(random_program(seed));
        let contents = ["random", "bf16"][seed as usize % 2];
        let flags = format!("--layout stable --budget 0.5x --spill --contents {contents}");
        let report = folder.json(&format!("replay in --backend sim {flags} --journal journal"));
        let journal = Journal::read(std::fs::File::open(folder.path("journal")).unwrap()).unwrap();
        let trace = Trace::open(folder.path("in")).unwrap();
        journal.audit(&trace, &SimStorage::default_limits()).unwrap();
        let drawn = folder.json("map journal --output map.html");
        assert!(drawn["peak_reserved_bytes"].as_u64() <= report["peak_reserved_bytes"].as_u64());
        assert!(report["peak_reserved_bytes"].as_u64() <= report["budget_bytes"].as_u64());
        assert!(drawn["fetched_bytes"].as_u64() > Some(0), "seed {seed}");
    }
}

#[test]
fn fit_pages_a_recording_of_the_stable_layout() {
    let folder = scan();
    let head = "# restow journal 2\n# note: recorded with the stable layout\n";
    std::fs::write(
        folder.path("in"),
        head.to_owned() + &std::fs::read_to_string(folder.path("in")).unwrap(),
    )
    .unwrap();
    let spill = folder.json("fit in --spill")["spill"].take();
    let replayed = folder.json("replay in --backend sim --layout stable --budget 0.5x --spill");
    let at_half =
        spill["budgets"].as_array().unwrap().iter().find(|it| it["budget_bytes"] == 32 << 20);
    assert_eq!(spill["layout"], "stable");
    assert_eq!(at_half.unwrap()["fetched_bytes"], replayed["fetched_bytes"]);
    assert!(
        folder.text("fit in --spill").contains("No operation of this workload says what it writes")
    );
}
