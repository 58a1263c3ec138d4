//! `--contents`: replays whose allocations pack, on `sim` and on devices.

use restow_trace::Journal;
use serde_json::Value;

use crate::support::{Folder, assert_says, number};

/// 48 weights of about this size, read in turn for four steps. Each step also writes one of them.
fn weights(size: u64) -> Folder {
    let mut text: String = (0..48).map(|id| format!("a {id} {}\n", size - id)).collect();
    for step in 0..4 {
        text.extend((0..48).map(|id| format!("o {id} >\n")));
        text += &format!("o > {step}\ns\n");
    }
    Folder::with(text)
}

/// Replays with a journal, which must be valid and have the report's figures.
fn journalled(folder: &Folder, flags: &str) -> Value {
    let report = folder.json(&format!("replay in --spill --journal journal {flags}"));
    let figures = Journal::read(folder.read("journal").as_bytes()).unwrap().figures();
    for (key, figure) in [
        ("peak_reserved_bytes", figures.peak_reserved_bytes),
        ("moved_bytes", figures.moved_bytes),
        ("spilled_bytes", figures.spilled_bytes),
        ("fetched_bytes", figures.fetched_bytes),
    ] {
        assert_eq!(number(&report, key), figure, "{key} with {flags}");
    }
    assert!(number(&report, "peak_reserved_bytes") <= number(&report, "budget_bytes"));
    report
}

/// The bytes that cross the link at half the peak, for contents that pack better and better.
fn crossed(layout: &str) -> [u64; 4] {
    let folder = weights(16 << 20);
    ["random", "f32", "bf16", "zeros"].map(|contents| {
        let flags = format!("--backend sim --layout {layout} --budget 0.5x --contents {contents}");
        let report = journalled(&folder, &flags);
        let plain = number(&report, "spilled_bytes") + number(&report, "fetched_bytes");
        let packs = contents != "random";
        assert_eq!(number(&report, "peak_packed_bytes") > 0, packs, "{report}");
        assert_eq!(folder.read("journal").contains("# restow journal 3\n"), packs);
        assert!(packs || number(&report, "crossed_bytes") == plain, "{report}");
        number(&report, "crossed_bytes")
    })
}

#[test]
fn in_an_arena_the_better_the_contents_pack_the_less_crosses_the_link() {
    let crossed = crossed("arena");
    assert!(crossed.is_sorted_by(|more, less| more > less), "{crossed:?}");
}

#[test]
fn zeros_never_cross_the_link_in_the_compact_layout() {
    assert_eq!(crossed("compact")[3], 0);
}

#[test]
fn fit_foretells_what_packing_saves() {
    let folder = weights(16 << 20);
    for layout in ["arena", "stable"] {
        let flags = format!("in --spill --layout {layout} --contents bf16");
        let budgets = folder.json(&format!("fit {flags}"))["spill"]["budgets"].take();
        let replay =
            format!("replay {flags} --backend sim --budget {}", budgets[3]["budget_bytes"]);
        let replayed = folder.json(&replay);
        for key in ["crossed_bytes", "peak_packed_bytes"] {
            assert!(number(&replayed, key) > 0 && budgets[3][key] == replayed[key], "{key}");
        }
        assert_says(&folder.text(&replay), &["crossed the link"]);
    }
    assert_says(&folder.text("fit in --spill --layout arena"), &["over the link", "--contents"]);
}

fn packs_as_sim_does_and_keeps_every_byte(backend: &str) {
    let (folder, flags) = (weights(128 << 10), "--budget 0.5x --min-page-size 4KiB");
    for contents in ["bf16", "f32", "zeros"] {
        let [real, simulated] = [backend, "sim"].map(|backend| {
            journalled(&folder, &format!("--backend {backend} {flags} --contents {contents}"))
        });
        assert!(number(&real, "verified_bytes") > number(&real, "allocated_bytes"));
        let [real, simulated] = [real, simulated].map(|it| number(&it, "peak_packed_bytes"));
        assert!(
            real > 0 && real.abs_diff(simulated) < simulated / 10,
            "{contents}: {real}, {simulated}"
        );
    }
    // Memory that nothing has filled must not pack as zeros do.
    let unfilled = journalled(&folder, &format!("--backend {backend} {flags}"));
    assert_eq!(number(&unfilled, "peak_packed_bytes"), 0);
}

#[test]
fn host_memory_packs_as_sim_does() {
    packs_as_sim_does_and_keeps_every_byte("host");
}

#[test]
#[ignore = "needs a Vulkan device"]
fn vulkan_packs_as_sim_does() {
    packs_as_sim_does_and_keeps_every_byte("vulkan");
}
