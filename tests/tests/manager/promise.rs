//! The promise: with nothing pinned, `reserve_moving` succeeds whenever the aligned live bytes, the
//! request and 8 MiB fit the budget. Here the device is scaled down, and its reserve with it, so
//! that every byte can be checked.

use restow::storage::faults::{Fault, Faults, FaultyQueue, FaultyStorage};
use restow::storage::reorder::{Options, Order, ReorderDevice, ReorderQueue, ReorderStorage};
use restow::storage::sim::SimStorage;
use restow::storage::{ArenaLimits, StorageError};
use restow::{Asleep, Config, Error, Handle, Layout, Lifetime, Manager, PassLimits, Request};
use restow_tests::{Journal, Rng};

use crate::rig::{KIB, MIB, own_bytes};

/// The device's smallest page. The reserve is four of them, as 8 MiB is of the usual 2 MiB.
const PAGE: u64 = 2 * KIB;
const RESERVE: u64 = 4 * PAGE;

struct Case {
    manager: Manager<FaultyStorage<ReorderStorage>>,
    queue: FaultyQueue<ReorderStorage, ReorderQueue>,
    device: ReorderDevice,
    faults: Faults,
    journal: Journal,
    /// Each with its padded size.
    live: Vec<(Handle, u64)>,
    rng: Rng,
    budget: u64,
    largest: u64,
    alignment: u64,
    /// Whether the layout may need several arenas.
    is_split: bool,
}

impl Case {
    fn new(seed: u64, layout: Layout) -> Self {
        let mut rng = Rng::new(seed);
        let budget = (48 * KIB) << rng.below(5) | rng.below(4096);
        let (alignment, like_wgpu) = (rng.pick(&[16, 64, 256]), rng.one_in(3));
        let (largest_page, arena) = (rng.pick(&[32 * KIB, MIB]), rng.pick(&[64 * KIB, 1 << 40]));
        let options = Options::new().order(Order::Seeded(seed)).limits(|limits| {
            (limits.alignment, limits.min_page_size, limits.max_page_size) =
                (alignment, PAGE, largest_page);
            limits.arena = Some(ArenaLimits::new(256, arena));
            (limits.copies_within_page, limits.plain_readback) = (!like_wgpu, !like_wgpu);
        });
        let (storage, faults) = (ReorderStorage::with_options(options), Faults::new());
        let (device, queue) = (storage.device(), faults.queue(storage.queue()));
        let lost = device.clone();
        faults.on_loss(move || lost.lose());
        let config = Config::new().layout(layout).budget(budget).park(layout == Layout::Compact);
        let manager = Manager::new(faults.storage(storage), config).unwrap();
        let is_split = layout == Layout::Arena && arena < budget;
        let largest = if layout == Layout::Arena { arena.min(budget) } else { largest_page };
        let (journal, live) = (Journal::of(&manager), Vec::new());
        Self {
            manager,
            queue,
            device,
            faults,
            journal,
            live,
            rng,
            budget,
            largest,
            alignment,
            is_split,
        }
    }

    /// What the promise has room for.
    fn room(&self) -> u64 {
        let arenas = if self.is_split { self.manager.report().pools[0].pages + 1 } else { 1 };
        let live: u64 = self.live.iter().map(|(_, padded)| padded).sum();
        self.budget.saturating_sub(live + arenas * RESERVE) / self.alignment * self.alignment
    }

