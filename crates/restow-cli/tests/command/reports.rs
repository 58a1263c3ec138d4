//! `fit`, `map`, `demo`, the tables and the help.

use crate::support::{AWKWARD, Folder, assert_says, number};

#[test]
fn each_budget_that_fit_reports_passes_and_its_figures_are_the_replays() {
    let folder = Folder::with_real("transformer-snapshot.pickle");
    let report = folder.json("fit in");
    assert_eq!(number(&report, "pytorch_reserved_bytes"), 316_669_952);
    let layouts = report["layouts"].as_array().unwrap();
    assert_eq!(layouts.len(), 5);
    for fit in layouts {
        let replay =
            format!("replay in --backend sim --layout {}", fit["layout"].as_str().unwrap());
        let budget = number(fit, "smallest_budget_bytes");
        let (free, tight) =
            (folder.json(&replay), folder.json(&format!("{replay} --budget {budget}")));
        for key in ["peak_reserved_bytes", "moved_bytes", "driver_allocations"] {
            assert_eq!(
                (&fit[key], &fit["at_smallest_budget"][key]),
                (&free[key], &tight[key]),
                "{key}"
            );
        }
        if fit["layout"] == "arena" {
            folder.fails(1, &format!("{replay} --budget {}", budget - budget / 500));
        }
    }
    assert_says(
        &folder.text("fit in"),
        &["954 allocations", "235.30 MiB", "PyTorch itself", "302.00 MiB (1.283x)"],
    );
}

#[test]
fn a_budget_that_fit_prints_passes_as_it_is_written() {
    for size in (0..12).map(|step| (1 << 30) + step * 1_234_567) {
        let folder = Folder::with(format!("a 1 {size}\n"));
        let text = folder.text("fit in --layout arena");
        let row = text.lines().find(|line| line.starts_with("arena")).unwrap();
        let words: Vec<_> = row.split_whitespace().collect();
        for budget in [words[4..6].concat(), words[6].trim_matches(['(', ')']).into()] {
            folder.text(&format!("replay in --backend sim --layout arena --budget {budget}"));
        }
    }
}

#[test]
fn fit_says_which_layouts_cannot_run_a_workload() {
    let folder = Folder::with("a 1 6000000000\n");
    assert_says(&folder.text("fit in"), &["\narena ", "compact cannot run it: line 1"]);
    folder.fails(1, "fit in --layout compact");
}

#[test]
fn the_arena_is_advised_before_a_scale_for_an_allocation_larger_than_a_page() {
    let folder = Folder::with("a 1 6000000000\n");
    for command in ["fit in --layout compact", "replay in --backend sim", "map in -o out"] {
        assert_says(&folder.fails(1, command), &["--layout arena would fit it whole. --scale 2"]);
    }
    folder.text("replay in --backend sim --layout arena");
}

#[test]
fn a_workload_far_beyond_any_device_is_not_simulated() {
    let folder =
        Folder::with((0..33).map(|id| format!("a {id} {}\n", 1u64 << 40)).collect::<String>());
    for command in ["fit in", "replay in --backend sim", "map in -o out"] {
        let message = folder.fails(1, &format!("{command} --layout exclusive"));
        assert_says(&message, &["33.00 TiB live", "room for 32.00 TiB", "--scale"]);
    }
}

#[test]
fn a_workload_with_nothing_in_it_has_a_report() {
    for trace in ["# restow trace 1\n", "a 1 0\ns\n"] {
        let folder = Folder::with(trace);
        for command in ["fit in", "replay in --backend sim", "map in -o out"] {
            let text = folder.text(command);
            assert!(text.contains("0 B") && !text.contains("NaN"), "{text}");
        }
    }
}

#[test]
fn a_map_has_the_figures_of_its_journal_or_of_a_replay_on_sim() {
    let folder = Folder::with(AWKWARD);
    let exclusive = folder.json("replay in --backend sim --layout exclusive --journal journal");
    let compact = folder.json("replay in --backend sim");
    assert_ne!(exclusive["driver_bytes"], compact["driver_bytes"]);
    for (source, replay) in
        [("journal", &exclusive), ("in", &compact), ("journal --layout compact", &compact)]
    {
        assert_eq!(
            folder.json(&format!("map {source} -o out"))["driver_bytes"],
            replay["driver_bytes"],
            "{source}"
        );
    }
}

#[test]
fn a_map_gives_its_two_peaks_as_two_moments() {
    let folder = Folder::with("+ 1 0 1024\na 1 1024 1 0\nf 1\n+ 2 0 1024\n");
    let text = folder.text("map in -o out");
    assert_eq!(text, "wrote out: peak live 1.00 KiB, peak reserved 2.00 KiB (2.000x)\n");
}

#[test]
fn a_map_of_a_wrong_journal_is_refused() {
    let folder = Folder::with("+ 1 0 1024\na 1 512 1 0\na 2 512 1 256\n");
    assert_says(&folder.fails(2, "map in -o out"), &["line 3", "overlaps"]);
}

pub(crate) fn the_demo_recovers_its_memory(flags: &str) {
    let report = Folder::new().json(&format!("demo {flags}"));
    let ratio = |stage: usize| {
        let stage = &report["stages"][stage];
        number(stage, "reserved_bytes") as f64 / number(stage, "live_bytes") as f64
    };
    assert!(ratio(1) > 3.0 && ratio(2) < 1.1, "{report}");
    assert!(number(&report, "moved_bytes") > 0);
    assert_eq!(report["verified_bytes"], report["allocated_bytes"]);
}

#[test]
fn the_demo_recovers_host_memory() {
    the_demo_recovers_its_memory("--backend host");
}

#[test]
fn the_table_is_in_human_units() {
    let text = Folder::with_real("gpt2-train.trace").text("replay in --backend sim");
    assert_says(&text, &["14,778", "7.17 GiB", "sim", "compact"]);
}

#[test]
fn each_command_has_examples_in_its_help() {
    for command in ["", "replay", "demo", "devices", "fit", "convert", "map"] {
        assert_says(
            &Folder::new().text(&format!("{command} --help")),
            &["Examples:", &format!("  restow {command}")],
        );
    }
}
