//! A program on the mock device, which drives a pager as its owner would.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use restow_pager::{AllocationId, Launch, Pager, Purpose};
use restow_storage::StorageError;
use restow_storage::paging::FrameSide;

use crate::back_end::BackEnd;
use crate::device::{BLOCK, Counts, Device, FIRST_PROGRAM_STREAM, Job, STREAMS};

/// A wait of more rounds than this is a hang. At least one queued job runs in each round.
const MOST_ROUNDS: usize = 2000;
const SLAB: u64 = 12 * BLOCK;

/// What a launch does with its operands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Read,
    Fill,
    /// Overwrites a random part of some of them.
    Scribble,
    /// Only maps them, and relies on them to stay for good.
    Keep,
}

/// A call that some thread of the program is in.
struct Call {
    launch: Launch,
    operands: Vec<usize>,
    kind: Use,
    is_ready: bool,
}

pub(crate) struct Program {
    pub(crate) pager: Pager<BackEnd>,
    device: Rc<RefCell<Device>>,
    pub(crate) rng: Rng,
    pub(crate) live: BTreeMap<usize, AllocationId>,
    /// The allocations that the pager may never evict.
    kept: Vec<usize>,
    calls: Vec<Call>,
    pub(crate) most_slabs: usize,
    /// How many calls were refused because the host was full, and how many planned failures were reported.
    pub(crate) refusals: usize,
    pub(crate) failures: usize,
}

impl Program {
    /// Starts to page a device, which may have allocations already.
    pub(crate) fn new(mut device: Device, limit: u64) -> Self {
        let (rng, device) = (device.rng.fork(), Rc::new(RefCell::new(device)));
        let pager = Pager::new(BackEnd(device.clone()));
        let (live, kept, calls, refusals, failures) = Default::default();
        let most_slabs = usize::MAX;
        let mut new =
            Self { pager, device, rng, live, kept, calls, most_slabs, refusals, failures };
        let names: Vec<_> = new.device().allocations.keys().copied().collect();
        names.into_iter().for_each(|name| new.add(name));
        new.set_limit(limit);
        new.pager.start();
        new
    }

