//! `restow fit`: what each layout needs for a workload, from replays on the simulated back end.
//!
//! Without parking, whole pages need not pass under every budget above one that passed, so the search
//! may miss a smaller one. The budget that it reports has always been run.

use restow::storage::Limits;
use restow::{Bytes, Layout};
use restow_trace::{Outcome, Replay, ReplayError, Trace};
use serde_json::{Value, json};

use super::driver_time::{self, DriverTime};
use super::room::Room;
use super::traffic;
use super::verdict::{self, Need, least_multiple, multiple};
use crate::args::{self, LayoutChoice, Policy};
use crate::backend::sim;
use crate::failure::Failure;
use crate::files::is_from_pytorch;
use crate::output::{self, count};

/// The search stops within this fraction of the peak live bytes, the last digit of the table.
const RESOLUTION: u64 = 1000;

/// The layouts are tried side by side, each with tables of its own, for up to this many allocations.
/// A larger workload takes one layout at a time, to save memory.
const SIDE_BY_SIDE_ALLOCATIONS: usize = 500_000;

struct Fit {
    /// With no budget.
    free: Outcome,
    budget: u64,
    /// Under that budget.
    tight: Outcome,
}

pub(crate) fn run(arguments: &args::Fit) -> Result<(), Failure> {
    let args::Fit { workload, policy, json } = arguments;
    let (spilling, policy) = (policy, &Policy { spill: None, ..*policy });
    let (trace, limits) = (workload.load()?, sim::limits(policy.block_size));
    let layouts = match policy.layout {
        Some(choice) => vec![LayoutChoice::on(Some(choice), &limits)],
        None => Layout::ALL.to_vec(),
    };
    let room = Room { limits: &limits, bytes: None, layout: layouts[layouts.len() - 1], policy };
    room.check_peak(&trace, workload.scale)?;
    let usual = if trace.has_stable_addresses() { Layout::Stable } else { Layout::Arena };
    let layout = spilling.layout.map_or(usual, |_| layouts[0]);
    let traffic = spilling.spill.map(|_| traffic::measure(&trace, &limits, layout, spilling));
    let (traffic_text, traffic_json) = traffic.transpose()?.unzip();
    let fits = search_all(&trace, &limits, &layouts, policy)?;
    if let (false, Some(Err(error))) = (fits.iter().any(Result::is_ok), fits.last()) {
        room.check(&trace, workload.scale)?;
        return Err(Failure::run(error));
    }

    let live = trace.peak_live_bytes();
    let mut rows = vec![
        ["layout", "peak reserved", "smallest budget", "moved", "driver calls"].map(String::from),
    ];
    let (mut entries, mut notes) = (Vec::new(), String::new());
    let mut needs = Vec::new();
    for (&kind, fit) in layouts.iter().zip(&fits) {
        let layout = kind.to_string();
        match fit {
            Ok(Fit { free, budget, tight }) => {
                let moved = Bytes(free.figures.moved_bytes).to_string();
                let at_budget = outcome_json(tight, json!({}));
                let more = json!({ "layout": layout, "smallest_budget_bytes": budget, "at_smallest_budget": at_budget });
                if tight.figures.spilled_bytes > 0 {
                    let parked = Bytes(tight.figures.spilled_bytes);
                    notes += &format!(
                        "{layout} parks {parked} on the host to meet that budget, which is slow: see --no-park.\n"
                    );
                }
                needs.push(Need {
                    layout: kind,
                    peak_reserved_bytes: free.figures.peak_reserved_bytes,
                    smallest_budget: *budget,
                    parks: tight.figures.spilled_bytes > 0,
                });
                entries.push(outcome_json(free, more));
                rows.push([
                    layout,
                    multiple(free.figures.peak_reserved_bytes, &trace),
                    least_multiple(*budget, &trace),
                    moved,
                    count(driver_time::calls(free)),
                ]);
            }
            Err(error) => {
                entries.push(json!({ "layout": layout, "error": error.to_string() }));
                notes += &format!("{layout} cannot run it: {error}\n");
            }
        }
    }
    // The JSON keeps one order for every workload, since scripts may go by position.
    let stable = rows.iter().position(|row| row[0] == Layout::Stable.to_string());
    if let Some(at) = stable.filter(|_| is_from_pytorch(&trace)) {
        rows[1..=at].rotate_right(1);
        notes.insert_str(0, "stable is the layout that a PyTorch program can have.\n");
    }
    if let Some(reserved) = verdict::recorded(&trace) {
        let calls = trace.recorded_driver_use().filter(|_| !trace.lacks_history());
        let calls = calls.map(|it| count(driver_time::pytorch_calls(it))).unwrap_or_default();
        rows.push(["PyTorch itself", &reserved, "", "", &calls].map(String::from));
    }
    notes += &verdict::pytorch_did_better(&trace, &needs);
    let stable = layouts.iter().zip(&fits).find(|(layout, _)| **layout == Layout::Stable);
    let stable = stable.and_then(|(_, fit)| fit.as_ref().ok()).filter(|_| !trace.lacks_history());
    let time = stable.zip(trace.recorded_driver_use());
    let time = time.map(|(fit, pytorch)| DriverTime { stable: fit.free, pytorch });
    let warning = time.as_ref().filter(|time| time.is_slower());
    let warning = warning.map(|time| warn_of_time(time, &trace, &limits, policy)).transpose()?;
    let mut text = format!(
        "{}{}{}: {} allocations, {} live at the peak\n\n{}\n{notes}Peak reserved, moved and driver calls are with no budget. The calls are allocations and mappings.",
        verdict::lead(&trace, &needs),
        warning.unwrap_or_default(),
        workload.name(),
        count(trace.allocations() as u64),
        Bytes(live),
        output::table(&rows, 1),
    );
    text.extend(traffic_text.map(|traffic| format!("\n\n{traffic}")));
    let report = json!({
        "allocations": trace.allocations(),
        "peak_live_bytes": live,
        "pytorch_reserved_bytes": trace.recorded_reserved_bytes(),
        "failed_request": verdict::failure_json(&trace, &needs),
        "lacks_history": trace.lacks_history(),
        "cleanups": driver_time::cleanups(&trace),
        "driver_time": time.as_ref().map(DriverTime::json),
        "layouts": entries,
        "spill": traffic_json,
    });
    output::report(*json, &report, &text)
}

