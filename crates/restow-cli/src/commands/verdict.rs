//! What `restow fit` says about PyTorch's own run: whether a request that failed would have fitted,
//! and whether PyTorch held less.

use restow::{Bytes, Layout};
use restow_trace::{FailedRequest, Trace};
use serde_json::{Value, json};

use crate::output::{at_least, at_least_over, over};

/// What one layout needs.
pub(super) struct Need {
    pub(super) layout: Layout,
    /// With no budget.
    pub(super) peak_reserved_bytes: u64,
    pub(super) smallest_budget: u64,
    /// Whether it parks allocations under that budget.
    pub(super) parks: bool,
}

/// The multiple to show `bytes` as. With no history, any multiple would flatter a fresh replay.
pub(super) fn multiple(bytes: u64, trace: &Trace) -> String {
    over(bytes, known_peak(trace))
}

/// The same for a budget, which is rounded up.
pub(super) fn least_multiple(budget: u64, trace: &Trace) -> String {
    at_least_over(budget, known_peak(trace))
}

fn known_peak(trace: &Trace) -> u64 {
    if trace.lacks_history() { 0 } else { trace.peak_live_bytes() }
}

/// What PyTorch reserved. That is no multiple of a peak which it never reached.
pub(super) fn recorded(trace: &Trace) -> Option<String> {
    trace.recorded_reserved_bytes().map(|bytes| match trace.failed_request() {
        Some(_) => format!("{} (failed)", Bytes(bytes)),
        None => multiple(bytes, trace),
    })
}

/// The paragraphs above the table, each with a blank line after it.
pub(super) fn lead(trace: &Trace, needs: &[Need]) -> String {
    let mut text = String::new();
    if let Some(request) = trace.failed_request() {
        text += &format!(
            "PyTorch ran out of memory: a request for {} failed, and with it the program needs {}.\n{}\n\n",
            Bytes(request.size),
            Bytes(request.needed_bytes),
            answer(&request, needs),
        );
    }
    if trace.lacks_history() {
        text += "This file shows a state, with little or no history. The layouts below start afresh, \
                 so they do not show what restow would save.\n\n";
    }
    text
}

/// The memory that the allocator could have had. With no free bytes given, it is only a floor.
fn room(request: &FailedRequest) -> u64 {
    request.reserved_bytes.saturating_add(request.device_free_bytes.unwrap_or(0))
}

/// The layout to judge by: the one that a PyTorch program can have, or else the one that needs least.
fn judged(needs: &[Need]) -> Option<&Need> {
    needs.iter().min_by_key(|need| (need.layout != Layout::Stable, need.smallest_budget))
}

/// That layout, if the request would have fitted in it.
fn fitting<'a>(request: &FailedRequest, needs: &'a [Need]) -> Option<&'a Need> {
    judged(needs).filter(|need| need.smallest_budget <= room(request))
}

fn answer(request: &FailedRequest, needs: &[Need]) -> String {
    let room = Bytes(room(request));
    let least = at_least(judged(needs).map_or(0, |need| need.smallest_budget));
    let mut text = match (fitting(request, needs), request.device_free_bytes) {
        (Some(Need { layout, smallest_budget, parks, .. }), _) => format!(
            "restow would have fitted it on that device, which had room for {room}: {layout} needs {}{}.",
            at_least(*smallest_budget),
            if *parks { ", with parking" } else { "" },
        ),
        (None, Some(_)) => format!(
            "restow would not have fitted it either: it needs {least}, and that device had room for {room}."
        ),
        (None, None) => format!(
            "restow needs {least}. PyTorch held {room}, and the file does not say how much more was free."
        ),
    };
    // PyTorch rounds a request up by less than this before it asks the driver.
    const ROUNDING: u64 = 20 << 20;
    if request.device_free_bytes.is_some_and(|free| free >= request.size.saturating_add(ROUNDING)) {
        text += &format!(
            "\nMore was free than was asked for, so a cap such as `set_per_process_memory_fraction` \
             probably refused it.\nThe file does not give the cap. Under one below {least}, restow fails too."
        );
    }
    text
}

/// A line that names the layouts which held more than PyTorch, if the comparison is fair.
pub(super) fn pytorch_did_better(trace: &Trace, needs: &[Need]) -> String {
    let fair = !trace.lacks_history() && trace.failed_request().is_none();
    let theirs = trace.recorded_reserved_bytes().filter(|_| fair).unwrap_or(u64::MAX);
    let worse = needs.iter().filter(|need| need.peak_reserved_bytes > theirs);
    let worse: Vec<_> = worse.map(|need| need.layout.to_string()).collect();
    match worse.len() {
        0 => String::new(),
        _ => format!("PyTorch did better: it reserved less than {}.\n", worse.join(", ")),
    }
}

/// The failed request for scripts, or `null`.
pub(super) fn failure_json(trace: &Trace, needs: &[Need]) -> Value {
    let Some(request) = trace.failed_request() else { return Value::Null };
    let fits = fitting(&request, needs).is_some();
    json!({
        "size_bytes": request.size,
        "needed_bytes": request.needed_bytes,
        "room_bytes": room(&request),
        "would_fit": (fits || request.device_free_bytes.is_some()).then_some(fits),
    })
}
