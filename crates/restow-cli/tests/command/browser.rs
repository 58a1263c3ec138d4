//! The map in headless Chromium. A script added to the page's end plays the user, and logs what
//! it saw.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{Folder, assert_says};

/// Maps the file `in`, and gives what `script`, the body of an async function, returns there.
fn browse(folder: &Folder, script: &str) -> Value {
    browse_at(folder, "", "", script)
}

/// The same, with flags for the map and a fragment for its address.
fn browse_at(folder: &Folder, flags: &str, fragment: &str, script: &str) -> Value {
    folder.text(&format!("map in -o page.html {flags}"));
    let page = folder.read("page.html");
    assert!(!page.contains("http:") && !page.contains("https:"), "the page names the network");
    let driver = include_str!("browser.js");
    std::fs::write(
        folder.path("page.html"),
        format!("{page}<script>{driver}\nonload = () => setTimeout(() => play(async () => {{ {script} }}));</script>"),
    )
    .unwrap();

    let mut chromium = Command::new(std::env::var_os("CHROMIUM").unwrap_or("chromium".into()));
    chromium.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-sync",
    ]);
    chromium.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--window-size=1280,900",
    ]);
    // Chromium will not start its sandbox as root. The folder belongs to whoever runs this.
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::uid(&folder.path("in").metadata().unwrap()) == 0 {
        chromium.arg("--no-sandbox");
    }
    chromium.arg(format!("--user-data-dir={}", folder.path("profile").display()));
    // The browser stays open, so that the script can wait for it to go back and forward.
    chromium.arg("--enable-logging=stderr");
    chromium.arg(format!("file://{}{fragment}", folder.path("page.html").display()));
    let mut child = chromium.stderr(Stdio::piped()).spawn().expect("Chromium is installed");
    let log = BufReader::new(child.stderr.take().unwrap());
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let ends = |line: &String| line.contains("<seen>") || line.contains("Uncaught");
        sender.send(log.lines().map_while(Result::ok).find(ends))
    });
    let line = receiver.recv_timeout(Duration::from_secs(300));
    child.kill().unwrap();
    child.wait().unwrap();
    let line = line.ok().flatten().expect("the page did not run");
    let seen = line.split_once("<seen>").and_then(|(_, rest)| rest.rsplit_once("</seen>"));
    let seen: Value = serde_json::from_str(seen.unwrap_or_else(|| panic!("{line}")).0).unwrap();
    assert!(seen.get("error").is_none(), "{seen}");
    seen
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_shows_allocations_holes_bindings_and_moves_at_each_moment() {
    let folder = Folder::with(
        "+ 9 0 4096\na 1 1024 9 0 # first\na 18446744073709551615 2048 9 1024 # second\np 1\n\
         f 18446744073709551615\nu 1\nc\nm 1 9 3072\nf 1\n- 9 0 4096\n",
    );
    let seen = browse(
        &folder,
        "const look = (t, ...offsets) => (slide(t), offsets.map((offset) => hover(9, offset)));
         return { holders: cells('holders'), peak: look(3, 500, 2000, 3500), bound: look(4, 500),
                  moved: (press('next-move'), look(slider.valueAsNumber, 3500, 500)), now: text('now'),
                  end: (slide(10), text('now')), totals: text('totals') };",
    );
    assert_eq!(
        seen["holders"],
        json!([["second", "1", "2.00 KiB", "66.7%"], ["first", "1", "1.00 KiB", "33.3%"]])
    );
    for (spot, colour, words) in [
        (&seen["peak"][0], "live-other", "first\n1.00 KiB (1,024 bytes), id 1\n"),
        (&seen["peak"][1], "live", "second\n2.00 KiB (2,048 bytes), id 18446744073709551615\n"),
        (&seen["peak"][2], "hole", "hole of 1.00 KiB"),
        (&seen["bound"][0], "bound", "bound"),
        (&seen["moved"][0], "moved", "moved here from page 9, offset 0"),
        (&seen["moved"][1], "hole", "hole of 3.00 KiB"),
    ] {
        assert_eq!(spot["colour"], colour, "{spot}");
        assert_says(spot["tip"].as_str().unwrap(), &[words]);
    }
    assert_says(
        seen["now"].as_str().unwrap(),
        &["record 8 of 10", "1.00 KiB live", "4.00 KiB reserved"],
    );
    assert_says(seen["end"].as_str().unwrap(), &["0 B live", "0 B reserved"]);
    assert_says(seen["totals"].as_str().unwrap(), &["3.00 KiB", "4.00 KiB (1.333×)"]);
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_shows_lent_memory_where_it_serves() {
    let folder = Folder::with(
        "+ 1 0 4096\nt 1 1024 2 0 2048\na 1 2048 2 0 # stitched\nf 1\nt 2 0 1 1024 2048\n",
    );
    let seen = browse(
        &folder,
        "slide(3);
         const [view, span, now] = [hover(2, 1000).tip, hover(1, 2000).tip, text('now')];
         return { view, span, now, after: (slide(5), hover(1, 2000).tip) };",
    );
    for (key, words) in [
        ("view", "stitched"),
        ("span", "lent"),
        ("now", "4.00 KiB reserved"),
        ("after", "hole of 4.00 KiB"),
    ] {
        assert_says(seen[key].as_str().unwrap(), &[words]);
    }
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_shows_hostile_labels_as_text() {
    let labels = [
        "</script><script>window.ran = true</script>",
        "<img src=x onerror=\"window.ran = true\">",
        "<!--<script>",
        "\"}]; window.ran = true; //\\",
        "`${window.ran = true}` &amp; 日本語 🙂",
        "__proto__",
    ];
    let lines = labels
        .iter()
        .zip(0..)
        .map(|(label, id)| format!("a {id} {} 1 {} # {label}\n", 1000 - id, id * 1024));
    let folder = Folder::with(format!("+ 1 0 8192\n{}", lines.collect::<String>()));
    let seen = browse(
        &folder,
        "const rows = cells('holders').map((row) => row[0]);
         return { rows, tips: rows.map((_, id) => hover(1, id * 1024 + 500).tip.split('\\n')[0]),
                  ran: 'ran' in window, images: document.images.length, scripts: document.scripts.length };",
    );
    assert_eq!(
        seen,
        json!({ "rows": labels, "tips": labels, "ran": false, "images": 0, "scripts": 3 })
    );
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_draws_100_000_allocations_with_fewer_shapes_than_that() {
    let made =
        (0..100_000).map(|id| format!("a {id} {} # layer {}\n", 256 + id * 7919 % 4000, id % 50));
    let freed = (0..100_000).step_by(2).map(|id| format!("f {id}\n"));
    let folder = Folder::with(made.chain(freed).chain(["c\n".into()]).collect::<String>());
    let seen = browse(
        &folder,
        "const now = text('now');
         const moments = [0.1, 0.3, 0.5, 0.7, 0.9, 1].map((share) => Math.floor(share * model.end));
         return { now, holders: cells('holders').length, shapes: moments.map((t) => callsOf('fillRect', () => slide(t))), end: text('now') };",
    );
    assert_says(seen["now"].as_str().unwrap(), &["100,000 allocations"]);
    assert_says(seen["end"].as_str().unwrap(), &["50,000 allocations"]);
    assert_eq!(seen["holders"], 15);
    for shapes in seen["shapes"].as_array().unwrap() {
        assert!((1..25_000).contains(&shapes.as_u64().unwrap()), "{seen}");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_shows_an_empty_journal() {
    let seen = browse(
        &Folder::with("# restow journal 1\n"),
        "return { all: text('now') + text('totals') + text('scale') };",
    );
    let all = seen["all"].as_str().unwrap();
    assert!(
        all.contains("0 B live") && !all.contains("NaN") && !all.contains("undefined"),
        "{all}"
    );
}

/// Two allocations leave page 1, which then goes back to the driver.
const MOVES: &str = "+ 1 0 4096\n+ 2 0 4096\na 1 1024 1 0 # first\na 2 2048 1 1024 # second\ns\ns\n\
    c\nm 1 2 0\nm 2 2 1024\n- 1 0 4096\ns\ns\ns\ns\nf 1\n";

/// 217 holders that fill a page, the largest last, and then a move of that one to the far end.
fn many_holders() -> Folder {
    let label =
        "_scaled_dot_product_efficient_attention (functional.py:5560) from my_training_script.py";
    let made = (0..217).map(|id| format!("a {id} {} 1 {} # {label}:{id}\n", 800 + id, id * 1024));
    let made: String = made.collect();
    Folder::with(format!("+ 1 0 225280\n{made}s\nf 0\nm 216 1 223232\n"))
}

fn says(value: &Value, parts: &[&str]) {
    assert_says(value.as_str().unwrap_or_else(|| panic!("{value} is no text")), parts);
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_keeps_the_view_in_the_address_and_goes_back_and_forward() {
    let folder = Folder::with(MOVES);
    let seen = browse(
        &folder,
        "const entries = history.length, look = () => [location.hash, slider.valueAsNumber];
         for (const t of [1, 2, 3]) slide(t);
         await wait(2 * Address.INTERVAL_MS);
         const dragged = look(), added = history.length - entries;
         press('next-move');
         const trail = [dragged, look(), (await go(-1), look()), (await go(-1), look()), (await go(2), look())];
         choose('holders', 0);
         zoomTo(4);
         return { trail, added, link: location.hash };",
    );
    assert_eq!(seen["trail"], json!([["#3", 3], ["#10", 10], ["#3", 3], ["", 4], ["#10", 10]]));
    assert_eq!((&seen["added"], &seen["link"]), (&json!(1), &json!("#10&holder=1&zoom=4")));

    let script = "return { now: text('now'), details: text('details'), zoom: zoomMenu.value };";
    let opened = browse_at(&folder, "", seen["link"].as_str().unwrap(), script);
    says(&opened["now"], &["record 10 of"]);
    says(&opened["details"], &["second"]);
    assert_eq!(opened["zoom"], "4");
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_picks_by_keyboard_and_touch_and_keeps_the_pick() {
    let seen = browse(
        &Folder::with(MOVES),
        "const after = (act) => (act(), text('details'));
         pages.canvas.focus();
         return { keys: ['ArrowRight', 'ArrowRight', 'ArrowLeft', 'Escape'].map((key) => after(() => type(key))),
                  tapped: after(() => tap(pages.canvas, ...spot(1, 2000))),
                  kept: after(() => press('next-move')), colour: hover(2, 2000).colour,
                  move: after(() => choose('moves', 1)), holder: after(() => choose('holders', 0)),
                  dropped: after(() => choose('holders', 0)),
                  hole: (tap(pages.canvas, ...spot(2, 3500)), text('tip')) };",
    );
    for (key, words) in ["first", "second", "first", "Click"].into_iter().enumerate() {
        says(&seen["keys"][key], &[words]);
    }
    says(&seen["tapped"], &["second", "page 1, offset 1,024"]);
    says(&seen["kept"], &["second", "page 2, offset 1,024"]);
    assert_eq!(seen["colour"], "picked");
    says(&seen["move"], &["first", "moved here from page 1, offset 0"]);
    says(&seen["holder"], &["second", "2.00 KiB in 1 allocation"]);
    says(&seen["dropped"], &["Click"]);
    says(&seen["hole"], &["hole of 1.00 KiB"]);
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_scrolls_to_a_pick_and_to_the_next_move() {
    let seen = browse(
        &many_holders(),
        "zoomTo(64);
         const before = isOnScreen(1, 221184), picked = (choose('holders', 0), isOnScreen(1, 221184));
         press('clear');
         pages.scroller.scrollTop = 0;
         return { before, picked, moved: (press('next-move'), isOnScreen(1, 223232)) };",
    );
    assert_eq!(seen, json!({ "before": false, "picked": true, "moved": true }));
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_shows_each_holders_whole_name_and_opens_the_others() {
    let seen = browse(
        &many_holders(),
        "const fits = (row) => {
           const range = document.createRange();
           range.selectNodeContents(row.querySelector('button'));
           const [name, cell] = [range, row.cells[0]].map((part) => part.getBoundingClientRect());
           return name.right <= cell.right + 1 && name.bottom <= cell.bottom + 1 && row.getBoundingClientRect().right <= innerWidth;
         };
         return { width: innerWidth, whole: rows('holders').every(fits), last: cells('holders').at(-1).slice(0, 2),
                  opened: (choose('holders', -1), rows('holders').length), explains: !element('no-label').hidden };",
    );
    assert_eq!(
        seen,
        json!({ "width": 1280, "whole": true, "last": ["203 others", "203"], "opened": 217, "explains": false })
    );
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_selects_a_spike_that_lasts_one_record() {
    let steps = |count| "s\n".repeat(count);
    let journal =
        format!("+ 1 0 8192\na 1 1024 1 0\n{}a 2 4096 1 1024\nf 2\n{}", steps(7005), steps(13_000));
    let seen = browse(
        &Folder::with(journal),
        "const xs = [...Array(timeline.canvas.width).keys()], y = timeline.canvas.height / 2;
         slide(0);
         const x = xs.find((x) => colourAt(timeline.canvas, x, y) === 'live');
         return { now: [0, 2, 30].map((miss) => (slide(0), tap(timeline.canvas, x + miss, y), text('now'))) };",
    );
    for (miss, live) in ["5.00 KiB live", "5.00 KiB live", "1.00 KiB live"].iter().enumerate() {
        says(&seen["now"][miss], &[live]);
    }
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_says_that_a_map_is_scaled_or_under_a_budget() {
    let folder = Folder::with("buffer,start,end,size\n1,0,1,64000000\n");
    let script = "return { header: document.querySelector('header').innerText };";
    let seen = browse_at(&folder, "--scale 4 --budget 32MiB --slack 5%", "", script);
    says(&seen["header"], &["divided by 4", "budget of 32.00 MiB", "slack of 5%", "live at `end`"]);

    folder.text("replay in --backend sim --scale 8 --budget 16MiB --journal journal");
    let seen = browse(&Folder::with(folder.read("journal")), script);
    says(&seen["header"], &["divided by 8", "budget of 16.00 MiB", "live at `end`"]);
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_counts_a_run_of_moves_and_draws_its_arrows_from_a_released_page() {
    let seen = browse(
        &Folder::with(MOVES),
        "const arrows = callsOf('stroke', () => slide(10));
         send(timeline.canvas, 'pointermove', Timeline.MARGIN + timeline.column(10), timeline.floor + 4);
         return { arrows, mark: text('tip'), run: element('run').innerText, left: hover(1, 2500), now: text('now'),
                  later: (slide(15), element('run').hidden) };",
    );
    assert_eq!((&seen["arrows"], &seen["mark"]), (&json!(2), &json!("2 moves, 3.00 KiB")));
    says(&seen["run"], &["2 moves, 3.00 KiB", "page 1, offset 0 → page 2, offset 0"]);
    assert_eq!((&seen["left"]["colour"], &seen["later"]), (&json!("released"), &json!(true)));
    says(&seen["now"], &["4.00 KiB reserved in 1 page"]);
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_updates_the_tip_when_the_moment_changes_under_it() {
    let script = "return { before: hover(1, 2000).tip, after: (slide(3), text('tip')) };";
    let seen = browse(&Folder::with(MOVES), script);
    says(&seen["before"], &["second"]);
    says(&seen["after"], &["hole of 3.00 KiB"]);
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_explains_every_colour_and_the_lack_of_a_label() {
    let seen = browse(
        &Folder::with("a 1 1024\n"),
        "const keyed = [...document.querySelectorAll('#memory .key')].map((key) => getComputedStyle(key).getPropertyValue('--colour'));
         return { missing: [...Pages.COLOURS, 'hole', 'released'].filter((name) => !keyed.includes(colour(name))),
                  tables: element('tables').innerText };",
    );
    assert_eq!(seen["missing"], json!([]));
    says(&seen["tables"], &["no label, 1.00 KiB each", "grouped by size"]);
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_shows_a_parked_allocation_as_live_but_in_no_page() {
    let seen = browse(
        &Folder::with(
            "# restow journal 2\n+ 1 0 4096\na 1 2048 1 0 # cold\na 2 512 1 2048\nh 1\ne 1\ni 1 1 0\n\
             h 2\ne 2\nf 2\n",
        ),
        "slide(4);
         const parked = { now: text('now'), left: hover(1, 1000).colour,
                          chart: colourAt(timeline.canvas, Timeline.MARGIN + timeline.column(4) + 20, timeline.floor - 40) };
         choose('moves', 0);
         return { ...parked, details: text('details'), back: (slide(5), text('details')), run: text('run-total'),
                  end: (slide(7), text('now')), totals: text('totals') };",
    );
    says(&seen["now"], &["2.50 KiB live (2.00 KiB parked on the host) in 2 allocations"]);
    assert_eq!((&seen["left"], &seen["chart"]), (&json!("hole"), &json!("parked")));
    says(&seen["details"], &["cold", "parked on the host"]);
    says(&seen["back"], &["moved here from the host"]);
    assert_eq!(seen["run"], "2.50 KiB parked on the host; 2.00 KiB fetched back");
    says(&seen["end"], &["2.00 KiB live in 1 allocation"]);
    says(&seen["totals"], &["Moved0 B", "Most parked on the host2.00 KiB"]);
}
