//! A program's memory on the reordering device: a manager in the stable layout, three streams, and a
//! shadow of what each allocation should hold.
//!
//! An allocation is written only at its *words*, one in every 64 KiB. Kernels own the first half of each word.
//! The second half is for hidden accesses, which no wait orders and no pager is told of.

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use restow::storage::paging::FrameSide;
use restow::storage::reorder::{
    Commands, Options, Order, PagingCall, ReorderDevice, ReorderQueue, ReorderSlab, ReorderStorage,
    ReorderTimeline,
};
use restow::storage::{ArenaLimits, PageId, StorageError, StorageRange, Timeline, Wait};
use restow::{Access, Config, Handle, Layout, Manager, Resolved, Stream};

/// Pieces are whole blocks.
pub(super) const BLOCK: u64 = 256 << 10;
const WORD_DISTANCE: u64 = 64 << 10;
const STREAMS: usize = 3;
/// The halves of a word.
const FORESEEN: usize = 0;
const HIDDEN: usize = 1;

pub(super) type Event = Wait<ReorderTimeline>;

pub(super) struct Allocation {
    handle: Handle,
    place: Resolved<PageId>,
    /// `None` for a half that has not been written, so that any value is right.
    shadow: Vec<[Option<u32>; 2]>,
    /// Hidden accesses begin once this kernel has run. Until then the bytes may be an earlier owner's.
    first_kernel: Option<Event>,
    /// While this is above 0, not even a hidden access may fault.
    pub(super) promises: u32,
}

impl Allocation {
    pub(super) fn addresses(&self) -> Range<u64> {
        let start = self.place.address.unwrap();
        start..start + self.place.size
    }

    pub(super) fn words(&self) -> usize {
        self.shadow.len()
    }

    fn offset(&self, word: usize, half: usize) -> u64 {
        self.place.offset + word as u64 * WORD_DISTANCE + 4 * half as u64
    }

    fn expect(&self, commands: &mut Commands, words: Range<usize>, half: usize) {
        for word in words {
            let (page, offset) = (self.place.page, self.offset(word, half));
            match self.shadow[word][half] {
                Some(value) => commands.expect(page, offset, value.to_le_bytes()),
                None => _ = commands.read(StorageRange::new(page, offset, 4)),
            }
        }
    }
}

/// How often each thing has happened, to show that a test reached it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    pub(super) calls: usize,
    pub(super) hidden_hits: usize,
    pub(super) hidden_faults: usize,
    pub(super) host_frames: usize,
    pub(super) driver_refusals: usize,
    pub(super) split_copies: usize,
    pub(super) unpacked: usize,
    pub(super) views: usize,
    pub(super) removed_pieces: usize,
}

pub(super) struct Memory {
    pub(super) rng: Rng,
    pub(super) allocations: BTreeMap<usize, Allocation>,
    streams: [(Stream, ReorderQueue); STREAMS],
    manager: Manager<ReorderStorage>,
    pub(super) device: ReorderDevice,
    pub(super) slabs: Vec<ReorderSlab>,
    /// How many eighths of their size pieces pack to. Their bytes choose among these.
    pub(super) packed_eighths: Vec<u64>,
    /// What the driver has for the pager, and what the pager was told that it may hold.
    pub(super) capacity: u64,
    pub(super) limit: u64,
    /// The chances, at each call of the back end, that some work runs and that each allocation gets a hidden
    /// read or a hidden write.
    pub(super) speed: f32,
    pub(super) hidden_reads: f32,
    pub(super) hidden_writes: f32,
    /// The numbers of the calls that fail.
    pub(super) failing_calls: Range<usize>,
    pub(super) counts: Counts,
    last_name: usize,
}

impl Memory {
    /// With `standard_piece`, an allocation of that size has one piece to itself.
    pub(super) fn new(seed: u64, standard_piece: Option<u64>) -> Self {
        let options = Options::new().order(Order::Seeded(seed)).limits(|limits| {
            limits.span = Some(ArenaLimits::new(BLOCK, 1 << 32));
            limits.standard_piece = standard_piece;
        });
        let storage = ReorderStorage::with_options(options);
        let device = storage.device();
        let manager = Manager::new(storage, Config::new().layout(Layout::Stable)).unwrap();
        let stream = |()| (manager.stream(device.timeline()).unwrap(), device.queue());
        Self {
            rng: Rng::with_seed(seed),
            allocations: BTreeMap::new(),
            streams: [(); STREAMS].map(stream),
            manager,
            device,
            slabs: Vec::new(),
            packed_eighths: Vec::new(),
            capacity: u64::MAX,
            limit: u64::MAX,
            speed: 0.3,
            hidden_reads: 0.0,
            hidden_writes: 0.0,
            failing_calls: 0..0,
            counts: Counts::default(),
            last_name: 0,
        }
    }

    pub(super) fn device_bytes(&self) -> u64 {
        self.device.probe().usage().held_bytes
    }