fn outcome_json(outcome: &Outcome, mut more: Value) -> Value {
    more["driver_calls"] = json!(driver_time::calls(outcome));
    output::outcome_json(outcome, more)
}

/// Replays the workload without its cleanups, to tell whether they are what makes restow slower.
fn warn_of_time(
    time: &DriverTime,
    trace: &Trace,
    limits: &Limits,
    policy: &Policy,
) -> Result<String, Failure> {
    let cleanups = driver_time::cleanups(trace);
    let uncleaned = (cleanups > 0).then(|| {
        let config = super::config(Layout::Stable, policy, None);
        sim::replay(
            Replay::new(&trace.clone().without_cleanups()),
            sim::storage(limits, policy),
            config,
        )
    });
    Ok(time.warning(cleanups, uncleaned.transpose()?.and_then(Result::ok)))
}

fn search_all(
    trace: &Trace,
    limits: &Limits,
    layouts: &[Layout],
    policy: &Policy,
) -> Result<Vec<Result<Fit, ReplayError>>, Failure> {
    let bar = output::progress(layouts.len(), "fitting");
    bar.tick();
    let fit = |layout| (search(trace, limits, layout, policy), bar.inc(1)).0;
    if trace.allocations() > SIDE_BY_SIDE_ALLOCATIONS {
        return layouts.iter().copied().map(fit).collect();
    }
    std::thread::scope(|scope| {
        let searches: Vec<_> =
            layouts.iter().map(|&layout| scope.spawn(move || fit(layout))).collect();
        let ended = searches.into_iter().map(|search| search.join());
        ended.map(|fit| fit.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}

/// The inner error says why the layout cannot run the workload at all.
fn search(
    trace: &Trace,
    limits: &Limits,
    layout: Layout,
    policy: &Policy,
) -> Result<Result<Fit, ReplayError>, Failure> {
    let under = |budget| {
        sim::replay(
            Replay::new(trace),
            sim::storage(limits, policy),
            super::config(layout, policy, budget),
        )
    };
    let free = match under(None)? {
        Ok(outcome) => outcome,
        Err(error) => return Ok(Err(error)),
    };
    // A budget changes the layout's choices, so even its own peak is not sure to pass.
    let (mut too_small, mut budget) =
        (free.figures.peak_live_bytes.saturating_sub(1), free.figures.peak_reserved_bytes);
    let mut tight = loop {
        match under(Some(budget))? {
            Ok(outcome) => break outcome,
            Err(error) if budget == u64::MAX => return Ok(Err(error)),
            Err(_) => (too_small, budget) = (budget, budget.saturating_add(budget / 8 + 1)),
        }
    };
    while budget - too_small > (free.figures.peak_live_bytes / RESOLUTION).max(1) {
        let middle = too_small.midpoint(budget);
        match under(Some(middle))? {
            Ok(outcome) => (budget, tight) = (middle, outcome),
            Err(_) => too_small = middle,
        }
    }
    Ok(Ok(Fit { free, budget, tight }))
}
