//! Tables, JSON, notes and the progress bar. Nothing here panics on a closed stream.

use std::fmt::Display;
use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use restow::Bytes;
use restow_trace::{Figures, Outcome};
use serde_json::{Value, json};

use crate::failure::Failure;

/// Tells the user something, on standard error.
pub(crate) fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "restow: {text}");
}

/// Prints a report in the form that was asked for.
pub(crate) fn report(as_json: bool, json: &Value, text: &str) -> Result<(), Failure> {
    let mut out = io::stdout().lock();
    let written =
        if as_json { writeln!(out, "{json}") } else { writeln!(out, "{}", text.trim_end()) };
    written.and_then(|()| out.flush()).map_err(|error| Failure::writing("the report", &error))
}

/// Lines up rows of cells. The columns from `numbers_from` on are set to the right.
pub(crate) fn table<const N: usize>(rows: &[[String; N]], numbers_from: usize) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).enumerate().map(|(at, (cell, width))| {
            if at < numbers_from { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
        });
        cells.collect::<Vec<_>>().join("   ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// Names and their values, one pair a line.
pub(crate) fn pairs(rows: impl IntoIterator<Item = (&'static str, String)>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|(name, value)| [name.to_owned(), value]).collect();
    table(&rows, 2)
}

/// `1234567` as `1,234,567`.
pub(crate) fn count(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

/// `bytes`, with the multiple of `live` that they are.
pub(crate) fn over(bytes: u64, live: u64) -> String {
    match live {
        0 => Bytes(bytes).to_string(),
        _ => format!("{} ({:.3}x)", Bytes(bytes), bytes as f64 / live as f64),
    }
}

/// `bytes` rounded up to what [`Bytes`] shows, so that a budget which is copied is not too small.
pub(crate) fn at_least(bytes: u64) -> Bytes {
    let unit = 1u128 << (bytes.max(1).ilog2() / 10 * 10);
    let hundredths = (u128::from(bytes) * 100).div_ceil(unit);
    Bytes((hundredths * unit / 100).try_into().unwrap_or(u64::MAX))
}

/// As [`over`], with both figures rounded up.
pub(crate) fn at_least_over(bytes: u64, live: u64) -> String {
    if live == 0 {
        return at_least(bytes).to_string();
    }
    let thousandths = (u128::from(bytes) * 1000).div_ceil(live.into());
    format!("{} ({:.3}x)", at_least(bytes), thousandths as f64 / 1000.0)
}

/// The figures under the keys that scripts rely on, together with `more`.
pub(crate) fn figures_json(figures: &Figures, mut more: Value) -> Value {
    for (key, figure) in [
        ("allocations", figures.allocations),
        ("allocated_bytes", figures.allocated_bytes),
        ("peak_live_bytes", figures.peak_live_bytes),
        ("peak_reserved_bytes", figures.peak_reserved_bytes),
        ("final_live_bytes", figures.final_live_bytes),
        ("final_reserved_bytes", figures.final_reserved_bytes),
        ("moved_bytes", figures.moved_bytes),
        ("driver_allocations", figures.driver_allocations),
        ("driver_bytes", figures.driver_bytes),
        ("spilled_bytes", figures.spilled_bytes),
        ("fetched_bytes", figures.fetched_bytes),
    ] {
        more[key] = json!(figure);
    }
    more
}

/// The figures of a replay and the keys that only a replay has, together with `more`.
pub(crate) fn outcome_json(outcome: &Outcome, mut more: Value) -> Value {
    for (key, figure) in [
        ("peak_host_bytes", outcome.peak_host_bytes),
        ("crossed_bytes", outcome.crossed_bytes),
        ("peak_packed_bytes", outcome.peak_packed_bytes),
        ("driver_mappings", outcome.driver_mappings),
    ] {
        more[key] = json!(figure);
    }
    figures_json(&outcome.figures, more)
}

/// A bar on standard error, if that is a terminal. It clears itself when dropped.
pub(crate) fn progress(length: usize, what: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} [{wide_bar}] {percent:>3}%");
    ProgressBar::new(length as u64)
        .with_style(style.expect("the template is valid").progress_chars("=> "))
        .with_message(what)
        .with_finish(ProgressFinish::AndClear)
}
