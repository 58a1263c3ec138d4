//! The maps of runs that spill and of the stable layout, in a browser. Each is tried on a journal
//! written here, on a replay, and on a recording of a running manager.

use restow::storage::sim::SimStorage;
use restow::{Bytes, Config, Layout, Manager, Report};
use restow_trace::{Replay, Trace};
use serde_json::{Value, json};

use crate::chromium::{browse, browse_at, says};
use crate::support::{Folder, number};

const MIB: u64 = 1 << 20;

/// Three steps of training. Each of 24 layers has a weight, and an activation that lives until the
/// backward pass.
fn training() -> String {
    let layers = || 0..24;
    let mut text: String =
        layers().map(|id| format!("a {id} {} # weight\n", (9 + id % 5) * MIB)).collect();
    for _ in 0..3 {
        for id in layers() {
            text +=
                &format!("a 1{id:02} {} # activation\no {id} > 1{id:02}\n", (14 + id % 7) * MIB);
        }
        text.extend(layers().rev().map(|id| format!("o 1{id:02} > {id}\nf 1{id:02}\n")));
        text += "s\n";
    }
    text
}

/// Frees every other tensor, and then asks for larger ones, which only stitching can fit in the holes.
/// Some of those are freed in turn, and a cleanup ends the run.
fn fragmenting() -> String {
    let small = (0..24).map(|id| format!("a {id} {} # small\n", 41 * MIB + id * 70_000));
    let freed = (0..24).step_by(2).map(|id| format!("f {id}\n"));
    let large = (100..104).map(|id| format!("a {id} {} # large\n", 110 * MIB));
    small.chain(freed).chain(large).collect::<String>() + "s\nf 100\nf 5\ns\nc\n"
}

/// A folder whose `in` is the recording of a manager that runs the workload, and the manager's report.
fn recorded(workload: &str, config: Config) -> (Folder, Report) {
    let (folder, storage) = (Folder::new(), SimStorage::new());
    let mut queue = storage.queue();
    let manager = Manager::new(storage, config).unwrap();
    let recorder = restow_trace::record(&manager, folder.path("in")).unwrap();
    let trace = Trace::read(workload.as_bytes()).unwrap();
    Replay::new(&trace).run(&manager, &mut queue).unwrap();
    recorder.finish().unwrap();
    (folder, manager.report())
}

fn human(bytes: u64) -> String {
    Bytes(bytes).to_string()
}

