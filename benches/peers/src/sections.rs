//! The comparison over a driver that only counts. Each section prints its tables and adds its targets.

mod churn;
mod families;
pub(crate) mod recovery;
mod scaling;
mod stalls;
mod traces;

use crate::options::{Options, Section};
use crate::targets::Targets;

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
    let mut targets = Targets::default();
    for (name, _) in SECTIONS.into_iter().filter(|(name, _)| options.wants(name)) {
        let sets = options.traces.iter().map(|(name, traces)| traces::Set { name, traces });
        let (targets, rounds) = (&mut targets, options.rounds);
        match name {
            "footprint" => sets.for_each(|set| set.footprint(targets)),
            "budget" => sets.for_each(|set| set.budget(targets)),
            "bound" => sets.for_each(|set| set.bound(targets)),
            "cleanup" => sets.for_each(|set| set.cleanup(targets)),
            "time" => sets.for_each(|set| set.time(rounds, targets)),
            "families" => families::compare(targets),
            "scaling" => scaling::measure(targets),
            "stalls" => stalls::measure(targets),
            "churn" => churn::time(rounds, targets),
            "resolve" => churn::resolve(rounds, targets),
            "recovery" => recovery::simulated(targets),
            "heap" => churn::heap(targets),
            _ => unreachable!("every section has an arm"),
        }
    }
    targets.print();
}
