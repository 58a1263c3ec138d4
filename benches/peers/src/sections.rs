//! The comparison over a driver that only counts. Each section prints its tables and adds to the summary.

mod churn;
mod families;
pub(crate) mod recovery;
mod scaling;
mod stalls;
mod traces;

use crate::options::{Options, Section};
use crate::summary::Summary;

const SECTIONS: [Section; 12] = [
    ("footprint", "traces: peak reserved, bytes got from the driver, bytes moved"),
    ("budget", "traces: the smallest budget"),
    ("bound", "traces with 2% of the allocations bound for life"),
    ("cleanup", "traces with a cleanup at every step"),
    ("time", "traces: host time"),
    ("families", "hard workloads: peak reserved, driver calls, bytes moved"),
    (
        "scaling",
        "the cost of a pass, a refusal, and a dedicated or uniform request, as more is live",
    ),
    ("stalls", "how long one thread's calls take while another waits for the device"),
    ("churn", "host time with 100 to 100,000 live allocations"),
    ("resolve", "the cost of resolving a handle"),
    ("recovery", "memory returned after most allocations are freed"),
    ("heap", "host memory for each live allocation"),
];

/// Runs the sections that the command line names, and prints the tables.
pub fn compare_simulated() {
    let options = Options::parse("peers", &SECTIONS, 7);
    let mut summary = Summary::default();
    for (name, _) in SECTIONS.into_iter().filter(|(name, _)| options.wants(name)) {
        let sets = options.traces.iter().map(|(name, traces)| traces::Set { name, traces });
        let (summary, rounds) = (&mut summary, options.rounds);
        match name {
            "footprint" => sets.for_each(|set| set.footprint(summary)),
            "budget" => sets.for_each(|set| set.budget(summary)),
            "bound" => sets.for_each(|set| set.bound(summary)),
            "cleanup" => sets.for_each(|set| set.cleanup(summary)),
            "time" => sets.for_each(|set| set.time(rounds, summary)),
            "families" => families::compare(summary),
            "scaling" => scaling::measure(summary),
            "stalls" => stalls::measure(summary),
            "churn" => churn::time(rounds, summary),
            "resolve" => churn::resolve(rounds, summary),
            "recovery" => recovery::simulated(summary),
            "heap" => churn::heap(summary),
            _ => unreachable!("every section has an arm"),
        }
    }
    summary.print();
}
