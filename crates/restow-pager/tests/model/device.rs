//! A mock device, with the program's allocations and a shadow of what each should hold.
//!
//! Memory has one word for every 4 KiB, which is the finest grain at which the pager splits a copy.
//! Work is queued, and runs late and in a random order across streams.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use fastrand::Rng;
use restow_storage::paging::{FINGERPRINT_CHUNK, FrameSide, PieceId};

pub(crate) const WORD: u64 = 4096;
/// Pieces and allocations are whole blocks.
pub(crate) const BLOCK: u64 = 256 << 10;
/// The streams before this one are for saves, loads, the kernels of leaving pieces, and unpacking.
pub(crate) const FIRST_PROGRAM_STREAM: usize = 4;
pub(crate) const STREAMS: usize = 7;
/// A word of a shadow that has not been written, so any value is right.
const UNWRITTEN: u32 = 0;
const GARBAGE: u32 = u32::MAX;
const SPAN: u64 = 1 << 32;
const VIEWS: u64 = 1 << 40;

/// A stream, and how many jobs it had been given.
pub(crate) type Event = (usize, usize);

pub(crate) enum Job {
    Save(usize, Vec<Range<u64>>),
    Load(usize, Vec<Range<u64>>),
    Examine(usize, u64, Option<u64>),
    /// Each names the plain memory and then the packed.
    Pack(usize, usize),
    Unpack(usize, usize),
    /// Checks all words of some allocations, and then overwrites a range of the words of each.
    Kernel(Vec<(usize, Range<usize>)>),
}

pub(crate) struct Memory {
    pub(crate) words: Vec<u32>,
    pub(crate) side: FrameSide,
}

pub(crate) struct Piece {
    pub(crate) memory: Option<usize>,
    /// Its addresses in the span.
    home: Range<u64>,
}

/// Where a piece belongs, in the span or in a view.
pub(crate) struct Place {
    pub(crate) piece: PieceId,
    pub(crate) is_mapped: bool,
}

pub(crate) struct Allocation {
    pub(crate) addresses: Range<u64>,
    /// The ranges of the span that it takes up.
    homes: Vec<Range<u64>>,
    shadow: Vec<u32>,
    pub(crate) is_freed: bool,
    is_discarded: bool,
    /// While this is above 0, not even a hidden access may fault.
    pub(crate) promises: u32,
}

/// Pinned host memory. Only fingerprints go to the real bytes, since the pager reads those itself.
pub(crate) struct Slab {
    pub(crate) addresses: Range<u64>,
    words: Vec<u32>,
    _bytes: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Stream {
    jobs: VecDeque<Job>,
    pub(crate) finished: usize,
}

/// How often each thing has happened, to show that a test reached it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub(crate) calls: usize,
    pub(crate) hidden_hits: usize,
    pub(crate) hidden_faults: usize,
    pub(crate) host_frames: usize,
    pub(crate) driver_refusals: usize,
    pub(crate) split_copies: usize,
    pub(crate) unpacked: usize,
    pub(crate) views: usize,
    pub(crate) removed_pieces: usize,
}

pub(crate) struct Device {
    pub(crate) rng: Rng,
    pub(crate) memories: BTreeMap<usize, Memory>,
    pub(crate) pieces: BTreeMap<u64, Piece>,
    pub(crate) places: BTreeMap<u64, Place>,
    pub(crate) allocations: BTreeMap<usize, Allocation>,
    pub(crate) slabs: Vec<Slab>,
    pub(crate) streams: [Stream; STREAMS],
    pub(crate) is_paged: bool,
    /// How many eighths of their size pieces pack to. Their bytes choose among these.
    pub(crate) packed_eighths: Vec<u64>,
    /// What was packed. The packed words all hold its key here.
    packings: BTreeMap<u32, Vec<u32>>,
    pub(crate) changes: u64,
    /// What the driver has, and what the pager was told that it may hold.
    pub(crate) capacity: u64,
    pub(crate) limit: u64,
    /// The chances, at each call of the back end, that a job runs and that each allocation gets a hidden
    /// read or a hidden write.
    pub(crate) speed: f32,
    pub(crate) hidden_reads: f32,
    pub(crate) hidden_writes: f32,
    /// The numbers of the calls that fail.
    pub(crate) failing_calls: Range<usize>,
    pub(crate) counts: Counts,
    last_number: u32,
}

fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}

