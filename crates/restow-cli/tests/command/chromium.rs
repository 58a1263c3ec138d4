//! Opens a map in headless Chromium. A script added to the page's end plays the user, and logs what
//! it saw.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use serde_json::Value;

use crate::support::{Folder, assert_says};

/// Maps the file `in`, and gives what `script`, the body of an async function, returns there.
pub(crate) fn browse(folder: &Folder, script: &str) -> Value {
    browse_at(folder, "", "", script)
}

/// The same, with flags for the map and a fragment for its address.
pub(crate) fn browse_at(folder: &Folder, flags: &str, fragment: &str, script: &str) -> Value {
    folder.text(&format!("map in -o page.html {flags}"));
    open(folder, 900, fragment, script)
}

/// Runs `script` in the folder's `page.html`, in a window 1,280 pixels wide and `height` high.
pub(crate) fn open(folder: &Folder, height: u32, fragment: &str, script: &str) -> Value {
    let page = folder.read("page.html");
    assert!(!page.contains("http:") && !page.contains("https:"), "the page names the network");
    let driver = include_str!("browser.js");
    std::fs::write(
        folder.path("driven.html"),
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
        &format!("--window-size=1280,{height}"),
    ]);
    // Chromium will not start its sandbox as root. The folder belongs to whoever runs this.
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::uid(&folder.path("in").metadata().unwrap()) == 0 {
        chromium.arg("--no-sandbox");
    }
    chromium.arg(format!("--user-data-dir={}", folder.path("profile").display()));
    // The browser stays open, so that the script can wait for it to go back and forward.
    chromium.arg("--enable-logging=stderr");
    chromium.arg(format!("file://{}{fragment}", folder.path("driven.html").display()));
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

#[track_caller]
pub(crate) fn says(value: &Value, parts: &[&str]) {
    assert_says(value.as_str().unwrap_or_else(|| panic!("{value} is no text")), parts);
}
