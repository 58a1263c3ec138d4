//! `restow fit`: what each layout needs for a workload, from replays on the simulated back end.
//!
//! Without parking, whole pages need not pass under every budget above one that passed, so the search
//! may miss a smaller one. The budget that it reports has always been run.

use restow::storage::Limits;
use restow::{Bytes, Layout};
use restow_trace::{Figures, Replay, ReplayError, Trace};
use serde_json::json;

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

struct Fit {
    /// With no budget.
    free: Figures,
    budget: u64,
    /// Under that budget.
    tight: Figures,
}

pub(crate) fn run(arguments: &args::Fit) -> Result<(), Failure> {
    let args::Fit { workload, policy, json } = arguments;
    let (spilling, policy) = (policy, &Policy { spill: None, ..*policy });
    let (trace, limits) = (workload.load()?, sim::limits(policy.block_size));
    let layouts = match policy.layout {
        Some(choice) => vec![LayoutChoice::on(Some(choice), &limits)],
        None => super::every_layout().collect(),
    };
    let layout = spilling.layout.map_or(Layout::Arena, |_| layouts[0]);
    let traffic = spilling.spill.map(|_| traffic::measure(&trace, &limits, layout, spilling));
    let (traffic_text, traffic_json) = traffic.transpose()?.unzip();
    let bar = output::progress(layouts.len(), "fitting");
    bar.tick();
    let fits = std::thread::scope(|scope| {
        let (trace, limits, bar) = (&trace, &limits, &bar);
        let start =
            |&layout| scope.spawn(move || (search(trace, limits, layout, policy), bar.inc(1)).0);
        let searches: Vec<_> = layouts.iter().map(start).collect();
        let ended = searches.into_iter().map(|search| search.join());
        ended
            .map(|fit| fit.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect::<Result<Vec<_>, _>>()
    })?;
    drop(bar);
    if let (false, Some(Err(error))) = (fits.iter().any(Result::is_ok), fits.last()) {
        let layout = layouts[layouts.len() - 1];
        Room { limits: &limits, bytes: None, layout, policy }.check(&trace, workload.scale)?;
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
                let (moved, calls) =
                    (Bytes(free.moved_bytes).to_string(), count(free.driver_allocations));
                let at_budget = output::figures_json(tight, json!({}));
                let more = json!({ "layout": layout, "smallest_budget_bytes": budget, "at_smallest_budget": at_budget });
                if tight.spilled_bytes > 0 {
                    let parked = Bytes(tight.spilled_bytes);
                    notes += &format!(
                        "{layout} parks {parked} on the host to meet that budget, which is slow: see --no-park.\n"
                    );
                }
                needs.push(Need {
                    layout: kind,
                    peak_reserved_bytes: free.peak_reserved_bytes,
                    smallest_budget: *budget,
                    parks: tight.spilled_bytes > 0,
                });
                entries.push(output::figures_json(free, more));
                rows.push([
                    layout,
                    multiple(free.peak_reserved_bytes, &trace),
                    least_multiple(*budget, &trace),
                    moved,
                    calls,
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
        rows.push(["PyTorch itself", &reserved, "", "", ""].map(String::from));
    }
    notes += &verdict::pytorch_did_better(&trace, &needs);
    let mut text = format!(
        "{}{}: {} allocations, {} live at the peak\n\n{}\n{notes}Peak reserved, moved and driver calls are with no budget.",
        verdict::lead(&trace, &needs),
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
        "layouts": entries,
        "spill": traffic_json,
    });
    output::report(*json, &report, &text)
}

/// The inner error says why the layout cannot run the workload at all.
fn search(
    trace: &Trace,
    limits: &Limits,
    layout: Layout,
    policy: &Policy,
) -> Result<Result<Fit, ReplayError>, Failure> {
    let under = |budget| {
        let run = sim::replay(Replay::new(trace), limits, super::config(layout, policy, budget));
        run.map(|outcome| outcome.map(|outcome| outcome.figures))
    };
    let free = match under(None)? {
        Ok(figures) => figures,
        Err(error) => return Ok(Err(error)),
    };
    // A budget changes the layout's choices, so even its own peak is not sure to pass.
    let (mut too_small, mut budget) =
        (free.peak_live_bytes.saturating_sub(1), free.peak_reserved_bytes);
    let mut tight = loop {
        match under(Some(budget))? {
            Ok(figures) => break figures,
            Err(error) if budget == u64::MAX => return Ok(Err(error)),
            Err(_) => (too_small, budget) = (budget, budget.saturating_add(budget / 8 + 1)),
        }
    };
    while budget - too_small > (free.peak_live_bytes / RESOLUTION).max(1) {
        let middle = too_small.midpoint(budget);
        match under(Some(middle))? {
            Ok(figures) => (budget, tight) = (middle, figures),
            Err(_) => too_small = middle,
        }
    }
    Ok(Ok(Fit { free, budget, tight }))
}
