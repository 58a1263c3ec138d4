//! The families of hard workloads: each one's standard member beside the peers, and more members of
//! each for restow's worst figures.

use restow::storage::sim::SimStorage;
use restow::{Config, Layout, Manager};
use restow_bench::{ALIGNMENT, Family, Moves, Restow, Usage, Workload, player};

use super::traces::{ALL, replay};
use crate::subjects::Contender::{self, Arena, Compact, GpuAllocator, Offset};
use crate::summary::Summary;
use crate::table::{Grid, largest};

/// How many members of each family the worst figures are taken from.
const MEMBERS: u64 = 20;
const RESERVE: u64 = 8 << 20;

type Figure = fn(&Usage, &Workload) -> f64;

const PEAK: Figure = |usage, workload| usage.peak_reserved as f64 / workload.peak_live as f64;
const CALLS: Figure = |usage, _| usage.driver_calls as f64;
const FROM_DRIVER: Figure = |usage, workload| usage.from_driver as f64 / workload.peak_live as f64;
const MOVED: Figure = |usage, workload| 100.0 * usage.moved as f64 / workload.allocated as f64;

fn figure_of(figure: Figure, usage: Option<Usage>, workload: &Workload) -> f64 {
    usage.map_or(f64::INFINITY, |usage| figure(&usage, workload))
}

fn members(families: &[Family]) -> impl Iterator<Item = Workload> {
    families.iter().flat_map(|family| (0..MEMBERS).map(|seed| family.member(seed)))
}

/// Whether it passes at its aligned peak and the reserve, with parking allowed.
fn passes_when_it_fits(layout: Layout, workload: &Workload) -> bool {
    let budget = workload.peak_live + (ALIGNMENT - 1) * workload.slots as u64 + RESERVE;
    let storage = SimStorage::new();
    let (queue, config) = (storage.queue(), Config::new().layout(layout).budget(budget));
    let manager = Manager::new(storage, config).expect("it has every layout");
    player(Restow::new(manager, queue, Moves::Allowed), workload.slots).play(&workload.ops).is_ok()
}

pub(super) fn compare(summary: &mut Summary) {
    let families = [&Family::FINE[..], &Family::COARSE].concat();
    let mut grid = Grid::new(&ALL);
    for workload in families.iter().map(|family| family.member(0)) {
        grid.row_of_each(&workload.name, |contender| {
            let usage = replay(contender, &workload, None);
            [PEAK, CALLS, FROM_DRIVER, MOVED].map(|figure| figure_of(figure, usage, &workload))
        });
    }
    grid.map(|it| it[0]).print_summed_up("The families: peak reserved over peak live", 3);
    grid.map(|it| it[1]).without(Offset).print("The families: driver allocations", 0);
    grid.map(|it| it[2])
        .without(Offset)
        .print("The families: bytes from the driver over peak live", 1);
    let moved = grid.map(|it| it[3]).without(Offset).without(GpuAllocator);
    moved.print("The families: bytes moved, in % of bytes allocated", 1);

    let mut worst = |what: &str, contender: Contender, families, figure| {
        let figures =
            members(families).map(|it| figure_of(figure, replay(contender, &it, None), &it));
        let measure = format!("{}: {what}, worst of {MEMBERS} members of each", contender.name());
        summary.add(measure, largest(figures));
    };
    worst("peak on the families of small allocations", Compact, &Family::FINE, PEAK);
    worst("driver allocations on those", Compact, &Family::FINE, CALLS);
    worst("% moved on any family", Compact, &families, MOVED);
    worst("% moved on any family", Arena, &families, MOVED);

    let fails =
        |it: &Workload| replay(Compact, it, Some((it.peak_live as f64 * 1.15) as u64)).is_none();
    let failures = members(&Family::FINE).filter(fails).count();
    summary.add(
        "restow compact: of those of small allocations, fail at 1.15 unparked",
        failures as f64,
    );
    for layout in [Layout::Compact, Layout::Arena] {
        let failures = members(&families).filter(|it| !passes_when_it_fits(layout, it)).count();
        let measure = format!("restow {layout}: members that fail at their aligned peak and 8 MiB");
        summary.add(measure, failures as f64);
    }
}