/// The colours that begin with one of `names` cover about this many bytes of the canvas. Edges and the
/// lines between allocations have mixed colours, so a little may be missing.
#[track_caller]
fn assert_drawn(drawn: &Value, names: &[&str], bytes: &Value) {
    let colours = drawn.as_object().unwrap().iter();
    let wanted = colours.filter(|(colour, _)| names.iter().any(|name| colour.starts_with(name)));
    let share =
        wanted.map(|(_, bytes)| bytes.as_f64().unwrap()).sum::<f64>() / bytes.as_f64().unwrap();
    assert!((0.93..1.01).contains(&share), "{names:?} cover {share} of {bytes}: {drawn}");
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_follows_an_allocation_to_the_host_and_back() {
    let seen = browse(
        &Folder::with(
            "+ 1 0 4096\na 1 2048 1 0 # cold\na 2 512 1 2048 # warm\nh 1\ne 1\nm 2 1 0\ni 1 1 1024\no 1 >\nh 2\ne 2\nf 2\n",
        ),
        "slide(5);
         const x = Timeline.MARGIN + timeline.column(7), lane = (nth) => timeline.floor + nth * Timeline.LANE + 2;
         const away = { now: text('now'), left: hover(1, 1000).colour, host: hover('host', 1000),
                        chart: colourAt(timeline.canvas, Timeline.MARGIN + timeline.column(5) + 20, 25) };
         choose('moves', 0);
         return { ...away, details: text('details'), back: (slide(7), text('details')), run: text('run-total'),
                  rows: cells('moves').map(([name]) => name),
                  marks: [0, 1, 2].map((nth) => (slide(0), colourAt(timeline.canvas, x, lane(nth)))),
                  next: (slide(7), press('next-move'), text('run-total')), end: (slide(10), text('now')), totals: header() };",
    );
    says(&seen["now"], &["2.50 KiB live (2.00 KiB on the host) in 2 allocations"]);
    assert_eq!((&seen["left"], &seen["chart"]), (&json!("hole"), &json!("parked")));
    assert_eq!(seen["host"]["colour"], "sent");
    for told in [&seen["host"]["tip"], &seen["details"]] {
        says(told, &["cold", "on the host"]);
    }
    says(&seen["back"], &["moved here from the host"]);
    assert_eq!(
        seen["run"],
        "2.00 KiB copied to the host; 2.00 KiB left the device; 1 move, 512 B; 2.00 KiB fetched back"
    );
    assert_eq!(
        seen["rows"],
        json!([
            "cold\ncopied to the host: from page 1, offset 0",
            "cold\nleft the device: page 1, offset 0 → the host",
            "warm\npage 1, offset 2,048 → page 1, offset 0",
            "cold\nfetched back: the host → page 1, offset 1,024",
        ])
    );
    assert_eq!(seen["marks"], json!(["moved", "sent", "fetched"]));
    assert_eq!(seen["next"], "512 B copied to the host; 512 B left the device");
    says(&seen["end"], &["2.00 KiB live in 1 allocation"]);
    assert_eq!(seen["totals"]["Host memory"], "at least 2.50 KiB");
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_follows_an_allocation_that_is_packed_sent_away_and_unpacked() {
    let seen = browse(
        &Folder::with(
            "+ 1 0 4096\na 1 2048 1 0 # cold\nk 1 1024 1 2048\ne 1\ns\ns\ns\nh 1\nd 1\ns\nk 1 1024 1 3072\ni 1 1 0\ne 1\nd 1\nf 1\n",
        ),
        "slide(7);
         const packed = { now: text('now'), left: hover(1, 1000).colour, copy: hover(1, 2500), excess: text('excess') };
         return { ...packed, away: (slide(10), text('now')), rows: (slide(12), cells('moves').map(([name]) => name)),
                  end: (slide(14), text('now')), totals: header() };",
    );
    says(&seen["now"], &["2.00 KiB live in 1 allocation", "1.00 KiB in packed copies"]);
    assert_eq!((&seen["left"], &seen["copy"]["colour"]), (&json!("hole"), &json!("packed-other")));
    says(&seen["copy"]["tip"], &["cold", "packed on the device", "1.00 KiB (50.0%)"]);
    says(&seen["excess"], &["Excess: 3.00 KiB"]);
    says(&seen["away"], &["2.00 KiB on the host"]);
    assert_eq!(
        seen["rows"],
        json!([
            "cold\nfetched back: the host → its packed copy",
            "cold\nunpacked: its packed copy → page 1, offset 0",
            "cold\nkept only packed: page 1, offset 0 → its packed copy",
        ])
    );
    says(&seen["end"], &["2.00 KiB live in 1 allocation"]);
    for (total, size) in [("Peak packed", "1.00 KiB"), ("Back from the host", "2.00 KiB")] {
        assert_eq!(seen["totals"][total], size);
    }
}

/// Looks at the moment with the most on the host, and picks the holder that has the most there.
const SPILLING: &str = "
    const holders = cells('holders'), onHost = model.away.get(HOST), t = onHost.indexOf(Math.max(...onHost));
    slide(t);
    const drawn = bytesDrawn(), scrolls = pages.scroller.scrollHeight > pages.scroller.clientHeight;
    choose('holders', holders.findIndex((holder) => holder[4].includes('host')));
    const picked = ribbon.stays.filter((stay) => isPicked(view.picked, stay.of));
    return { totals: header(), holders, drawn, scrolls, live: model.live[t], onHost: onHost[t], details: text('details'),
             drawnPicked: bytesDrawn(), picked: sizeOf(picked), pickedOnHost: human(sizeOf(picked.filter((stay) => stay.place === HOST))) };";

fn assert_shows_the_host(seen: &Value, spilled: u64, fetched: u64) {
    assert!(number(seen, "onHost") >= number(seen, "live") / 3, "{seen}");
    assert_drawn(&seen["drawn"], &["live", "parked", "moved", "sent", "fetched"], &seen["live"]);
    assert_drawn(&seen["drawnPicked"], &["picked"], &seen["picked"]);
    assert_eq!(seen["scrolls"], false);
    assert_ne!(seen["pickedOnHost"], "0 B");
    says(&seen["details"], &[&format!("{} on the host", seen["pickedOnHost"].as_str().unwrap())]);
    assert_eq!(seen["totals"]["To the host"], human(spilled));
    assert_eq!(seen["totals"]["Back from the host"], human(fetched));
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_draws_the_host_of_a_replay_with_the_replays_own_figures() {
    let (folder, flags) = (Folder::with(training()), "--budget 0.5x --spill");
    let replay = folder.json(&format!("replay in --backend sim {flags}"));
    let seen = browse_at(&folder, flags, "", SPILLING);
    assert_shows_the_host(
        &seen,
        number(&replay, "spilled_bytes"),
        number(&replay, "fetched_bytes"),
    );
    assert_eq!(seen["totals"]["Host memory"], human(number(&replay, "peak_host_bytes")));
    says(&seen["totals"]["Moved on the device"], &[&human(number(&replay, "moved_bytes"))]);
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_draws_the_host_of_a_recorded_run() {
    let (folder, report) = recorded(&training(), Config::new().budget(320 * MIB).spill(u64::MAX));
    let seen = browse(&folder, SPILLING);
    assert_shows_the_host(&seen, report.spilled_bytes, report.fetched_bytes);
    says(&seen["totals"]["Host memory"], &["at least"]);
}

/// Looks at the end of the first step, where much is stitched, and on either side of the cleanup.
const STABLE: &str = "
    const [first, last] = model.steps, excess = (t) => (slide(t), text('excess'));
    slide(first);
    const stitched = ribbon.blocks.find((block) => block.isStitched && block.to - block.from > 4).stay;
    return { drawn: bytesDrawn(), live: model.live[first], reserved: model.reserved[first],
             scrolls: pages.scroller.scrollHeight > pages.scroller.clientHeight,
             tip: hover(stitched.page, stitched.offset + stitched.of.size / 2).tip,
             before: excess(last), excess: model.reserved[last] - model.live[last],
             after: excess(model.end), returned: model.reserved[last] - model.reserved[model.end] };";

#[test]
#[ignore = "needs Chromium"]
fn chromium_draws_each_byte_of_a_stable_run_once_and_foretells_its_cleanup() {
    let replayed = browse_at(&Folder::with(fragmenting()), "--layout stable", "", STABLE);
    let (recording, _) = recorded(&fragmenting(), Config::new().layout(Layout::Stable));
    for seen in [replayed, browse(&recording, STABLE)] {
        let drawn = &seen["drawn"];
        assert_drawn(drawn, &["live", "stitched"], &seen["live"]);
        assert_drawn(drawn, &["live", "stitched", "hole", "idle"], &seen["reserved"]);
        assert!(drawn.get("released").is_none() && drawn.get("stitched").is_some(), "{drawn}");
        assert_eq!(seen["scrolls"], false);
        says(&seen["tip"], &["large", "stitched from"]);
        let (excess, returned) = (number(&seen, "excess"), number(&seen, "returned"));
        says(
            &seen["before"],
            &[
                &format!("Excess: {}", human(excess)),
                &format!("{} is idle, and a cleanup would return it", human(returned)),
                &format!(
                    "{} is holes beside live allocations: a cleanup cannot",
                    human(excess - returned)
                ),
            ],
        );
        says(&seen["after"], &["None is idle"]);
    }
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_knows_a_recording_as_stable_even_if_nothing_was_stitched() {
    let (folder, _) = recorded("a 1 1000\n", Config::new().layout(Layout::Stable));
    says(&browse(&folder, "return { excess: text('excess') };")["excess"], &["moves nothing"]);
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_follows_memory_that_is_lent_on_and_released_where_it_serves() {
    let seen = browse(
        &Folder::with(
            "+ 1 0 4096\nt 1 1024 2 0 2048\nt 2 1024 3 0 1024\n+ 1 1024 2048\n- 2 0 1024\na 1 1024 3 0\na 2 2048 1 1024\n",
        ),
        "return { drawn: bytesDrawn(), excess: text('excess') };",
    );
    assert_drawn(&seen["drawn"], &["stitched"], &json!(1024));
    assert_drawn(&seen["drawn"], &["live"], &json!(2048));
    assert_drawn(&seen["drawn"], &["hole"], &json!(2048));
    says(&seen["excess"], &["Excess: 2.00 KiB", "None is idle"]);
}
