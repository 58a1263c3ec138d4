//! `--spill`: a replay below the peak, and the traffic that `fit` foretells.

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
