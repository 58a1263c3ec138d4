//! What `restow fit --spill` adds: the bytes that would cross to the host and back under smaller budgets.

use restow::storage::Limits;
use restow::{Bytes, Layout};
use restow_trace::{Event, Figures, Outcome, Replay, ReplayError, Trace};
use serde_json::{Value, json};

use crate::args::{ContentsChoice, Policy};
use crate::backend::sim;
use crate::failure::Failure;
use crate::output::{self, over};

/// The budgets that are tried, in hundredths of the peak of live bytes.
const BUDGETS: [u64; 6] = [90, 75, 60, 50, 40, 25];

/// A table with its notes, and the same for scripts.
pub(super) fn measure(
    trace: &Trace,
    limits: &Limits,
    layout: Layout,
    policy: &Policy,
) -> Result<(String, Value), Failure> {
    let peak = trace.peak_live_bytes();
    let mut rows = vec![
        ["budget", "to the host", "back", "over the link", "packed", "host memory", "moved"]
            .map(String::from),
    ];
    let (mut entries, mut notes) = (Vec::new(), String::new());
    for hundredths in BUDGETS {
        let budget = (u128::from(peak) * u128::from(hundredths) / 100) as u64;
        let config = super::config(layout, policy, Some(budget));
        match sim::replay(Replay::new(trace), sim::storage(limits, policy), config)? {
            Ok(outcome @ Outcome { figures, paged, .. }) => {
                if let Some(bytes) = paged.map(|it| it.peak_used_on_host).filter(|&it| it > 0) {
                    notes += &format!(
                        "\nUnder {}, one operation uses {} where it lies on the host, which is slow and not counted.",
                        over(budget, peak),
                        Bytes(bytes)
                    );
                }
                let Figures { spilled_bytes, fetched_bytes, moved_bytes, .. } = figures;
                let Outcome { crossed_bytes, peak_packed_bytes, peak_host_bytes, .. } = outcome;
                let [out, back, crossed, packed, host, moved] = [
                    spilled_bytes,
                    fetched_bytes,
                    crossed_bytes,
                    peak_packed_bytes,
                    peak_host_bytes,
                    moved_bytes,
                ]
                .map(|size| Bytes(size).to_string());
                rows.push([over(budget, peak), out, back, crossed, packed, host, moved]);
                entries.push(output::outcome_json(&outcome, json!({ "budget_bytes": budget })));
            }
            Err(
                error @ (ReplayError::Manager { error: restow::Error::Full(_), .. }
                | ReplayError::HostFull { .. }),
            ) => {
                notes += &format!("\nUnder {} it fails: {error}", over(budget, peak));
                entries.push(json!({ "budget_bytes": budget, "error": error.to_string() }));
                break;
            }
            Err(error) => return Err(Failure::run(error)),
        }
    }
    if trace.operations() == 0 {
        notes += "\nThis workload does not say when its allocations are used, so the real traffic is greater.";
    } else if !trace
        .events()
        .any(|it| matches!(it, Event::Operation(it) if it.writes().next().is_some()))
    {
        notes += "\nNo operation of this workload says what it writes. Each allocation that is changed in place goes to the host more often.";
    }
    if policy.contents == ContentsChoice::Random {
        notes += "\nThis is for bytes that do not pack. Floats do: see --contents.";
    }
    let table = output::table(&rows, 1);
    let text = format!("With spilling, in the {layout} layout:\n\n{table}{notes}");
    Ok((text, json!({ "layout": layout.to_string(), "budgets": entries })))
}