    /// Frees some allocations, and picks a request that fits.
    fn next_request(&mut self) -> Request<'static> {
        while !self.live.is_empty() && (self.room() == 0 || self.rng.one_in(3)) {
            self.live.swap_remove(self.rng.index(self.live.len()));
        }
        let most = self.room().min(self.largest);
        let size = if self.rng.one_in(4) { most } else { self.rng.size(most) };
        Request::new(size).lifetime(self.rng.pick(&[
            Lifetime::Transient,
            Lifetime::Transient,
            Lifetime::Persistent,
        ]))
    }

    fn fill(&mut self, handle: Handle) {
        let size = self.manager.size(&handle).unwrap();
        self.manager.write(&handle, 0, &own_bytes(&handle, size), &mut self.queue).unwrap();
        self.live.push((handle, size.next_multiple_of(self.alignment)));
    }

    fn step(&mut self) {
        let request = self.next_request();
        let handle = self.manager.reserve_moving(request, &mut self.queue);
        self.fill(handle.unwrap_or_else(|error| panic!("{error}\n{}", self.manager.report())));
        if self.rng.one_in(20) {
            let limits = PassLimits::bytes(self.rng.size(self.budget));
            self.manager.cleanup_pass(limits, &mut self.queue).unwrap();
        }
    }

    fn assert_intact(&mut self) {
        for (handle, _) in &self.live {
            let mut bytes = vec![0; self.manager.size(handle).unwrap() as usize];
            self.manager.read(handle, 0, &mut bytes, &mut self.queue).unwrap();
            assert!(bytes == own_bytes(handle, bytes.len() as u64), "{handle:?} has lost bytes");
        }
        self.manager.check_invariants();
        self.journal.assert_valid();
        self.device.assert_clean();
    }

    fn spilled(&self) -> u64 {
        self.manager.report().spilled_bytes
    }
}

/// Returns how many of the cases parked.
fn keep_the_promise(layout: Layout) -> usize {
    let parked = (0..300).filter(|&seed| {
        println!("seed {seed}");
        let mut case = Case::new(seed, layout);
        for step in 0..120 {
            case.step();
            assert_eq!(case.manager.report().parked_bytes, 0);
            if step % 30 == 29 {
                case.assert_intact();
            }
        }
        case.spilled() > 0
    });
    parked.count()
}

#[test]
fn whole_pages_place_whatever_fits_by_parking() {
    let parked = keep_the_promise(Layout::Compact);
    assert!(parked >= 80, "{parked}");
}

#[test]
fn arenas_place_whatever_fits_without_parking() {
    assert_eq!(keep_the_promise(Layout::Arena), 0);
}

