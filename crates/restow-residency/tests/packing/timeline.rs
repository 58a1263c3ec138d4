//! A device with a clock. It carries out the policy's decisions as a pager would, and tells how long a
//! program's steps take. Times are in seconds.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use restow_residency::{Hold, Key, Operand, Packing, Residency, Room, Standing, Status, Victims};

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const LINK: f64 = 55e9;
const PACKING: f64 = 1000e9;
const UNPACKING: f64 = 1500e9;
/// The time to notice that one stage has finished, and to map memory for the next.
const DELAY: f64 = 100e-6;
/// The host's time for a launch.
const LAUNCH: f64 = 10e-6;
/// The memory that pieces are packed in.
const SCRATCH: u64 = 32 * MIB;

#[derive(Clone, Copy, Debug)]
struct Allocation {
    size: u64,
    packed_size: u64,
    standing: Standing,
    /// The form of its good host copy, if it has one.
    host_copy: Option<Standing>,
    /// When its bytes are where its standing says.
    ready: f64,
    /// When the last work on it ends.
    idle: f64,
}

/// What a step took.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Step {
    pub(crate) time: f64,
    /// The time that it would take with no limit.
    pub(crate) work: f64,
    pub(crate) fetched: u64,
    pub(crate) saved: u64,
    /// Plain bytes, also of tries that came to nothing.
    pub(crate) packed: u64,
    pub(crate) unpacked: u64,
    pub(crate) is_packing: bool,
}

pub(crate) struct Timeline {
    residency: Residency,
    room: Room,
    allocations: BTreeMap<Key, Allocation>,
    operands: Vec<Key>,
    /// The free bytes, by the nanosecond from which they can be used.
    free: BinaryHeap<Reverse<(u64, u64)>>,
    /// The host's time, and when the processors and each direction of the link are next idle.
    now: f64,
    processors: f64,
    link_in: f64,
    link_out: f64,
    /// The processor time that packing and unpacking take from the next launch.
    stolen: f64,
    step: Step,
    step_start: f64,
    keys: u32,
    /// The share of its size that a new allocation packs to.
    pub(crate) ratio: f64,
}

impl Timeline {
    pub(crate) fn new(limit: u64, packing: Option<Packing>, ratio: f64) -> Self {
        let mut residency = Residency::new();
        packing.into_iter().for_each(|packing| residency.allow_packing(packing));
        Self {
            residency,
            room: Room { limit, reserve: SCRATCH, overlaps_copies: true, ..Room::default() },
            allocations: BTreeMap::new(),
            operands: Vec::new(),
            free: [Reverse((0, limit))].into(),
            now: 0.0,
            processors: 0.0,
            link_in: 0.0,
            link_out: 0.0,
            stolen: 0.0,
            step: Step::default(),
            step_start: 0.0,
            keys: 0,
            ratio,
        }
    }

    pub(crate) fn foresee_growth(&mut self) {
        self.residency.foresee_growth();
    }

    pub(crate) fn add(&mut self, size: u64) -> Key {
        self.keys += 1;
        self.make_room(size);
        let (key, ready, standing) = (Key(self.keys), self.take(size), Standing::Dirty);
        let packed_size = (size as f64 * self.ratio) as u64;
        let allocation =
            Allocation { size, packed_size, standing, host_copy: None, ready, idle: ready };
        self.allocations.insert(key, allocation);
        self.residency.add(key, size, standing);
        key
    }

    pub(crate) fn remove(&mut self, key: Key) {
        self.change(key, Standing::OnHost, self.allocations[&key].idle);
        self.room.on_host -= self.allocations.remove(&key).unwrap().size;
        self.residency.remove(key);
    }

    /// Launches work of `time` seconds.
    pub(crate) fn launch(&mut self, reads: &[Key], writes: &[Key], time: f64) {
        self.operands = [reads, writes].concat();
        let mut ready = self.now;
        for key in self.operands.clone() {
            while !self.allocations[&key].standing.is_plain() {
                let Allocation { size, packed_size, standing, .. } = self.allocations[&key];
                self.make_room(if standing == Standing::PackedOnHost { packed_size } else { size });
                self.bring_nearer(key);
            }
            ready = ready.max(self.allocations[&key].ready);
        }
        let waited = (ready - self.now.max(self.processors)).max(0.0);
        let [worked, waited] =
            [ready + LAUNCH - self.now - waited, waited].map(Duration::from_secs_f64);
        self.residency
            .note_operation(self.operands.iter().map(|&key| Operand { key, is_written: false }));
        self.residency.note_time(worked, waited);
        // Kernels that ran while the program waited took nothing from it.
        let stolen = (std::mem::take(&mut self.stolen) - waited.as_secs_f64()).max(0.0);
        (self.now, self.processors) = (ready + LAUNCH, self.processors.max(ready) + time + stolen);
        self.step.work += time;
        for key in std::mem::take(&mut self.operands) {
            self.allocations.get_mut(&key).unwrap().idle = self.processors;
        }
        for &key in writes {
            self.change(key, Standing::Dirty, self.now);
            self.allocations.get_mut(&key).unwrap().host_copy = None;
        }
        self.fetch_ahead();
    }

    /// Waits for the device, and then stays idle for `pause` seconds.
    pub(crate) fn end_step(&mut self, pause: f64) -> Step {
        let end = self.now.max(self.processors);
        self.residency.note_time(Duration::from_secs_f64(end + pause - self.now), Duration::ZERO);
        let (time, is_packing) = (end - self.step_start, self.residency.is_packing());
        (self.now, self.step_start) = (end + pause, end + pause);
        Step { time, is_packing, ..std::mem::take(&mut self.step) }
    }

