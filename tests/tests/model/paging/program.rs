//! A program on the reordering device, which drives a pager as its owner would.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use restow::storage::StorageError;
use restow::storage::paging::Paging;
use restow::storage::reorder::{PagingCall, ReorderPaging};
use restow_pager::{AllocationId, Contents, Launch, Pager, Purpose, Stay, Tag};

use super::memory::{BLOCK, Counts, Memory};

/// A wait of more rounds than this is a hang. At least one queued job runs in each round.
const MOST_ROUNDS: usize = 2000;
const SLAB: u64 = 12 * BLOCK;

type Hook = Box<dyn Fn(PagingCall) -> Result<(), StorageError>>;
type BackEnd = ReorderPaging<Hook>;
/// What another thread of the program does while the pager is in a call.
type Intruder = Rc<RefCell<Option<Box<dyn FnMut()>>>>;

/// What a launch does with its operands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    Read,
    Fill,
    /// Overwrites a random part of some of them.
    Scribble,
    /// Reads them, and relies on them to stay for good.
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

pub(super) struct Program {
    pub(super) pager: Rc<Pager<BackEnd>>,
    intruder: Intruder,
    memory: Rc<RefCell<Memory>>,
    pub(super) rng: Rng,
    pub(super) live: BTreeMap<usize, AllocationId>,
    /// The allocations that the policy may not evict, and those of them that may not sleep either.
    kept: Vec<usize>,
    pinned: Vec<usize>,
    calls: Vec<Call>,
    pub(super) most_slabs: usize,
    /// How many calls were refused because the host was full, and how many planned failures were reported.
    pub(super) refusals: usize,
    pub(super) failures: usize,
}

impl Program {
    /// Gives a pager a device, which may have allocations already. With no limit, it is not started.
    pub(super) fn new(memory: Memory, limit: Option<u64>) -> Self {
        let (device, eighths) = (memory.device.clone(), memory.packed_eighths.clone());
        let (memory, intruder) = (Rc::new(RefCell::new(memory)), Intruder::default());
        let (answering, intruding) = (memory.clone(), intruder.clone());
        let hook: Hook = Box::new(move |call| {
            if call != PagingCall::Attach
                && let Ok(Some(intrude)) = intruding.try_borrow_mut().as_deref_mut()
            {
                intrude();
            }
            answering.borrow_mut().answer(call)
        });
        let pager = Pager::new(device.paging(hook).packing_to(eighths));
        pager.allow_packing(false);
        let mut new = Self::on(Rc::new(pager), memory, intruder);
        let names: Vec<_> = new.memory().allocations.keys().copied().collect();
        names.into_iter().for_each(|name| new.add(name));
        limit.into_iter().for_each(|limit| new.set_limit(limit));
        new
    }

