//! The device and the configuration that a model runs on. Pages are a few KiB, so that a short run
//! is fast and moves a great deal.

use restow::storage::faults::FaultyStorage;
use restow::storage::reorder::{Options, Order, ReorderStorage};
use restow::storage::{ArenaLimits, Limits};
use restow::{Config, Layout};

use crate::Rng;

pub(super) type Device = FaultyStorage<ReorderStorage>;

const KIB: u64 = 1 << 10;

/// A device and a configuration.
#[derive(Clone, Debug)]
pub struct Setup {
    /// The layout.
    pub layout: Layout,
    /// The budget at first.
    pub budget: Option<u64>,
    /// The device's limits.
    pub limits: Limits,
    /// Whether pages are backed lazily.
    pub lazy: bool,
    /// Whether freed memory is poisoned.
    pub poison: bool,
    /// Whether allocations may be parked.
    pub park: bool,
    /// The host memory for spilling, and whether that has queues of its own.
    pub spill: Option<u64>,
    pub(super) has_spill_queues: bool,
    pub(super) holds_floats: bool,
    pub(super) staging_cap: u64,
    pub(super) largest_request: u64,
    pub(super) most_live: usize,
    order: Order,
    steps_per_poll: u32,
    non_coherent: bool,
    one_heap: bool,
    headroom: bool,
}

impl Setup {
    /// The setup of this seed. Five seeds in a row have the five layouts.
    pub fn new(seed: u64) -> Self {
        let rng = &mut Rng::new(seed);
        let layout = Layout::ALL[seed as usize % Layout::ALL.len()];
        let mut limits = Limits::new(rng.pick(&[16, 64, 256]), rng.pick(&[8, 16, 64]) * KIB);
        limits.min_page_size = rng.pick(&[1, 2, 4]) * KIB;
        limits.arena = Some(ArenaLimits::new(rng.pick(&[256, KIB]), rng.pick(&[32, 4096]) * KIB));
        limits.span = limits.arena;
        limits.max_binding_size = KIB;
        limits.maps_device_memory = !rng.one_in(3);
        if rng.one_in(3) {
            // As wgpu has it.
            (limits.copies_within_page, limits.copy_alignment) = (false, 4);
        }
        limits.plain_readback = limits.copies_within_page;
        let mut setup = Self {
            layout,
            budget: None,
            limits,
            lazy: rng.one_in(5) && layout != Layout::Stable,
            poison: rng.one_in(6),
            park: seed % 8 < 4,
            spill: None,
            has_spill_queues: false,
            holds_floats: false,
            staging_cap: rng.pick(&[8, 256, 4096]) * KIB,
            largest_request: rng.pick(&[2, 8, 12]) * KIB,
            most_live: rng.pick(&[12, 40, 80]),
            order: if rng.one_in(2) { Order::NewestFirst } else { Order::Seeded(seed) },
            steps_per_poll: rng.pick(&[0, 0, 1]),
            non_coherent: rng.one_in(2),
            one_heap: rng.one_in(2),
            headroom: rng.one_in(2),
        };
        setup.budget = setup.some_budget(rng);
        setup.limits.capacity = setup.some_budget(rng).filter(|_| rng.one_in(4)).map(|cap| 2 * cap);
        if rng.one_in(6) {
            setup.limits.max_driver_allocations = 24;
        }
        setup
    }

    /// The setup of this seed for spilling, in the compact layout or the arena.
    pub fn spilling(seed: u64) -> Self {
        let rng = &mut Rng::new(!seed);
        let mut setup = Self::new(seed);
        (setup.layout, setup.park) = ([Layout::Compact, Layout::Arena][seed as usize % 2], true);
        setup.spill = Some(if rng.one_in(4) { rng.below(64 * KIB) } else { u64::MAX });
        setup.has_spill_queues = !rng.one_in(3);
        setup.budget = setup.some_budget(rng);
        setup
    }

    /// The setup of this seed for bytes that pack. One in four only packs to sleep, in any layout.
    pub fn packing(seed: u64) -> Self {
        let rng = &mut Rng::new(seed.rotate_left(32));
        let mut setup = if seed % 8 < 6 { Self::spilling(seed) } else { Self::new(seed) };
        (setup.limits.copies_within_page, setup.limits.plain_readback) = (true, true);
        (setup.limits.max_page_size, setup.largest_request) = (64 * KIB, rng.pick(&[12, 32]) * KIB);
        // Under a cap, packing ends once the live bytes come near it.
        setup.spill = setup.spill.map(|cap| cap.saturating_mul(4));
        (setup.budget, setup.holds_floats) = (setup.some_budget(rng), true);
        setup
    }

    /// The same, on a device that never runs out.
    #[must_use]
    pub fn roomy(mut self) -> Self {
        (self.limits.capacity, self.limits.max_driver_allocations) = (None, u64::MAX);
        self
    }

    /// No budget, or one near what the live allocations come to.
    pub(super) fn some_budget(&self, rng: &mut Rng) -> Option<u64> {
        let each = match self.layout {
            Layout::Exclusive => self.limits.max_page_size / 2,
            _ => self.largest_request / 8,
        };
        let usual = self.most_live as u64 * each;
        if self.spill.is_some() {
            return (!rng.one_in(12)).then(|| self.largest_request + rng.below(usual / 3));
        }
        (!rng.one_in(3)).then(|| usual / 2 + rng.below(usual * 2))
    }

    pub(super) fn is_cramped(&self) -> bool {
        self.limits.capacity.is_some() || self.limits.max_driver_allocations < u64::MAX
    }

    pub(super) fn options(&self) -> Options {
        let options = Options::new().limits(|limits| *limits = self.limits.clone());
        let options = options.order(self.order).steps_per_poll(self.steps_per_poll);
        let options = if self.non_coherent { options.non_coherent() } else { options };
        let options = if self.one_heap { options.one_heap() } else { options };
        if self.headroom { options.headroom() } else { options }
    }

    pub(super) fn config(&self) -> Config {
        let config = Config::new().layout(self.layout).staging_cap(self.staging_cap);
        let config = self.spill.into_iter().fold(config, Config::spill);
        self.budget
            .into_iter()
            .fold(config, Config::budget)
            .lazy(self.lazy)
            .poison(self.poison)
            .park(self.park)
    }
}