    fn make_room(&mut self, bytes: u64) {
        loop {
            let status = status_in(&self.allocations, &self.operands);
            let victims = self.residency.make_room(self.room, bytes, status);
            if self.evict(victims) {
                return;
            }
        }
    }

    fn fetch_ahead(&mut self) {
        while let Some(fetch) = self.residency.next_fetch(self.room) {
            let status = status_in(&self.allocations, &self.operands);
            let Some(victims) = self.residency.make_room_ahead(self.room, fetch, status) else {
                self.residency.postpone(fetch);
                continue;
            };
            if self.evict(victims) {
                self.bring_nearer(fetch.key);
                assert_eq!(self.allocations[&fetch.key].standing, fetch.standing);
                self.residency.note_fetched_ahead(fetch);
            }
        }
    }

    /// Says whether everything packed that was meant to.
    fn evict(&mut self, victims: Victims) -> bool {
        for key in victims.to_keep_plain {
            assert_eq!(self.allocations[&key].standing, Standing::Unpacked);
            let allocation = self.allocations.get_mut(&key).unwrap();
            allocation.host_copy.take_if(|_| !self.residency.is_packing());
            let standing = allocation.host_copy.map_or(Standing::Dirty, |_| Standing::Clean);
            self.change(key, standing, self.now);
        }
        let failures = victims.to_pack.into_iter().filter(|&key| !self.pack(key)).count();
        if failures == 0 {
            victims.keys.into_iter().for_each(|key| self.send_away(key));
        }
        failures == 0
    }

    fn pack(&mut self, key: Key) -> bool {
        let Allocation { size, packed_size, standing, idle, .. } = self.allocations[&key];
        assert!(standing.is_plain());
        let mut end = idle.max(self.now) + DELAY;
        if standing != Standing::Unpacked {
            self.step.packed += size;
            self.stolen += size as f64 / PACKING;
            end += size as f64 / PACKING;
            if !self.residency.set_packed_size(key, packed_size) {
                return false;
            }
            self.allocations.get_mut(&key).unwrap().ready = end;
        }
        self.change(key, Standing::Packed, end);
        true
    }

    fn send_away(&mut self, key: Key) {
        let allocation = self.allocations.get_mut(&key).unwrap();
        let (form, bytes) = match allocation.standing {
            Standing::Packed => (Standing::PackedOnHost, allocation.packed_size),
            Standing::Dirty | Standing::Clean => (Standing::OnHost, allocation.size),
            other => panic!("{other:?} cannot leave"),
        };
        let mut end = allocation.idle.max(allocation.ready).max(self.now) + DELAY;
        if allocation.host_copy.replace(form) != Some(form) {
            self.step.saved += bytes;
            self.link_out = self.link_out.max(end) + bytes as f64 / LINK;
            (allocation.ready, end) = (self.link_out, self.link_out);
        }
        self.change(key, form, end);
    }

    /// Fetches an allocation, or unpacks it.
    fn bring_nearer(&mut self, key: Key) {
        let Allocation { size, packed_size, standing, ready, .. } = self.allocations[&key];
        let (nearer, bytes) = match standing {
            Standing::OnHost => (Standing::Clean, size),
            Standing::PackedOnHost => (Standing::Packed, packed_size),
            Standing::Packed => (Standing::Unpacked, size),
            other => panic!("{other:?} is plain already"),
        };
        let start = ready.max(self.change(key, nearer, self.now));
        let end = if nearer == Standing::Unpacked {
            self.step.unpacked += size;
            self.stolen += size as f64 / UNPACKING;
            start + size as f64 / UNPACKING
        } else {
            self.step.fetched += bytes;
            self.link_in = self.link_in.max(start) + bytes as f64 / LINK;
            self.link_in
        };
        let allocation = self.allocations.get_mut(&key).unwrap();
        (allocation.ready, allocation.idle) = (end + DELAY, end);
    }

    /// Gives an allocation a standing. The memory that this frees can be used from `time`. Returns when the
    /// memory that it takes can be.
    fn change(&mut self, key: Key, standing: Standing, time: f64) -> f64 {
        let allocation = self.allocations.get_mut(&key).unwrap();
        let Allocation { size, packed_size, .. } = *allocation;
        let shares = |standing| match standing {
            Standing::Unpacked => [size + packed_size, packed_size, 0],
            Standing::Packed => [packed_size, packed_size, 0],
            Standing::OnHost => [0, 0, size],
            Standing::PackedOnHost => [0, 0, packed_size],
            _ => [size, 0, 0],
        };
        let (old, new) =
            (shares(std::mem::replace(&mut allocation.standing, standing)), shares(standing));
        self.residency.set_standing(key, standing);
        self.room.packed = self.room.packed - old[1] + new[1];
        self.room.on_host = self.room.on_host - old[2] + new[2];
        if old[0] > new[0] {
            self.room.used -= old[0] - new[0];
            self.free.push(Reverse(((time * 1e9) as u64, old[0] - new[0])));
        }
        self.take(new[0].saturating_sub(old[0]))
    }

    /// Takes the memory that is free soonest, and returns when all of it is.
    fn take(&mut self, mut bytes: u64) -> f64 {
        self.room.used += bytes;
        let mut time = self.now;
        while bytes > 0 {
            let Reverse((from, size)) = self.free.pop().expect("the limit is kept");
            self.free.extend((size > bytes).then(|| Reverse((from, size - bytes))));
            (time, bytes) = (time.max(from as f64 / 1e9), bytes.saturating_sub(size));
        }
        time
    }
}

fn status_in(allocations: &BTreeMap<Key, Allocation>, operands: &[Key]) -> impl Fn(Key) -> Status {
    |key| Status {
        standing: allocations[&key].standing,
        hold: if operands.contains(&key) { Hold::Brief } else { Hold::None },
    }
}
