//! The map in headless Chromium. A script added to the page's end plays the user, and leaves what
//! it saw in the page for `--dump-dom` to print.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Folder, assert_says};

/// Maps the file `in`, and gives what `script`, the body of a function, returns there.
fn browse(folder: &Folder, script: &str) -> Value {
    folder.text("map in -o page.html");
    let page = folder.read("page.html");
    assert!(!page.contains("http:") && !page.contains("https:"), "the page names the network");
    let driver = include_str!("browser.js");
    std::fs::write(
        folder.path("page.html"),
        format!("{page}<script>{driver}\nplay(() => {{ {script} }});</script>"),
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
    let output = chromium
        .arg("--dump-dom")
        .arg(folder.path("page.html"))
        .output()
        .expect("Chromium is installed");
    let dom = String::from_utf8_lossy(&output.stdout);
    let seen = dom.split_once("<samp>").and_then(|(_, rest)| rest.split_once("</samp>"));
    let seen = seen.unwrap_or_else(|| {
        panic!("the page did not run: {}", String::from_utf8_lossy(&output.stderr))
    });
    let seen: Value = serde_json::from_str(seen.0).unwrap();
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
         return { holders: holders(), peak: look(3, 500, 2000, 3500), bound: look(4, 500),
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
        "const rows = holders().map((row) => row[0]);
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
         return { now, holders: holders().length, shapes: moments.map((t) => shapesIn(() => slide(t))), end: text('now') };",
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