impl Device {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            memories: BTreeMap::new(),
            pieces: BTreeMap::new(),
            places: BTreeMap::new(),
            allocations: BTreeMap::new(),
            slabs: Vec::new(),
            streams: Default::default(),
            is_paged: false,
            packed_eighths: Vec::new(),
            packings: BTreeMap::new(),
            changes: 0,
            capacity: u64::MAX,
            limit: u64::MAX,
            speed: 0.3,
            hidden_reads: 0.0,
            hidden_writes: 0.0,
            failing_calls: 0..0,
            counts: Counts::default(),
            last_number: UNWRITTEN,
        }
    }

    /// A number that has not been used as a name or as a word's value.
    fn fresh_number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number
    }

    pub(crate) fn bytes_on(&self, side: FrameSide) -> u64 {
        let memories = self.memories.values().filter(|it| it.side == side);
        memories.map(|it| it.words.len() as u64 * WORD).sum()
    }

    pub(crate) fn create_memory(&mut self, size: u64, side: FrameSide) -> usize {
        let name = self.fresh_number() as usize;
        self.memories.insert(name, Memory { words: vec![GARBAGE; (size / WORD) as usize], side });
        name
    }

    pub(crate) fn is_in_a_job(&self, memory: usize) -> bool {
        self.streams.iter().flat_map(|it| &it.jobs).any(|job| match *job {
            Job::Save(it, _) | Job::Load(it, _) | Job::Examine(it, ..) => it == memory,
            Job::Pack(plain, packed) | Job::Unpack(plain, packed) => {
                [plain, packed].contains(&memory)
            }
            Job::Kernel(_) => false,
        })
    }

    pub(crate) fn pin_slab(&mut self, size: u64) -> Range<u64> {
        let mut bytes = Vec::<u8>::with_capacity((size + WORD) as usize);
        let start = (bytes.as_mut_ptr().expose_provenance() as u64).next_multiple_of(WORD);
        let words = vec![GARBAGE; (size / WORD) as usize];
        self.slabs.push(Slab { addresses: start..start + size, words, _bytes: bytes });
        start..start + size
    }

    /// The addresses at which the pieces behind a range start.
    pub(crate) fn places_behind(&self, range: &Range<u64>) -> Vec<u64> {
        let before = self.places.range(..range.end).rev();
        let behind = before.take_while(|&(start, it)| start + it.piece.size > range.start);
        let mut starts: Vec<_> = behind.map(|(&start, _)| start).collect();
        starts.reverse();
        starts
    }

    fn is_taken(&self, range: &Range<u64>) -> bool {
        self.allocations.values().flat_map(|it| &it.homes).any(|home| overlap(home, range))
    }

    fn idle_pieces(&self) -> Vec<u64> {
        let idle = self.pieces.iter().filter(|(_, piece)| !self.is_taken(&piece.home));
        idle.map(|(&serial, _)| serial).collect()
    }

    /// Takes the first free range of the span. New pieces may reach past it, to be shared with a neighbour.
    pub(crate) fn allocate(&mut self, size: u64, shares: bool) -> usize {
        let mut starts = (SPAN..).step_by(BLOCK as usize);
        let start = starts.find(|&it| !self.is_taken(&(it..it + size))).unwrap();
        for at in (start..start + size).step_by(BLOCK as usize) {
            if self.places_behind(&(at..at + 1)).is_empty() {
                let wanted = if shares { BLOCK << self.rng.u32(1..4) } else { start + size - at };
                let next = self.places.range(at..).next().map_or(u64::MAX, |(&next, _)| next);
                self.add_piece(at..next.min(at + wanted));
            }
        }
        let addresses = start..start + size;
        self.add_allocation(addresses.clone(), vec![addresses])
    }

    /// Makes an allocation from a view of idle pieces, if there are enough.
    pub(crate) fn stitch(&mut self) -> Option<usize> {
        let mut idle = self.idle_pieces();
        self.rng.shuffle(&mut idle);
        let homes: Vec<_> = idle.get(..2)?.iter().map(|it| self.pieces[it].home.clone()).collect();
        let start = VIEWS + (u64::from(self.fresh_number()) << 24);
        let end = homes.iter().fold(start, |at, home| {
            let piece = self.places[&home.start].piece;
            let is_mapped = !self.is_paged && self.pieces[&piece.serial].memory.is_some();
            self.places.insert(at, Place { piece, is_mapped });
            at + piece.size
        });
        self.counts.views += 1;
        Some(self.add_allocation(start..end, homes))
    }

    fn add_allocation(&mut self, addresses: Range<u64>, homes: Vec<Range<u64>>) -> usize {
        let name = self.fresh_number() as usize;
        let shadow = vec![UNWRITTEN; ((addresses.end - addresses.start) / WORD) as usize];
        let allocation = Allocation {
            addresses,
            homes,
            shadow,
            is_freed: false,
            is_discarded: false,
            promises: 0,
        };
        self.allocations.insert(name, allocation);
        name
    }

    fn add_piece(&mut self, home: Range<u64>) {
        self.changes += 1;
        let piece = PieceId { size: home.end - home.start, serial: self.changes };
        let memory = (!self.is_paged).then(|| self.create_memory(piece.size, FrameSide::Device));
        self.places.insert(home.start, Place { piece, is_mapped: memory.is_some() });
        self.pieces.insert(piece.serial, Piece { memory, home });
    }

    /// Makes the addresses of freed allocations available, once no queued kernel uses them.
    pub(crate) fn release_freed(&mut self) {
        let is_used = |name| {
            self.streams.iter().flat_map(|it| &it.jobs).any(
                |job| matches!(job, Job::Kernel(operands) if operands.iter().any(|it| it.0 == name)),
            )
        };
        for (_, it) in self.allocations.extract_if(.., |&name, it| it.is_freed && !is_used(name)) {
            self.places.retain(|start, _| *start < VIEWS || !it.addresses.contains(start));
        }
    }

    fn remove_an_idle_piece(&mut self) {
        let idle = self.idle_pieces();
        if let Some(piece) = self.rng.choice(idle).and_then(|it| self.pieces.remove(&it)) {
            self.places.remove(&piece.home.start);
            piece.memory.inspect(|memory| _ = self.memories.remove(memory));
            self.changes += 1;
            self.counts.removed_pieces += 1;
        }
    }

    /// Lets the device, the program's hidden accesses and the pieces' owner each take a turn.
    pub(crate) fn let_time_pass(&mut self) {
        if self.rng.f32() < self.speed {
            self.run_a_job();
        }
        if self.rng.u32(..64) == 0 {
            self.remove_an_idle_piece();
        }
        let live = self.allocations.iter().filter(|(_, it)| !it.is_freed && !it.is_discarded);
        let touched = live.filter(|_| self.rng.f32() < self.hidden_reads);
        for (name, words) in touched.map(|(&name, it)| (name, it.shadow.len())).collect::<Vec<_>>()
        {
            let (word, writes) = (self.rng.usize(..words), self.rng.f32() < self.hidden_writes);
            if self.access(name, word..word + 1, word..word + usize::from(writes)) {
                self.counts.hidden_hits += 1;
            } else {
                assert_eq!(self.allocations[&name].promises, 0, "memory that must stay has left");
                self.counts.hidden_faults += 1;
            }
        }
    }

    /// Checks some words of an allocation and then overwrites some of those. False if that faults.
    pub(crate) fn access(&mut self, name: usize, read: Range<usize>, write: Range<usize>) -> bool {
        let (base, mut at) = (self.allocations[&name].addresses.start, read.start);
        while at < read.end {
            let address = base + at as u64 * WORD;
            let (start, place) = self.places.range(..=address).next_back().unwrap();
            if !place.is_mapped {
                return false;
            }
            let memory = self.pieces[&place.piece.serial].memory.unwrap();
            let words = &mut self.memories.get_mut(&memory).unwrap().words;
            let shadow = &mut self.allocations.get_mut(&name).unwrap().shadow[at..read.end];
            for (word, right) in words[((address - start) / WORD) as usize..].iter_mut().zip(shadow)
            {
                assert!(*right == UNWRITTEN || word == right, "word {at} is {word}, not {right}");
                if write.contains(&at) {
                    self.last_number += 1;
                    (*word, *right) = (self.last_number, self.last_number);
                }
                at += 1;
            }
        }
        true
    }

    /// Lets an allocation hold anything, until a kernel next uses it.
    pub(crate) fn discard(&mut self, name: usize) {
        let allocation = self.allocations.get_mut(&name).unwrap();
        allocation.shadow.fill(UNWRITTEN);
        allocation.is_discarded = true;
    }

    pub(crate) fn words_in(&self, name: usize) -> usize {
        self.allocations[&name].shadow.len()
    }

    pub(crate) fn queue(&mut self, stream: usize, job: Job) -> Event {
        let Stream { jobs, finished } = &mut self.streams[stream];
        jobs.push_back(job);
        (stream, *finished + jobs.len())
    }

    /// Runs the next job of a random stream. False if all streams are empty.
    pub(crate) fn run_a_job(&mut self) -> bool {
        let busy: Vec<_> = (0..STREAMS).filter(|&it| !self.streams[it].jobs.is_empty()).collect();
        let Some(stream) = self.rng.choice(busy) else { return false };
        self.streams[stream].finished += 1;
        match self.streams[stream].jobs.pop_front().unwrap() {
            Job::Save(memory, host) => {
                self.copy(memory, &host, |own, host| host.copy_from_slice(own))
            }
            Job::Load(memory, host) => {
                self.copy(memory, &host, |own, host| own.copy_from_slice(host))
            }
            Job::Examine(memory, prints, size_at) => {
                self.fingerprint(memory, prints);
                if let Some(at) = size_at {
                    let size = self.packed_words(&self.memories[&memory].words) as u64 * WORD - 4;
                    // SAFETY: the pager puts it just after the prints, in the same word of the slab.
                    unsafe {
                        std::ptr::with_exposed_provenance_mut::<u64>(at as usize).write(size)
                    };
                }
            }
            Job::Pack(plain, packed) => {
                let (key, words) = (self.fresh_number(), self.memories[&plain].words.clone());
                let count = self.packed_words(&words);
                self.memories.get_mut(&packed).unwrap().words[..count].fill(key);
                self.packings.insert(key, words);
            }
            Job::Unpack(plain, packed) => {
                let packed = &self.memories[&packed].words;
                let words = self.packings[&packed[0]].clone();
                assert!(packed[..self.packed_words(&words)].iter().all(|&it| it == packed[0]));
                self.memories.get_mut(&plain).unwrap().words.copy_from_slice(&words);
                self.counts.unpacked += 1;
            }
            Job::Kernel(operands) => {
                for (name, written) in operands {
                    self.allocations.get_mut(&name).unwrap().is_discarded = false;
                    let all = 0..self.words_in(name);
                    assert!(self.access(name, all, written), "a foreseen access has faulted");
                }
            }
        }
        true
    }

    fn copy(&mut self, memory: usize, host: &[Range<u64>], copy: fn(&mut [u32], &mut [u32])) {
        let mut rest = &mut self.memories.get_mut(&memory).unwrap().words[..];
        for range in host {
            let host = host_words(&mut self.slabs, range);
            copy(rest.split_off_mut(..host.len()).unwrap(), host);
        }
        self.counts.split_copies += usize::from(host.len() > 1);
    }

    fn packed_words(&self, plain: &[u32]) -> usize {
        let choice = plain.iter().fold(0, |all, word| all ^ word) as usize;
        plain.len() / 8 * self.packed_eighths[choice % self.packed_eighths.len()] as usize
    }

    fn fingerprint(&mut self, memory: usize, prints: u64) {
        let chunks = self.memories[&memory].words.chunks((FINGERPRINT_CHUNK / WORD) as usize);
        let end = prints + (chunks.len() * size_of::<u128>()) as u64;
        host_words(&mut self.slabs, &(prints..end.next_multiple_of(WORD))).fill(GARBAGE);
        for (index, chunk) in chunks.enumerate() {
            let mut hasher = DefaultHasher::new();
            chunk.hash(&mut hasher);
            let first = std::ptr::with_exposed_provenance_mut::<u128>(prints as usize);
            // SAFETY: `host_words` has checked that the prints are aligned and lie in a live slab.
            unsafe { first.add(index).write(hasher.finish().into()) };
        }
    }
}

fn host_words<'a>(slabs: &'a mut [Slab], range: &Range<u64>) -> &'a mut [u32] {
    assert!(range.start.is_multiple_of(WORD) && range.end.is_multiple_of(WORD));
    let slab = slabs.iter_mut().find(|it| it.addresses.contains(&range.start));
    let Slab { addresses, words, .. } = slab.expect("the range is in a pinned slab");
    let index = |address| ((address - addresses.start) / WORD) as usize;
    &mut words[index(range.start)..index(range.end)]
}