    pub(crate) fn device(&self) -> RefMut<'_, Device> {
        self.device.borrow_mut()
    }

    pub(crate) fn set_limit(&mut self, limit: u64) {
        self.device().limit = limit;
        self.pager.set_limit(limit);
    }

    pub(crate) fn add(&mut self, name: usize) {
        let addresses = self.device().allocations[&name].addresses.clone();
        let id = self.pager.add(addresses.clone());
        assert_eq!(self.pager.allocation_at(addresses.end - 1), Some(id));
        self.kept.extend((addresses.end - addresses.start <= 1 << 20).then_some(name));
        self.live.insert(name, id);
    }

    /// Makes an allocation that shares no new piece, and fills it.
    pub(crate) fn filled(&mut self, size: u64) -> usize {
        let name = self.device().allocate(size, false);
        self.add(name);
        self.run(&[name], Use::Fill);
        name
    }

    /// Calls that name the allocation go on, as they do with a stale pointer that they will not follow.
    pub(crate) fn free(&mut self, name: usize) {
        self.pager.remove(self.live.remove(&name).unwrap());
        self.device().allocations.get_mut(&name).unwrap().is_freed = true;
        self.kept.retain(|&it| it != name);
        self.calls.iter_mut().for_each(|call| call.operands.retain(|&it| it != name));
    }

    pub(crate) fn begin(&mut self, operands: &[usize], kind: Use) {
        let ids: Vec<_> = operands.iter().map(|name| self.live[name]).collect();
        if kind == Use::Keep {
            ids.iter().for_each(|&id| self.pager.keep(id));
            self.kept.extend(operands);
        }
        let purpose = if kind == Use::Keep { Purpose::Mapping } else { Purpose::Work };
        let launch = self.pager.begin(ids, purpose);
        self.calls.push(Call { launch, operands: operands.to_vec(), kind, is_ready: false });
    }

    pub(crate) fn run(&mut self, operands: &[usize], kind: Use) {
        self.begin(operands, kind);
        self.end_calls();
    }

    pub(crate) fn open_calls(&self) -> usize {
        self.calls.len()
    }

    /// Lets a random open call take its next step: wait a little longer, or launch its kernel.
    pub(crate) fn step_a_call(&mut self) {
        let Some(index) = self.rng.choice(0..self.calls.len()) else { return };
        let mut call = self.calls.swap_remove(index);
        if call.is_ready {
            return self.launch(call);
        }
        match self.pager.is_ready(&mut call.launch) {
            Ok(true) => {
                call.is_ready = true;
                self.change_promises(&call.operands, 1);
            }
            Ok(false) if self.advance() => {}
            Ok(false) => {
                self.refusals += 1;
                return self.pager.finish(call.launch, None);
            }
            Err(error) => self.note_failure(&error),
        }
        self.calls.push(call);
    }

    fn change_promises(&mut self, names: &[usize], change: i32) {
        for name in names {
            let mut device = self.device();
            let promises = &mut device.allocations.get_mut(name).unwrap().promises;
            *promises = promises.strict_add_signed(change);
        }
    }

    fn launch(&mut self, Call { launch, operands, kind, .. }: Call) {
        if kind == Use::Keep {
            return self.pager.finish(launch, None);
        }
        self.change_promises(&operands, -1);
        let mut device = self.device.borrow_mut();
        let with_written = |name| {
            let words = device.words_in(name);
            let start = self.rng.usize(..words);
            match kind {
                Use::Fill => (name, 0..words),
                Use::Scribble if self.rng.bool() => (name, start..start + self.rng.usize(1..200)),
                _ => (name, 0..0),
            }
        };
        let kernel = Job::Kernel(operands.into_iter().map(with_written).collect());
        let stream = self.rng.usize(FIRST_PROGRAM_STREAM..STREAMS);
        let event = device.queue(stream, kernel);
        drop(device);
        self.pager.finish(launch, Some((stream as u64, event)));
    }

    /// Advances the pager, and now and then pins the host memory that it wants. False if the host is full.
    pub(crate) fn advance(&mut self) -> bool {
        let is_capped = self.device().slabs.len() >= self.most_slabs;
        self.pager.set_host_capped(is_capped);
        if !is_capped && self.pager.host_bytes_wanted(0) > 0 && self.rng.bool() {
            let slab = self.device().pin_slab(SLAB);
            // SAFETY: the slab is aligned, and lives until the pager has given it up.
            unsafe { self.pager.add_host_slab(&slab) };
        }
        match self.pager.advance() {
            Err(StorageError::OutOfMemory) => {
                assert!(is_capped && self.pager.is_host_full(), "a refusal had no reason");
                return false;
            }
            Err(error) => self.note_failure(&error),
            Ok(()) => {}
        }
        true
    }

    fn note_failure(&mut self, error: &StorageError) {
        assert!(matches!(error, StorageError::Driver(_)), "{error}");
        self.failures += 1;
    }

    /// Repeats `round` while the device runs, until it returns true.
    fn wait(&mut self, what: &str, mut round: impl FnMut(&mut Self) -> bool) {
        let is_done = (0..MOST_ROUNDS).any(|_| {
            self.device().let_time_pass();
            round(self) || {
                self.device().run_a_job();
                false
            }
        });
        assert!(is_done, "the wait for {what} hangs: {:?}", self.pager);
    }

    pub(crate) fn end_calls(&mut self) {
        self.wait("launches", |it| {
            it.step_a_call();
            it.calls.is_empty()
        });
    }

    /// Ends all calls and queued work, and advances the pager for as long as it says that it is busy.
    pub(crate) fn rest(&mut self) {
        self.end_calls();
        while self.device().run_a_job() {}
        self.wait("rest", |it| {
            let failures = it.failures;
            it.advance();
            it.failures == failures && !it.pager.is_busy()
        });
    }

    /// Waits for the limit to be met. Only pieces of kept allocations, or a full host, can prevent that.
    pub(crate) fn meet_limit(&mut self) {
        self.end_calls();
        let mut has_room = true;
        self.wait("the limit", |it| {
            it.pager.has_met_limit() || {
                has_room = it.advance();
                !has_room
            }
        });
        let device = self.device();
        let kept = self.kept.iter().map(|name| &device.allocations[name].addresses);
        let places = kept.flat_map(|addresses| device.places_behind(addresses));
        let kept_bytes: u64 = places.map(|it| device.places[&it].piece.size).sum();
        assert!(!has_room || device.bytes_on(FrameSide::Device) <= device.limit.max(kept_bytes));
    }

    /// Gives back idle device memory and unused slabs.
    pub(crate) fn trim(&mut self) {
        while let Err(error) = self.pager.trim() {
            self.note_failure(&error);
        }
        self.device.borrow_mut().slabs.retain(|slab| !self.pager.remove_host_slab(&slab.addresses));
    }

    /// Checks every word, frees everything, and checks that no memory is left.
    pub(crate) fn end(&mut self) -> Counts {
        self.most_slabs = usize::MAX;
        self.end_calls();
        for name in self.live.keys().copied().collect::<Vec<_>>() {
            self.run(&[name], Use::Read);
            self.free(name);
        }
        self.rest();
        self.trim();
        let figures = self.pager.figures();
        assert_eq!((figures.on_device, figures.on_host, figures.live), (0, 0, 0));
        let device = self.device();
        assert!(device.memories.is_empty() && device.slabs.is_empty(), "memory has leaked");
        device.counts
    }
}