    /// Makes an allocation for a random stream, whose unfinished work may still use the same bytes.
    pub(super) fn allocate(&mut self, size: u64) -> usize {
        let before = self.manager.report();
        let mut batch = self.manager.begin(&self.streams[self.rng.usize(..STREAMS)].0).unwrap();
        let (handle, place) = self.manager.reserve_in(&mut batch, size).unwrap();
        let after = self.manager.report();
        let new_pieces = after.driver_allocations - before.driver_allocations;
        self.counts.views +=
            usize::from(after.driver_mappings - before.driver_mappings > new_pieces);
        let shadow = vec![[None; 2]; size.div_ceil(WORD_DISTANCE) as usize];
        self.last_name += 1;
        let allocation = Allocation { handle, place, shadow, first_kernel: None, promises: 0 };
        self.allocations.insert(self.last_name, allocation);
        self.last_name
    }

    /// Lets an allocation hold anything, until a kernel next uses it.
    pub(super) fn discard(&mut self, name: usize) {
        let allocation = self.allocations.get_mut(&name).unwrap();
        allocation.shadow.fill([None; 2]);
        allocation.first_kernel = None;
    }

    /// Queues a kernel that checks all words of its operands, and overwrites a range of the words of each.
    /// Returns its stream and its end.
    pub(super) fn launch(&mut self, operands: &[(usize, Range<usize>)]) -> (u64, Event) {
        let index = self.rng.usize(..STREAMS);
        let (stream, queue) = &self.streams[index];
        let (mut batch, mut commands) = (self.manager.begin(stream).unwrap(), Commands::new());
        for (name, written) in operands {
            let allocation = self.allocations.get_mut(name).unwrap();
            let access = if written.is_empty() { Access::Read } else { Access::Write };
            self.manager.resolve_in(&mut batch, &allocation.handle, access).unwrap();
            let mut hidden = Commands::new();
            allocation.expect(&mut hidden, 0..allocation.words(), HIDDEN);
            self.device.run_unannounced(hidden).expect("a foreseen access does not fault");
            allocation.expect(&mut commands, 0..allocation.words(), FORESEEN);
            for word in written.start..written.end.min(allocation.words()) {
                let (value, offset) = (self.rng.u32(..), allocation.offset(word, FORESEEN));
                commands.write(allocation.place.page, offset, value.to_le_bytes());
                allocation.shadow[word][FORESEEN] = Some(value);
            }
        }
        let mut kernel = None;
        let submit = |waits: &[Event], end: &Event| {
            queue.execute(commands, waits, kernel.insert(end.clone()))
        };
        self.manager.submit(batch, submit).unwrap();
        let kernel = kernel.unwrap();
        for (name, _) in operands {
            self.allocations.get_mut(name).unwrap().first_kernel.get_or_insert(kernel.clone());
        }
        (index as u64, kernel)
    }

    /// Lets the device, the program's hidden accesses and the manager each take a turn.
    pub(super) fn let_time_pass(&mut self) {
        if self.rng.f32() < self.speed {
            self.device.step();
        }
        if self.rng.u32(..512) == 0 {
            let before = self.manager.report().reserved_bytes;
            self.manager.trim().unwrap();
            self.counts.removed_pieces +=
                usize::from(self.manager.report().reserved_bytes < before);
        }
        for allocation in self.allocations.values_mut() {
            let has_run = |kernel: &Event| kernel.timeline.reached().unwrap() >= kernel.value;
            if self.rng.f32() >= self.hidden_reads
                || !allocation.first_kernel.as_ref().is_some_and(has_run)
            {
                continue;
            }
            let (word, mut commands) = (self.rng.usize(..allocation.words()), Commands::new());
            allocation.expect(&mut commands, word..word + 1, HIDDEN);
            let value = (self.rng.f32() < self.hidden_writes).then(|| self.rng.u32(..));
            if let Some(value) = value {
                commands.write(
                    allocation.place.page,
                    allocation.offset(word, HIDDEN),
                    value.to_le_bytes(),
                );
            }
            if self.device.run_unannounced(commands).is_ok() {
                allocation.shadow[word][HIDDEN] = value.or(allocation.shadow[word][HIDDEN]);
                self.counts.hidden_hits += 1;
            } else {
                assert_eq!(allocation.promises, 0, "memory that must stay has left");
                self.counts.hidden_faults += 1;
            }
        }
        self.device.assert_clean();
    }

    /// Lets time pass during a call of the pager's back end, and gives that call's answer.
    pub(super) fn answer(&mut self, call: PagingCall) -> Result<(), StorageError> {
        self.let_time_pass();
        if call == PagingCall::Attach {
            return Ok(());
        }
        self.counts.calls += 1;
        if self.failing_calls.contains(&self.counts.calls) {
            return Err(StorageError::Driver("a planned failure".into()));
        }
        match call {
            PagingCall::CreateFrame(_, FrameSide::Host) => self.counts.host_frames += 1,
            PagingCall::CreateFrame(size, FrameSide::Device) => {
                let held = self.device_bytes() + size;
                assert!(held <= self.limit, "the pager went over its limit");
                if held > self.capacity {
                    self.counts.driver_refusals += 1;
                    return Err(StorageError::OutOfMemory);
                }
            }
            PagingCall::Copy(ranges) => self.counts.split_copies += usize::from(ranges > 1),
            PagingCall::Unpack => self.counts.unpacked += 1,
            _ => {}
        }
        Ok(())
    }
}
