//! The map of a plain run, in a browser.

use serde_json::json;

use crate::chromium::{browse, browse_at, open, says};
use crate::support::{Folder, assert_says};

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
        ("view", "stitched from 1 hole"),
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
                  move: after(() => choose('moves', 0)), holder: after(() => choose('holders', 0)),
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
        &Folder::with(
            "+ 1 0 4096\na 1 1024 1 0\nt 1 2048 2 0 1024\nm 1 2 0\nh 1\ne 1\ni 1 1 0\nk 1 512 1 3072\ne 1\ni 1 1 0\n",
        ),
        "const keyed = [...document.querySelectorAll('#memory .key')].map((key) => getComputedStyle(key).getPropertyValue('--colour'));
         return { missing: [...Pages.COLOURS, 'hole', 'idle', 'released'].filter((name) => !['parked-other', 'packed-other'].includes(name) && !keyed.includes(colour(name))),
                  tables: element('tables').innerText };",
    );
    assert_eq!(seen["missing"], json!([]));
    says(&seen["tables"], &["no label, 1.00 KiB each", "grouped by size"]);
}

/// 20,000 records in steps of 1,000, with a run of 30 moves in each.
fn long_run() -> Folder {
    let made: String =
        (0..30).map(|id| format!("a {id} {} 1 {} # layer {id}\n", 100 + id, id * 256)).collect();
    let step = |nth: u64| {
        let moves = (0..30).map(|id| format!("m {id} 1 {}\n", (1 - nth % 2) * 8192 + id * 256));
        format!("{}{}s\n", moves.collect::<String>(), "c\n".repeat(969))
    };
    Folder::with(format!("+ 1 0 16384\n{made}{}", (0..20).map(step).collect::<String>()))
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_keeps_the_holders_in_view_beside_a_long_run_of_moves() {
    let folder = long_run();
    folder.text("map in -o page.html");
    let script = "press('next-move');
        return { holders: rows('holders').slice(0, 3).every(isInView), moves: isInView(rows('moves')[0]),
                 scrolls: document.documentElement.scrollHeight > innerHeight };";
    assert_eq!(
        open(&folder, 800, "#0", script),
        json!({ "holders": true, "moves": true, "scrolls": false })
    );
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_gives_three_runs_for_three_clicks_on_one_spot_of_a_low_window() {
    let folder = long_run();
    folder.text("map in -o page.html");
    let script = "const { x, y } = element('next-move').getBoundingClientRect();
        const click = () => (document.elementFromPoint(x + 5, y + 5).click(), slider.valueAsNumber);
        return { moments: [click(), click(), click()], scrolled: scrollY };";
    // In the lower window, the pages reach below the bottom.
    for height in [720, 560] {
        assert_eq!(
            open(&folder, height, "#0", script),
            json!({ "moments": [61, 1061, 2061], "scrolled": 0 })
        );
    }
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_shows_a_pick_after_back_took_a_row_from_under_the_mouse() {
    let seen = browse(
        &Folder::with(MOVES),
        "press('next-move');
         rows('moves')[0].dispatchEvent(new PointerEvent('pointerenter'));
         const hovered = hover(2, 500).colour;
         await go(-1);
         const back = hover(1, 500).colour;
         tap(pages.canvas, ...spot(1, 2000));
         return { hovered, back, picked: hover(1, 2000).colour };",
    );
    assert_eq!(seen, json!({ "hovered": "picked", "back": "live-other", "picked": "picked" }));
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_steps_the_slider_by_a_stride_a_record_or_a_step() {
    let seen = browse(
        &long_run(),
        "slide(5000);
         slider.focus();
         const after = (...key) => (type(...key), slider.valueAsNumber);
         return { moments: [after('ArrowRight'), after('ArrowLeft', true), after('PageUp'), after('PageDown'), after('ArrowLeft')] };",
    );
    assert_eq!(seen["moments"], json!([5101, 5100, 6031, 5031, 4930]));
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_keeps_the_place_of_a_zoomed_link_in_another_window() {
    let folder = many_holders();
    let look = "const top = () => pages.find(2, 2).of.label;";
    let seen = browse(
        &folder,
        &format!(
            "{look} zoomTo(64);
             const entries = history.length;
             pages.scroller.scrollTop = Math.floor(ribbon.position(1, 150 * 1024 + 500) / ribbon.width) * Ribbon.PITCH;
             pages.scroller.dispatchEvent(new Event('scroll'));
             await wait(2 * Address.INTERVAL_MS);
             const [link, before, added] = [location.hash, top(), history.length - entries];
             zoomTo(1);
             await go(-1);
             return {{ link, before, added, back: top() }};"
        ),
    );
    says(&seen["before"], &[":150"]);
    assert_eq!((&seen["back"], &seen["added"]), (&seen["before"], &json!(0)));
    let script =
        "return { shown: isOnScreen(1, 150 * 1024 + 500), start: isOnScreen(1, 140 * 1024) };";
    let opened = open(&folder, 760, seen["link"].as_str().unwrap(), script);
    assert_eq!(opened, json!({ "shown": true, "start": false }));
}

#[test]
#[ignore = "needs Chromium"]
fn chromium_shows_a_run_that_does_not_fit_up_to_its_failure() {
    let folder = Folder::with(
        "a 1 8000000 # first\nf 1\na 2 3000000 # weights\na 3 20000000 # too large\nf 2\n",
    );
    let flags = "--budget 12MiB --no-park";
    let script = "return { failure: element('failure').innerText, shown: isInView(element('failure')), holders: cells('holders'),
                           title: text('holders-title'), atEnd: slider.value === slider.max };";
    let message = folder.fails(1, &format!("map in -o page.html {flags}"));
    assert_says(&message, &["wrote page.html", "up to its failure", "line 4"]);
    let simulated = open(&folder, 800, "", script);
    folder.fails(1, &format!("replay in --backend sim --journal journal {flags}"));
    for seen in [simulated, browse(&Folder::with(folder.read("journal")), script)] {
        says(
            &seen["failure"],
            &["The run failed", "Line 4", "a 3 20000000", "out of device memory"],
        );
        says(&seen["title"], &["at the failure"]);
        assert_eq!(seen["holders"], json!([["weights", "1", "2.86 MiB", "100.0%"]]));
        assert_eq!((&seen["shown"], &seen["atEnd"]), (&json!(true), &json!(true)));
    }
}
