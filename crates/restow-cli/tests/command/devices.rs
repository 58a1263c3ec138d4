//! The six real traces on a device, scaled down, with every byte checked and the journal audited.

use crate::support::{AWKWARD, Folder, TRACES, assert_says, number};

/// The floor of page sizes comes down with the sizes, so that the layouts act as at full size.
const SCALE: u64 = 2048;
const FLOOR: &str = "4KiB";

/// The adaptive layout moves only under pressure, and not under every budget that it passes, so this
/// tries many on `sim`. Where the largest allocation comes first, none makes it move.
fn budget_that_moves_most(folder: &Folder) -> u64 {
    let flags = format!("in --layout adaptive --scale {SCALE} --block-size {FLOOR}");
    let fit = &folder.json(&format!("fit {flags}"))["layouts"][0];
    let least = number(fit, "smallest_budget_bytes");
    let moved = |budget| {
        let replay = format!("replay {flags} --backend sim --budget {budget} --json");
        let report = serde_json::from_slice(&folder.command(&replay).output().unwrap().stdout);
        report.ok().map(|report| number(&report, "moved_bytes"))
    };
    let budgets = (0..20).rev().map(|step| least + least * step / 50);
    budgets.max_by_key(|&budget| moved(budget)).unwrap()
}

/// Replays each trace and gives how many of them moved allocations.
fn replay_all(layout: &str, flags: &str) -> usize {
    let moves = |name: &&&str| {
        let folder = Folder::with_real(&format!("{name}.trace"));
        let mut flags = format!("--verify --layout {layout} --min-page-size {FLOOR} {flags}");
        if layout == "adaptive" {
            flags += &format!(" --budget {}", budget_that_moves_most(&folder));
        }
        number(&folder.audited(SCALE, &flags), "moved_bytes") > 0
    };
    TRACES.iter().filter(moves).count()
}

macro_rules! on_a_device {
    ($($(#[$only:meta])? $name:ident: $layout:literal, $flags:literal, $moving:expr;)*) => {$(
        $(#[$only])?
        #[test]
        #[ignore = "needs a Vulkan device"]
        fn $name() {
            let moving = replay_all($layout, $flags);
            assert!(($moving).contains(&moving), "{moving} traces moved allocations");
        }
    )*};
}

on_a_device! {
    compact_keeps_every_byte_with_transfer_copies: "compact", "--backend vulkan --copy transfer", 6..=6;
    compact_keeps_every_byte_with_shader_copies: "compact", "--backend vulkan --copy shader", 6..=6;
    adaptive_keeps_every_byte_with_transfer_copies: "adaptive", "--backend vulkan --copy transfer", 2..=6;
    adaptive_keeps_every_byte_with_shader_copies: "adaptive", "--backend vulkan --copy shader", 2..=6;
    exclusive_keeps_every_byte_with_transfer_copies: "exclusive", "--backend vulkan --copy transfer", 0..=0;
    exclusive_keeps_every_byte_with_shader_copies: "exclusive", "--backend vulkan --copy shader", 0..=0;
    the_sparse_arena_keeps_every_byte_with_transfer_copies: "arena", "--backend vulkan --copy transfer", 6..=6;
    the_sparse_arena_keeps_every_byte_with_shader_copies: "arena", "--backend vulkan --copy shader", 6..=6;
    // With no budget, wgpu's smallest block would be the floor, and would hold most of a scaled trace.
    #[cfg(feature = "wgpu")] compact_keeps_every_byte_on_wgpu: "compact", "--backend wgpu --budget 1.1x", 6..=6;
    #[cfg(feature = "wgpu")] adaptive_keeps_every_byte_on_wgpu: "adaptive", "--backend wgpu", 2..=6;
    #[cfg(feature = "wgpu")] exclusive_keeps_every_byte_on_wgpu: "exclusive", "--backend wgpu", 0..=0;
}

fn backends() -> &'static [&'static str] {
    if cfg!(feature = "wgpu") { &["vulkan", "wgpu"] } else { &["vulkan"] }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn verifying_on_a_device_changes_no_placement() {
    for folder in [Folder::with(AWKWARD), Folder::with_real("transformer-snapshot.pickle")] {
        for backend in backends() {
            let journal = |flags| {
                folder.audited(8, &format!("--backend {backend} {flags}"));
                folder.placements()
            };
            assert!(journal("") == journal("--verify"), "{backend}");
        }
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn the_demo_recovers_device_memory() {
    for backend in backends() {
        crate::reports::the_demo_recovers_its_memory(&format!("--backend {backend}"));
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn the_first_device_listed_is_the_one_that_auto_takes() {
    let folder = Folder::with("a 1 100\n");
    let (listed, used) =
        (&folder.json("devices")["devices"][0], folder.json("replay in --device 0"));
    assert_eq!((&listed["backend"], &listed["name"]), (&"vulkan".into(), &used["device"]));
    assert_eq!(listed["copy"], used["copy"]);
    assert_eq!(folder.json("replay in")["backend"], "vulkan");
    assert_says(&folder.fails(2, "replay in --device abacus"), &["abacus"]);
    if listed["arena"].is_null() {
        assert_says(&folder.fails(2, "replay in --device 0 --layout arena"), &["sparse residency"]);
    }
}
