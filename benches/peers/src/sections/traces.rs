//! The sections that replay traces.

use restow_bench::{Usage, Workload};

use crate::subjects::Contender::{self, Arena, Compact, Cubecl, GpuAllocator, Index, Offset, Vma};
use crate::summary::Summary;
use crate::table::Grid;
use crate::timing::{Course, race};

pub(super) const ALL: [Contender; 6] = [Compact, Arena, Cubecl, Vma, GpuAllocator, Offset];

/// Traces that are summed up together.
pub(super) struct Set<'a> {
    pub(super) name: &'a str,
    pub(super) traces: &'a [Workload],
}

pub(super) fn replay(contender: Contender, trace: &Workload, budget: Option<u64>) -> Option<Usage> {
    let mut player = contender.simulated(budget, trace.slots);
    player.play(&trace.ops).ok()?;
    Some(player.usage())
}

/// The cost of one replay. Memory is a multiple of the peak live bytes.
#[derive(Clone, Copy)]
struct Cost {
    peak: f64,
    from_driver: f64,
    moved_percent: f64,
}

impl Cost {
    const NO_FIT: Self =
        Self { peak: f64::INFINITY, from_driver: f64::INFINITY, moved_percent: f64::INFINITY };

    fn of(contender: Contender, trace: &Workload) -> Self {
        replay(contender, trace, None).map_or(Self::NO_FIT, |usage| Self {
            peak: usage.peak_reserved as f64 / trace.peak_live as f64,
            from_driver: usage.from_driver as f64 / trace.peak_live as f64,
            moved_percent: 100.0 * usage.moved as f64 / trace.allocated as f64,
        })
    }
}

/// The budgets that are tried, in thousandths of the peak live bytes. A larger one can fail where a
/// smaller one passed, so all are tried and none is found by bisection.
fn budgets() -> impl Iterator<Item = u64> {
    (1005..1050).step_by(5).chain((1050..=1300).step_by(10)).chain([1400, 1500, 2000])
}

/// The smallest budget that passes, and the smallest from which all pass.
fn scan(contender: Contender, trace: &Workload) -> (f64, f64) {
    let (mut first, mut from) = (f64::INFINITY, f64::INFINITY);
    for thousandths in budgets() {
        let multiple = thousandths as f64 / 1000.0;
        let budget = (trace.peak_live as f64 * multiple) as u64;
        match replay(contender, trace, Some(budget)) {
            Some(usage) => {
                assert!(usage.peak_reserved <= budget, "{contender:?} passed its budget");
                (first, from) = (first.min(multiple), from.min(multiple));
            }
            None => from = f64::INFINITY,
        }
    }
    (first, from)
}

impl Set<'_> {
    /// Replays a variant of each trace with no budget, and prints the three tables of its cost.
    fn costs(&self, variant: &str, vary: impl Fn(&Workload) -> Workload) -> Grid<Cost> {
        let mut grid = Grid::new(&ALL);
        for trace in self.traces.iter().map(vary) {
            grid.row_of_each(&trace.name, |contender| Cost::of(contender, &trace));
        }
        let title = |what| format!("The {}{variant}: {what}", self.name);
        grid.map(|cost| cost.peak).print_summed_up(&title("peak reserved over peak live"), 3);
        (grid.map(|cost| cost.from_driver).without(Offset))
            .print_summed_up(&title("bytes got from the driver over peak live"), 2);
        (grid.map(|cost| cost.moved_percent).without(Offset).without(GpuAllocator))
            .print(&title("bytes moved, in % of bytes allocated"), 2);
        grid
    }

    fn worst(&self, summary: &mut Summary, what: &str, grid: &Grid<f64>) {
        for contender in [Compact, Arena] {
            let measure = format!("{}: {what}, worst of the {}", contender.name(), self.name);
            summary.add(measure, grid.worst(contender));
        }
    }

    pub(super) fn footprint(&self, summary: &mut Summary) {
        let grid = self.costs("", Workload::clone);
        self.worst(summary, "peak reserved", &grid.map(|cost| cost.peak));
        self.worst(summary, "bytes from the driver", &grid.map(|c| c.from_driver));
        self.worst(summary, "% moved", &grid.map(|cost| cost.moved_percent));
    }

    pub(super) fn bound(&self, summary: &mut Summary) {
        let grid = self.costs(", 2% bound for life", |trace| trace.bound_for_life(0.02, 1));
        self.worst(summary, "peak with 2% bound", &grid.map(|cost| cost.peak));
    }

    pub(super) fn cleanup(&self, summary: &mut Summary) {
        let grid = self.costs(", a cleanup at every step", Workload::cleaned_at_every_step);
        self.worst(summary, "peak with cleanups", &grid.map(|cost| cost.peak));
    }

    pub(super) fn budget(&self, summary: &mut Summary) {
        let mut grid = Grid::new(&ALL);
        for trace in self.traces {
            grid.row_of_each(&trace.name, |contender| scan(contender, trace));
        }
        let title = |what| format!("The {}: {what}, over peak live", self.name);
        grid.map(|scan| scan.0).print_summed_up(&title("the smallest budget that passes"), 3);
        let from = grid.map(|scan| scan.1);
        from.print_summed_up(&title("the budget from which every larger one passes"), 3);
        self.worst(summary, "passes from this budget up", &from);
    }

    pub(super) fn time(&self, rounds: usize, summary: &mut Summary) {
        let mut grid = Grid::new(&[Compact, Arena, Cubecl, Vma, GpuAllocator, Index, Offset]);
        for trace in self.traces {
            let (slots, timed) = (trace.slots, &trace.ops);
            let course = Course { slots, fill: &[], warm_up: &[], timed, uniform: false };
            grid.row(&trace.name, |contenders| race(contenders, &course, rounds));
        }
        let grid = grid.map(|timing| timing.ns);
        grid.print_summed_up(&format!("The {}: ns for an allocate and a free", self.name), 0);
        for peer in Contender::built(&[Vma, Cubecl]) {
            let measure = format!("restow compact: speed over {}, {}", peer.name(), self.name);
            summary.add(measure, grid.mean(peer) / grid.mean(Compact));
        }
        let measure = format!("the index: time over offset-allocator's, {}", self.name);
        summary.add(measure, grid.mean(Index) / grid.mean(Offset));
    }
}
