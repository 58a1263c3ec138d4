//! With the host nearly at its cap, any operation that fits the budget can still be run.

use restow::storage::Storage;
use restow::storage::sim::{SimQueue, SimStorage};
use restow::{Access, Config, Error, Handle, Layout, Manager};
use restow_tests::Rng;

const MIB: u64 = 1 << 20;

/// A manager that is kept as full as it allows.
struct Crowd {
    manager: Manager<SimStorage>,
    queue: SimQueue,
    rng: Rng,
    budget: u64,
    sizes: std::ops::Range<u64>,
    live: Vec<(Handle, u64)>,
}

impl Crowd {
    /// Its allocations take up to one `fraction` of the budget each.
    fn new(layout: Layout, fraction: u64, seed: u64) -> Result<Self, Error> {
        let (mut limits, mut rng) =
            (SimStorage::new().limits().clone(), Rng::new(seed * 77 + fraction));
        let budget = (40 + rng.below(900)) * MIB;
        if seed % 4 == 3 {
            // As NVIDIA's drivers do.
            limits.round_pages(64 << 10, 2 * MIB);
        }
        let storage = SimStorage::with_limits(limits);
        let (cap, largest) = (budget / 4 + rng.below(3 * budget), budget / fraction);
        let sizes = rng.pick(&[1, 1, largest / 2, largest * 9 / 10, largest - 1])..largest;
        let [mut queue, fetch, copy_out] = [(); 3].map(|()| storage.queue());
        let config = Config::new().layout(layout).budget(budget).spill(cap);
        let mut manager = Manager::new(storage, config)?;
        if rng.one_in(2) {
            manager = manager.with_spill_queues(fetch, copy_out)?;
        }
        if rng.one_in(4) {
            // It leaves a page that is larger than the host could take.
            manager.reserve_moving(budget / 2 + rng.below(budget / 4), &mut queue)?;
        }
        Ok(Self { manager, queue, rng, budget, sizes, live: Vec::new() })
    }

    fn load(&mut self, mut refusals: u64) -> Result<(), Error> {
        while refusals > 0 {
            let size = self.sizes.start + self.rng.below(self.sizes.end - self.sizes.start);
            match self.manager.reserve_moving(size, &mut self.queue) {
                Ok(handle) => {
                    self.live.push((self.manager.resolve(&handle).map(|_| handle)?, size))
                }
                Err(Error::Full(_)) => refusals -= 1,
                Err(other) => return Err(other),
            }
        }
        Ok(())
    }

    /// One operation on up to `most` operands, as far as they fit the budget less the layout's reserve.
    fn operate(&mut self, most: u64) -> Result<(), Error> {
        let (mut operands, mut room) = (Vec::new(), self.budget - self.budget / 25 - 8 * MIB);
        for _ in 0..=self.rng.below(most) {
            let (handle, size) = &self.live[self.rng.index(self.live.len())];
            if let Some(left) = room.checked_sub(size.next_multiple_of(256)) {
                let access = self.rng.pick(&[Access::Read, Access::Write, Access::Overwrite]);
                operands.push((handle, access));
                room = left;
            }
        }
        let _resident = self.manager.prepare(&operands, &[], &mut self.queue, || Ok(()))?;
        if !self.rng.one_in(8) {
            self.manager.resolve_all(&operands)?;
        }
        Ok(())
    }
}

fn run(layout: Layout, fraction: u64, seed: u64) -> Result<(), Error> {
    let mut crowd = Crowd::new(layout, fraction, seed)?;
    let most = crowd.rng.pick(&[1, 2, 3, 2 * fraction]);
    let (churns, sleeps) = (crowd.rng.one_in(2), crowd.rng.one_in(3));
    crowd.load(8)?;
    for step in 0..200 {
        if churns && step % 3 == 0 && crowd.live.len() > 1 {
            crowd.live.swap_remove(crowd.rng.index(crowd.live.len()));
            crowd.load(1)?;
        }
        if sleeps && step % 40 == 0 {
            let slept = crowd.manager.sleep(&mut crowd.queue);
            assert!(matches!(slept, Ok(_) | Err(Error::Full(_))), "{slept:?}");
        }
        crowd.operate(most)?;
    }
    crowd.manager.check_invariants();
    let report = crowd.manager.report();
    assert!(Some(report.peak_host_bytes) <= report.host_cap);
    Ok(())
}

/// `RESTOW_SEEDS` sets the runs for each layout and size.
#[test]
fn an_operation_that_fits_the_budget_is_never_refused() {
    let seeds = std::env::var("RESTOW_SEEDS").map_or(12, |count| count.parse().unwrap());
    let mut refused = Vec::new();
    for layout in [Layout::Compact, Layout::Arena] {
        for fraction in [2, 3, 5, 8, 12, 20, 40, 120] {
            for seed in 0..seeds {
                let error = run(layout, fraction, seed).err();
                refused
                    .extend(error.map(|it| format!("{layout}, 1/{fraction}, seed {seed}: {it}")));
            }
        }
    }
    assert!(refused.is_empty(), "{} runs:\n{}", refused.len(), refused.join("\n"));
}