/// A case just before its first request that parks, with that request and its count of calls.
fn about_to_park(seed: u64) -> Option<(impl Fn() -> (Case, Request<'static>), u64)> {
    let after = move |steps| {
        let mut case = Case::new(seed, Layout::Compact);
        (0..steps).for_each(|_| case.step());
        let request = case.next_request();
        (case, request)
    };
    let mut case = Case::new(seed, Layout::Compact);
    let steps = (0..60).find(|_| (case.step(), case.spilled() > 0).1)?;
    let (mut case, request) = after(steps);
    let before = case.faults.calls();
    case.manager.reserve_moving(request, &mut case.queue).unwrap();
    Some((move || after(steps), case.faults.calls() - before))
}

#[test]
fn any_call_may_fail_while_allocations_are_parked() {
    let mut left_parked = 0;
    for (make, calls) in (0..12).filter_map(about_to_park) {
        let errors =
            [StorageError::OutOfMemory, StorageError::TimedOut, StorageError::Driver("no".into())];
        let faults = errors.map(|error| [Fault::once(error.clone()), Fault::for_good(error)]);
        for (fault, call) in
            faults.iter().flatten().flat_map(|it| (0..calls).map(move |call| (it, call)))
        {
            let (mut case, request) = make();
            case.faults.inject(fault.clone().after(call));
            let outcome = case.manager.reserve_moving(request, &mut case.queue);
            case.faults.heal();
            let parked = case
                .live
                .iter()
                .filter(|(it, _)| case.manager.resolve(it).err() == Some(Error::Parked));
            let parked: Vec<Handle> = parked.map(|(handle, _)| handle.clone()).collect();
            assert_eq!(parked.is_empty(), case.manager.report().parked_bytes == 0);
            left_parked += usize::from(!parked.is_empty());

            // What is parked can be written, read and freed, but has no address to keep.
            for handle in &parked {
                assert_eq!(case.manager.bind(handle).err(), Some(Error::Parked));
                case.manager.write(handle, 0, &own_bytes(handle, 1), &mut case.queue).unwrap();
            }
            case.live.retain(|(it, _)| parked.len() < 2 || it.id() != parked[0].id());
            drop((outcome, parked));
            case.assert_intact();

            case.manager.reserve_moving(request, &mut case.queue).unwrap();
            assert_eq!(case.manager.report().parked_bytes, 0, "{fault:?} at call {call}");
            case.assert_intact();
            case.live.clear();
            case.manager.cleanup(&mut case.queue).unwrap();
            assert_eq!(case.device.probe().usage().held_bytes, 0, "{fault:?} at call {call}");
        }
    }
    assert!(left_parked >= 30, "{left_parked}");
}

#[test]
fn what_a_failed_trade_left_parked_stays_away_during_a_sleep() {
    let mut left_parked = 0;
    for (make, calls) in (0..4).filter_map(about_to_park) {
        for call in 0..calls {
            let (mut case, request) = make();
            case.faults.inject(Fault::for_good(StorageError::OutOfMemory).after(call));
            drop(case.manager.reserve_moving(request, &mut case.queue));
            case.faults.heal();
            left_parked += usize::from(case.manager.report().parked_bytes > 0);
            assert_eq!(case.manager.sleep(&mut case.queue), Ok(Asleep::default()), "call {call}");
            case.assert_intact();
        }
    }
    assert!(left_parked > 0);
}

#[test]
fn a_device_that_is_lost_while_allocations_are_parked_says_so() {
    let (make, calls) = (0..).find_map(about_to_park).unwrap();
    for call in 0..calls {
        let (mut case, request) = make();
        case.faults.inject(Fault::once(StorageError::DeviceLost).after(call));
        let outcome =
            case.manager.reserve_moving(request, &mut case.queue).and_then(|_| case.manager.poll());
        assert_eq!(outcome, Err(Error::DeviceLost), "call {call}");
        case.manager.shutdown().unwrap();
        assert_eq!(case.device.probe().usage().held_bytes, 0);
    }
}

fn simulated(
    storage: SimStorage,
    config: Config,
) -> impl FnMut(Request<'_>) -> Result<Handle, Error> {
    let mut queue = storage.queue();
    let manager = Manager::new(storage, config).unwrap();
    move |request| manager.reserve_moving(request, &mut queue)
}

#[test]
fn nothing_is_parked_unless_that_was_asked_for() {
    for park in [false, true] {
        let mut reserve = simulated(SimStorage::new(), Config::new().budget(420 * MIB).park(park));
        drop(reserve(Request::new(381 * MIB)).unwrap());
        let _stuck = reserve(Request::new(206 * MIB)).unwrap();
        assert_eq!(reserve(Request::new(196 * MIB)).is_ok(), park);
    }
}

#[test]
fn with_pins_the_promise_holds_for_the_budget_less_their_pages() {
    let storage = SimStorage::new();
    let mut queue = storage.queue();
    let manager = Manager::new(storage, Config::new().budget(520 * MIB).park(true)).unwrap();
    let mut reserve = |size| manager.reserve_moving(size * MIB, &mut queue).unwrap();
    let pinned = reserve(100);
    let (_binding, at) = (manager.bind(&pinned).unwrap(), manager.location(&pinned));
    drop(reserve(381));
    let _others = [reserve(206), reserve(196)];
    assert_eq!((manager.location(&pinned), manager.report().spilled_bytes), (at, 206 * MIB));
}

#[test]
fn the_drivers_estimate_is_passed_only_under_a_budget_or_in_a_span() {
    for &layout in Layout::ALL {
        for lifetime in [Lifetime::Transient, Lifetime::Dedicated] {
            for budget in [None, Some(u64::MAX)] {
                // It says that it has 64 MiB, and gives more.
                let storage = crate::rig::Understating::new(64 * MIB);
                let config = budget.into_iter().fold(Config::new().layout(layout), Config::budget);
                let manager = Manager::new(storage, config).unwrap();
                let outcome = manager.reserve(Request::new(100 * MIB).lifetime(lifetime));
                let is_in_span = (layout, lifetime) == (Layout::Stable, Lifetime::Transient);
                assert_eq!(
                    outcome.is_ok(),
                    budget.is_some() || is_in_span,
                    "{layout}, {lifetime:?}"
                );
            }
        }
    }
}