    fn on(pager: Rc<Pager<BackEnd>>, memory: Rc<RefCell<Memory>>, intruder: Intruder) -> Self {
        let (rng, most_slabs) = (memory.borrow_mut().rng.fork(), usize::MAX);
        let (live, kept, pinned, calls, refusals, failures) = Default::default();
        Self {
            pager,
            intruder,
            memory,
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

    pub(super) fn memory(&self) -> RefMut<'_, Memory> {
        self.memory.borrow_mut()
    }

    pub(super) fn set_limit(&mut self, limit: u64) {
        if self.pager.is_started() {
            self.pager.set_limit(limit);
        } else {
            self.rest();
            self.pager.start(limit);
        }
        self.memory().limit = limit;
    }

    pub(super) fn add(&mut self, name: usize) {
        let addresses = self.memory().allocations[&name].addresses();
        let id = self.pager.add(addresses.clone(), Some(tag_of(name)));
        let found = self.pager.begin_finding(Purpose::Mapping, |all, _| {
            assert_eq!(all.at(addresses.end - 1), Some(id));
            Vec::new()
        });
        assert!(found.is_none());
        self.kept.extend((addresses.end - addresses.start <= 1 << 20).then_some(name));
        self.live.insert(name, id);
    }

    /// Makes an allocation, and fills it.
    pub(super) fn filled(&mut self, size: u64) -> usize {
        let name = self.memory().allocate(size);
        self.add(name);
        self.run(&[name], Use::Fill);
        name
    }

    /// Calls that name the allocation go on, as they do with a stale pointer that they will not follow.
    pub(super) fn free(&mut self, name: usize) {
        self.pager.remove(self.live.remove(&name).unwrap());
        self.memory().allocations.remove(&name);
        self.kept.retain(|&it| it != name);
        self.pinned.retain(|&it| it != name);
        self.calls.iter_mut().for_each(|call| call.operands.retain(|&it| it != name));
    }

    pub(super) fn begin(&mut self, operands: &[usize], kind: Use) {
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

    pub(super) fn run(&mut self, operands: &[usize], kind: Use) {
        self.begin(operands, kind);
        self.end_calls();
    }

    pub(super) fn open_calls(&self) -> usize {
        self.calls.len()
    }

    /// Lets a random open call take its next step: wait a little longer, or launch its kernel.
    pub(super) fn step_a_call(&mut self) {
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
            let mut memory = self.memory();
            let promises = &mut memory.allocations.get_mut(name).unwrap().promises;
            *promises = promises.strict_add_signed(change);
        }
    }

    fn launch(&mut self, Call { launch, operands, kind, .. }: Call) {
        if kind != Use::Keep {
            self.change_promises(&operands, -1);
        }
        let mut memory = self.memory.borrow_mut();
        let with_written = |name| {
            let start = self.rng.usize(..memory.allocations[&name].words());
            match kind {
                Use::Fill => (name, 0..usize::MAX),
                Use::Scribble if self.rng.bool() => (name, start..start + self.rng.usize(1..12)),
                _ => (name, 0..0),
            }
        };
        let operands: Vec<_> = operands.into_iter().map(with_written).collect();
        let end = memory.launch(&operands);
        drop(memory);
        // A pager that is not started need not be told of work.
        let is_told = self.pager.is_started();
        self.pager.finish(launch, || is_told.then_some(end));
    }

    /// Advances the pager, and now and then pins the host memory that it wants. False if the host is full.
    pub(super) fn advance(&mut self) -> bool {
        let is_capped = self.memory().slabs.len() >= self.most_slabs;
        self.pager.set_host_capped(is_capped);
        if !is_capped && self.pager.host_bytes_wanted(0) > 0 && self.rng.bool() {
            self.pin_a_slab();
        }
        match self.pager.advance() {
            Err(StorageError::OutOfMemory) => {
                let is_device_full = !self.pager.is_started() && self.memory().capacity < u64::MAX;
                let is_host_full = is_capped && self.pager.is_host_full();
                assert!(is_host_full || is_device_full, "a refusal had no reason");
                return false;
            }
            Err(error) => self.note_failure(&error),
            Ok(()) => {}
        }
        true
    }

    pub(super) fn pin_a_slab(&mut self) {
        let slab = self.memory().device.pin(SLAB).unwrap();
        // SAFETY: the slab is aligned, and lives until the pager has given it up.
        unsafe { self.pager.add_host_slab(&slab.addresses()) };
        self.memory().slabs.push(slab);
    }

    fn note_failure(&mut self, error: &StorageError) {
        assert!(matches!(error, StorageError::Driver(_)), "{error}");
        self.failures += 1;
    }

    /// Repeats `round` while the device runs, until it returns true.
    fn wait(&mut self, what: &str, mut round: impl FnMut(&mut Self) -> bool) {
        let is_done = (0..MOST_ROUNDS).any(|_| {
            self.memory().let_time_pass();
            round(self) || {
                self.memory().device.step();
                false
            }
        });
        assert!(is_done, "the wait for {what} hangs: {:?}", self.pager);
    }

    pub(super) fn end_calls(&mut self) {
        self.wait("launches", |it| {
            it.step_a_call();
            it.calls.is_empty()
        });
    }

    /// Ends all calls and queued work, and advances the pager for as long as it says that it is busy.
    pub(super) fn rest(&mut self) {
        self.end_calls();
        self.memory().device.finish();
        self.wait("rest", |it| {
            let failures = it.failures;
            it.advance();
            it.failures == failures && !it.pager.is_busy()
        });
    }

    /// Waits for the limit to be met. Only pieces of kept allocations, or a full host, can prevent that.
    pub(super) fn meet_limit(&mut self) {
        self.end_calls();
        let mut has_room = true;
        self.wait("the limit", |it| {
            it.pager.has_met_limit() || {
                has_room = it.advance();
                !has_room
            }
        });
        let memory = self.memory();
        let kept = self.kept.iter().map(|name| memory.allocations[name].addresses());
        let pieces = kept.flat_map(|addresses| self.pager.back_end().pieces_behind(addresses));
        let kept_bytes: u64 = pieces.map(|piece| piece.size).sum();
        assert!(!has_room || memory.device_bytes() <= memory.limit.max(kept_bytes));
    }

    /// Puts the allocations with a tag to sleep, and checks that only the others have memory then.
    pub(super) fn sleep(&mut self, tag: Option<Tag>, contents: Contents) {
        self.rest();
        let sleeps =
            |it: &usize| tag.is_none_or(|tag| tag == tag_of(*it)) && !self.pinned.contains(it);
        let (asleep, awake): (Vec<_>, Vec<_>) = self.live.keys().copied().partition(sleeps);
        if contents == Contents::Discard {
            asleep.iter().for_each(|&name| self.memory().discard(name));
        }
        assert!(self.pager.sleep(tag, contents, self.pager.frees()));
        self.wait("sleep", |it| {
            it.advance();
            !it.pager.is_leaving() || it.pager.is_host_full()
        });
        self.trim();
        let is_empty = self.memory().device_bytes() == 0;
        assert!(is_empty || !awake.is_empty() || self.pager.is_host_full(), "{:?}", self.pager);
    }

    pub(super) fn wake(&mut self, tag: Option<Tag>) {
        let launch = self.pager.wake(tag);
        self.calls.push(Call { launch, operands: Vec::new(), kind: Use::Keep, is_ready: false });
    }

    /// Runs `body` while a second thread takes a `step` during some calls of the back end, and then ends
    /// that thread's calls and takes over its allocations.
    pub(super) fn beside_another_thread(&mut self, step: fn(&mut Self), body: impl Fn(&mut Self)) {
        let mut other = Self::on(self.pager.clone(), self.memory.clone(), self.intruder.clone());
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
    pub(super) fn trim(&mut self) {
        while let Err(error) = self.pager.trim() {
            self.note_failure(&error);
        }
        self.memory
            .borrow_mut()
            .slabs
            .retain(|slab| !self.pager.remove_host_slab(&slab.addresses()));
    }

    /// Checks every word, frees everything, and checks that no memory is left.
    pub(super) fn end(&mut self) -> Counts {
        (self.most_slabs, self.memory().capacity) = (usize::MAX, u64::MAX);
        self.end_calls();
        for name in self.live.keys().copied().collect::<Vec<_>>() {
            self.run(&[name], Use::Read);
            self.free(name);
        }
        self.sleep(None, Contents::Keep);
        let figures = self.pager.figures();
        assert_eq!((figures.on_device, figures.on_host, figures.live), (0, 0, 0));
        let memory = self.memory();
        let held = memory.device_bytes() + memory.device.host_frame_bytes();
        assert!(held == 0 && memory.slabs.is_empty(), "memory has leaked");
        memory.device.assert_clean();
        memory.counts
    }
}
