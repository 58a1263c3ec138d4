//! `replay` with no device: its figures, its journal, its flags and its exit statuses.

use crate::support::{AWKWARD, Folder, TRACES, assert_says, number};

const LAYOUTS: [&str; 5] = ["compact", "adaptive", "exclusive", "arena", "stable"];

#[test]
fn the_journal_of_each_real_trace_agrees_with_the_report_in_each_layout() {
    for name in TRACES {
        let folder = Folder::with_real(&format!("{name}.trace"));
        for layout in LAYOUTS {
            let report = folder.audited(1, &format!("--backend sim --layout {layout}"));
            assert_eq!((&report["backend"], &report["layout"]), (&"sim".into(), &layout.into()));
        }
    }
}

#[test]
fn empty_allocations_nested_bindings_and_reused_ids_are_journalled_and_verified() {
    let folder = Folder::with(AWKWARD);
    for layout in LAYOUTS {
        let backend = if matches!(layout, "arena" | "stable") { "sim" } else { "host --verify" };
        let report = folder.audited(1, &format!("--backend {backend} --layout {layout}"));
        assert_eq!(number(&report, "allocations"), 6);
        assert_eq!(number(&report, "peak_live_bytes"), 39_000_083);
        assert_eq!(number(&report, "final_live_bytes"), 9_000_006);
        assert_says(&folder.read("journal"), &["journal 2\n", " # weights\n"]);
    }
}

#[test]
fn the_stable_layout_stitches_any_size_and_needs_virtual_memory() {
    let folder = Folder::with(
        "a 1 3000000000\na 2 30000000\na 3 3000000000\nf 1\nf 3\na 4 5900000000\nf 4\n",
    );
    let report = folder.audited(1, "--backend sim --layout stable --budget 1.01x");
    assert!(number(&report, "driver_mappings") > number(&report, "driver_allocations"));
    assert_says(&folder.read("journal"), &["\nt 0 "]);
    assert_says(
        &folder.fails(2, "replay in --backend host --layout stable --scale 100"),
        &["virtual memory"],
    );
}

#[test]
fn verifying_changes_no_placement() {
    let folder = Folder::with_real("model-swap.trace");
    let journal = |flags| {
        let report = folder.audited(512, &format!("--backend host --min-page-size 4KiB {flags}"));
        assert!(number(&report, "moved_bytes") > 0);
        folder.placements()
    };
    assert!(journal("") == journal("--verify"));
}

#[test]
fn a_journal_replays_as_its_trace_does() {
    let folder = Folder::with(AWKWARD);
    let report = folder.json("replay in --backend sim --journal journal");
    assert_eq!(folder.json("replay journal --backend sim"), report);
}

#[test]
fn a_budget_caps_the_reserved_bytes_and_a_multiple_follows_the_scale() {
    let folder = Folder::with_real("gpt2-train.trace");
    let report = folder.audited(2, "--backend sim --budget 1.03x");
    assert_eq!(number(&report, "budget_bytes"), number(&report, "peak_live_bytes") * 103 / 100);
    assert!(number(&report, "peak_reserved_bytes") <= number(&report, "budget_bytes"));
}

#[test]
fn more_slack_means_fewer_moves() {
    let folder = Folder::with_real("bert-varlen-train.trace");
    let moved = |slack| {
        number(&folder.json(&format!("replay in --backend sim --slack {slack}")), "moved_bytes")
    };
    assert!(moved("50%") < moved("2%"));
}

#[test]
fn a_small_block_lets_a_small_workload_reserve_little() {
    let folder = Folder::with("id,lower,upper,size\n0,0,2,5120\n1,1,3,3072\n2,2,4,5120\n");
    let report = folder.audited(1, "--backend sim --layout best --block-size 1KiB");
    assert_eq!(report["layout"], "arena");
    assert!(number(&report, "peak_reserved_bytes") <= 8192 + 2048, "{report}");
}

#[test]
fn a_workload_over_its_budget_ends_with_status_1_and_a_journal_of_what_came_before() {
    let folder = Folder::with("a 1 1048576 # red\x1b[31m\n\na 2 8388608\n");
    let message = folder.fails(1, "replay in --backend sim --budget 4MiB --journal journal");
    assert_says(&message, &["line 3", "a 2 8388608", "budget", r"red\u{1b}[31m"]);
    assert_says(&folder.read("journal"), &["\na 1 1048576 "]);
}

#[test]
fn a_workload_too_large_for_the_device_is_refused_with_a_scale_that_fits() {
    let many: String = (0..5000).map(|id| format!("a {id} 4000000000\n")).collect();
    for (backend, trace) in
        [("sim", "a 1 30000000000\n"), ("sim", "a 1 18446744073709551615\n"), ("host", &many)]
    {
        let folder = Folder::with(trace);
        let message = folder.fails(1, &format!("replay in --backend {backend} --scale 2"));
        let scale = message.split_once("--scale ").expect(&message).1.split(' ').next().unwrap();
        assert!(scale.parse::<u64>().unwrap() > 2);
        folder.json(&format!("replay in --backend sim --scale {scale}"));
    }
}

#[test]
fn a_bad_flag_ends_with_status_2_and_is_named() {
    let folder = Folder::with("a 1 100\n");
    for (flags, named) in [
        ("--backend sim --verify", "sim"),
        ("--backend abacus", "--backend"),
        ("--backend sim --budget lots", "--budget"),
        ("--backend sim --budget -1", "--budget"),
        ("--backend sim --slack 5", "--slack"),
        ("--backend sim --scale 0", "--scale"),
        ("--backend sim --block-size 1000", "power of two"),
        ("--backend host --block-size 1KiB", "--block-size"),
        ("--backend host --copy shader", "--copy"),
        ("--backend host --layout arena", "sparse residency"),
        ("--backend sim --snapshot-device 1", "--snapshot-device"),
        ("--backend sim --journal no/such/folder", "no/such/folder"),
    ] {
        assert_says(&folder.fails(2, &format!("replay in {flags}")), &[named]);
    }
}

#[test]
fn with_no_driver_auto_says_that_it_uses_the_host_and_vulkan_and_cuda_fail() {
    let folder = Folder::with("a 1 100\n");
    let run = |arguments| {
        let none =
            ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"].map(|name| (name, folder.path("none.json")));
        let mut command = folder.command(arguments);
        command.envs(none).env("CUDA_VISIBLE_DEVICES", "").env_remove("RESTOW_VALIDATE");
        let output = command.output().unwrap();
        (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    for (arguments, status, says) in [
        ("replay in --verify --json", 0, ["using host memory", r#""backend":"host""#]),
        ("replay in --backend vulkan", 1, ["restow: ", "no Vulkan"]),
        ("replay in --backend cuda", 1, ["restow: ", "no CUDA"]),
        ("devices", 0, ["vulkan: not available", "host memory"]),
        ("devices", 0, ["cuda: not available", "no CUDA"]),
    ] {
        let (code, text) = run(arguments);
        assert_eq!(code, Some(status), "{text}");
        assert_says(&text, &says);
    }
}
