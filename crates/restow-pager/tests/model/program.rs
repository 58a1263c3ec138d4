//! A program on the mock device, which drives a pager as its owner would.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use restow_pager::{AllocationId, Contents, Launch, Pager, Purpose, Stay, Tag};
use restow_storage::StorageError;
use restow_storage::paging::FrameSide;

use crate::back_end::{BackEnd, Intruder};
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

fn tag_of(name: usize) -> Tag {
    Tag(name as u32 % 2)
}

/// A call that some thread of the program is in.
struct Call {
    launch: Launch,
    operands: Vec<usize>,
    kind: Use,
    is_ready: bool,
}

pub(crate) struct Program {
    pub(crate) pager: Rc<Pager<BackEnd>>,
    intruder: Intruder,
    device: Rc<RefCell<Device>>,
    pub(crate) rng: Rng,
    pub(crate) live: BTreeMap<usize, AllocationId>,
    /// The allocations that the policy may not evict, and those of them that may not sleep either.
    kept: Vec<usize>,
    pinned: Vec<usize>,
    calls: Vec<Call>,
    pub(crate) most_slabs: usize,
    /// How many calls were refused because the host was full, and how many planned failures were reported.
    pub(crate) refusals: usize,
    pub(crate) failures: usize,
}

impl Program {
    /// Gives a pager a device, which may have allocations already. With no limit, it is not started.
    pub(crate) fn new(device: Device, limit: Option<u64>) -> Self {
        let (device, intruder) = (Rc::new(RefCell::new(device)), Intruder::default());
        let pager = Pager::new(BackEnd(device.clone(), intruder.clone()));
        pager.allow_packing(false);
        let mut new = Self::on(Rc::new(pager), device, intruder);
        let names: Vec<_> = new.device().allocations.keys().copied().collect();
        names.into_iter().for_each(|name| new.add(name));
        limit.into_iter().for_each(|limit| new.set_limit(limit));
        new
    }

    fn on(pager: Rc<Pager<BackEnd>>, device: Rc<RefCell<Device>>, intruder: Intruder) -> Self {
        let (rng, most_slabs) = (device.borrow_mut().rng.fork(), usize::MAX);
        let (live, kept, pinned, calls, refusals, failures) = Default::default();
        Self {
            pager,
            intruder,
            device,
            rng,
            live,
            kept,
            pinned,
            calls,
            most_slabs,
            refusals,
            failures,
        }
    }

    pub(crate) fn device(&self) -> RefMut<'_, Device> {
        self.device.borrow_mut()
    }

    pub(crate) fn set_limit(&mut self, limit: u64) {
        if self.pager.is_started() {
            self.pager.set_limit(limit);
        } else {
            self.rest();
            self.pager.start(limit);
        }
        self.device().limit = limit;
    }

    pub(crate) fn add(&mut self, name: usize) {
        let addresses = self.device().allocations[&name].addresses.clone();
        let id = self.pager.add(addresses.clone(), Some(tag_of(name)));
        let found = self.pager.begin_finding(Purpose::Mapping, |all, _| {
            assert_eq!(all.at(addresses.end - 1), Some(id));
            Vec::new()
        });
        assert!(found.is_none());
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
        self.pinned.retain(|&it| it != name);
        self.calls.iter_mut().for_each(|call| call.operands.retain(|&it| it != name));
    }

    pub(crate) fn begin(&mut self, operands: &[usize], kind: Use) {
        let ids: Vec<_> = operands.iter().map(|name| self.live[name]).collect();
        if kind == Use::Keep {
            ids.iter().for_each(|&id| self.pager.keep(id, Stay::Always));
            self.pinned.extend(operands);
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
                return self.pager.finish(call.launch, || None);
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
            return self.pager.finish(launch, || None);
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
        // A pager that is not started need not be told of work.
        let is_told = self.pager.is_started();
        self.pager.finish(launch, || is_told.then_some((stream as u64, event)));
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
                let is_device_full = !self.pager.is_started() && self.device().capacity < u64::MAX;
                let is_host_full = is_capped && self.pager.is_host_full();
                assert!(is_host_full || is_device_full, "a refusal had no reason");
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

    /// Puts the allocations with a tag to sleep, and checks that only the others have memory then.
    pub(crate) fn sleep(&mut self, tag: Option<Tag>, contents: Contents) {
        self.rest();
        let sleeps =
            |it: &usize| tag.is_none_or(|tag| tag == tag_of(*it)) && !self.pinned.contains(it);
        let (asleep, awake): (Vec<_>, Vec<_>) = self.live.keys().copied().partition(sleeps);
        if contents == Contents::Discard {
            asleep.iter().for_each(|&name| self.device().discard(name));
        }
        assert!(self.pager.sleep(tag, contents, self.pager.frees()));
        self.wait("sleep", |it| {
            it.advance();
            !it.pager.is_leaving() || it.pager.is_host_full()
        });
        self.trim();
        let is_empty = self.device().bytes_on(FrameSide::Device) == 0;
        assert!(is_empty || !awake.is_empty() || self.pager.is_host_full(), "{:?}", self.pager);
    }

    pub(crate) fn wake(&mut self, tag: Option<Tag>) {
        let launch = self.pager.wake(tag);
        self.calls.push(Call { launch, operands: Vec::new(), kind: Use::Keep, is_ready: false });
    }

    /// Runs `body` while a second thread takes a `step` during some calls of the back end, and then ends
    /// that thread's calls and takes over its allocations.
    pub(crate) fn beside_another_thread(&mut self, step: fn(&mut Self), body: impl Fn(&mut Self)) {
        let mut other = Self::on(self.pager.clone(), self.device.clone(), self.intruder.clone());
        other.most_slabs = self.most_slabs;
        let other = Rc::new(RefCell::new(other));
        let intruder = other.clone();
        self.intruder.replace(Some(Box::new(move || {
            let mut other = intruder.borrow_mut();
            if other.rng.u32(..4) == 0 {
                step(&mut other);
            }
        })));
        body(self);
        self.intruder.take();
        let other = &mut *other.borrow_mut();
        self.live.append(&mut other.live);
        self.kept.append(&mut other.kept);
        self.calls.append(&mut other.calls);
        self.failures += other.failures;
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
        (self.most_slabs, self.device().capacity) = (usize::MAX, u64::MAX);
        self.end_calls();
        for name in self.live.keys().copied().collect::<Vec<_>>() {
            self.run(&[name], Use::Read);
            self.free(name);
        }
        self.sleep(None, Contents::Keep);
        let figures = self.pager.figures();
        assert_eq!((figures.on_device, figures.on_host, figures.live), (0, 0, 0));
        let device = self.device();
        assert!(device.memories.is_empty() && device.slabs.is_empty(), "memory has leaked");
        device.counts
    }
}
