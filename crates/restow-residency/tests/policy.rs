//! The policy on a device that only counts bytes.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use restow_residency::{Hold, Key, Operand, Packing, Residency, Room, Standing, Status, Victims};

const SIZE: u64 = 16 << 20;
const STANDINGS: [Standing; 6] = {
    use Standing::*;
    [Dirty, Clean, Unpacked, Packed, OnHost, PackedOnHost]
};

/// A device whose allocations all have one size. It carries out every decision.
struct Device {
    residency: Residency,
    room: Room,
    standings: BTreeMap<Key, Standing>,
    /// How many allocations were fetched, and how many of those an operation had to wait for.
    fetches: u32,
    waits: u32,
    /// The bytes of the limit that fragmentation keeps from being used.
    lost: u64,
}

impl Device {
    /// A device with room for `slots` allocations, on which `count` were loaded.
    fn new(slots: u64, count: u32) -> Self {
        let room =
            Room { limit: slots * SIZE * 101 / 100, overlaps_copies: true, ..Room::default() };
        let (residency, standings) = Default::default();
        let mut device = Self { residency, room, standings, fetches: 0, waits: 0, lost: 0 };
        (0..count).for_each(|key| device.load(Key(key)));
        device
    }

    fn load(&mut self, key: Key) {
        self.make_room();
        self.room.used += SIZE;
        self.standings.insert(key, Standing::Dirty);
        self.residency.add(key, SIZE, Standing::Dirty);
    }

    fn set(&mut self, key: Key, standing: Standing) {
        self.standings.insert(key, standing);
        self.residency.set_standing(key, standing);
    }

    fn make_room(&mut self) {
        let victims =
            self.residency.make_room(self.room, SIZE, |key| Status::free(self.standings[&key]));
        self.evict(victims);
        while self.room.used + SIZE + self.lost > self.room.limit {
            let status = |key| Status::free(self.standings[&key]);
            let victims = self.residency.make_more_room(self.room, SIZE, status);
            self.evict(victims);
        }
    }

    fn evict(&mut self, victims: Victims) {
        for key in victims.keys {
            assert_ne!(self.standings[&key], Standing::OnHost);
            self.set(key, Standing::OnHost);
        }
        self.room.used -= victims.bytes;
        self.room.on_host += victims.bytes;
    }

    fn fetch(&mut self, key: Key) {
        assert_eq!(self.standings[&key], Standing::OnHost);
        self.set(key, Standing::Clean);
        self.room.used += SIZE;
        self.room.on_host -= SIZE;
        self.fetches += 1;
        assert!(self.room.used <= self.room.limit);
    }

    /// Reads the allocations in turn. Returns the fetches and the waits that took.
    fn read(&mut self, keys: impl IntoIterator<Item = u32>) -> (u32, u32) {
        (self.fetches, self.waits) = (0, 0);
        keys.into_iter().for_each(|key| self.touch(Key(key), false));
        (self.fetches, self.waits)
    }

    fn touch(&mut self, key: Key, is_written: bool) {
        if self.standings[&key] == Standing::OnHost {
            self.make_room();
            self.fetch(key);
            self.waits += 1;
        }
        self.residency.note_operation([Operand { key, is_written }]);
        if is_written {
            self.set(key, Standing::Dirty);
        }
        self.fetch_ahead();
    }

    fn fetch_ahead(&mut self) {
        while let Some(fetch) = self.residency.next_fetch(self.room) {
            let status = |key| Status::free(self.standings[&key]);
            let Some(victims) = self.residency.make_room_ahead(self.room, fetch, status) else {
                return self.residency.postpone(fetch);
            };
            self.evict(victims);
            self.fetch(fetch.key);
            self.residency.note_fetched_ahead(fetch);
        }
    }
}

/// Passes over 200 allocations, each of which is used `burst` times in a row.
fn passes(count: usize, burst: usize) -> impl Iterator<Item = u32> {
    (0..200).flat_map(move |key| std::iter::repeat_n(key, burst)).cycle().take(200 * burst * count)
}

/// The fetches of a device that evicts the least recently used, and starts with the last allocations.
fn least_recent(slots: u32, count: u32, uses: &[u32]) -> u32 {
    let mut held: Vec<u32> = (count - slots..count).collect();
    let missed = uses.iter().filter(|&&key| {
        let found = held.iter().position(|&other| other == key);
        held.remove(found.unwrap_or(0));
        held.push(key);
        found.is_none()
    });
    missed.count() as u32
}

/// Uses within a window of 60 allocations, which drifts over 200 at a changing pace.
fn drifting(dice: &mut Rng) -> Vec<u32> {
    let mut uses = Vec::new();
    for first in (0..800).step_by(100) {
        let pace = dice.u32(3..30);
        uses.extend((0..100 * pace).map(|time| (first + time / pace + dice.u32(..60)) % 200));
    }
    uses
}

#[test]
fn a_scan_fetches_little_more_than_does_not_fit_and_all_of_it_ahead() {
    for (slots, burst) in [(150, 1), (100, 1), (60, 3), (150, 17), (100, 24), (60, 100)] {
        let mut device = Device::new(slots, 200);
        device.read(passes(3, burst));
        let (fetches, waits) = device.read(passes(4, burst));
        let least = 4 * (200 - slots as u32);
        assert!(fetches <= least * 6 / 5 && waits == 0, "{slots}, {burst}: {fetches}, {waits}");
    }
}

#[test]
fn runs_of_changing_length_do_not_hide_the_period() {
    for (seed, slots) in (0..).zip([60, 100, 150]) {
        let mut dice = Rng::with_seed(seed);
        let mut uneven = |count| {
            passes(count, 1).flat_map(|key| vec![key; dice.usize(20..40)]).collect::<Vec<_>>()
        };
        let mut device = Device::new(slots, 200);
        device.read(uneven(4));
        let (fetches, waits) = device.read(uneven(4));
        let least = 4 * (200 - slots as u32);
        assert!(fetches <= least * 5 / 4 && waits <= least / 4, "{slots}: {fetches}, {waits}");
    }
}

#[test]
fn a_stray_use_does_not_make_it_lose_count_of_an_inner_loop() {
    for seed in 0..4 {
        let mut dice = Rng::with_seed(seed);
        // Four passes over 400 allocations, and then one over 400 others. The last is used now and then.
        let mut steps = |count: usize| {
            let step = (0..400).cycle().take(4 * 400).chain(400..800);
            let uses = step.cycle().take(count * 5 * 400);
            let with_strays =
                uses.flat_map(|key| [Some(key), (dice.u8(..100) == 0).then_some(800)]);
            with_strays.flatten().collect::<Vec<_>>()
        };
        let mut device = Device::new(300, 801);
        device.read(steps(4));
        let (fetches, waits) = device.read(steps(4));
        assert!(waits <= fetches / 20, "seed {seed}: {waits} of {fetches}");
    }
}

#[test]
fn room_is_made_before_foreseen_allocations_need_it() {
    let mut device = Device::new(100, 0);
    device.residency.foresee_growth();
    (0..60).for_each(|key| device.load(Key(key)));
    let mut late = 0;
    // Each layer's output is kept until the way back.
    for _ in 0..6 {
        late = 0;
        for layer in 0..60 {
            device.read([layer]);
            late += u32::from(device.room.used + SIZE > device.room.limit * 96 / 100);
            device.load(Key(100 + layer));
            device.read([100 + layer]);
            let status = |key| Status::free(device.standings[&key]);
            let victims = device.residency.make_room_for_growth(device.room, 4 * SIZE, status);
            device.evict(victims);
        }
        for layer in (0..60).rev() {
            device.read([100 + layer, layer]);
            device.residency.note_time(Duration::ZERO, Duration::from_millis(1));
            device.residency.remove(Key(100 + layer));
            let is_away = device.standings.remove(&Key(100 + layer)) == Some(Standing::OnHost);
            *(if is_away { &mut device.room.on_host } else { &mut device.room.used }) -= SIZE;
        }
    }
    assert!(late <= 4, "{late} allocations were made on a full device");
}

#[test]
fn what_was_fetched_ahead_and_had_to_leave_is_fetched_ahead_again() {
    let mut device = Device::new(100, 200);
    device.read(passes(4, 1).chain(0..150));
    while device.standings.values().any(|&it| it != Standing::OnHost) {
        let status = |key| Status::free(device.standings[&key]);
        let victims = device.residency.choose_victims(SIZE, status);
        device.evict(victims);
    }
    // Nothing is fetched ahead of the first use, and what had only just come does not come again.
    assert_eq!(device.read((150..200).chain(0..150)).1, 2);
}

#[test]
fn fetching_ahead_ends_even_if_all_that_is_fetched_has_to_leave_at_once() {
    let mut device = Device::new(100, 200);
    device.read(passes(4, 1).chain(0..150));
    device.room = Room { limit: 400 * SIZE, used: 300 * SIZE, on_host: 300 * SIZE, ..device.room };
    let fetches = std::iter::from_fn(|| {
        let fetch = device.residency.next_fetch(device.room)?;
        device.residency.note_fetched_ahead(fetch);
        device.residency.set_standing(fetch.key, Standing::OnHost);
        Some(())
    });
    assert!((1..=200).contains(&fetches.take(1000).count()));
}

#[test]
fn uses_with_no_period_cost_what_least_recently_used_would() {
    for (seed, slots) in (0..).zip([50, 65, 80, 120]) {
        let uses = drifting(&mut Rng::with_seed(seed));
        let (fetches, _) = Device::new(slots.into(), 200).read(uses.iter().copied());
        let yardstick = least_recent(slots, 200, &uses);
        assert!(fetches <= yardstick * 11 / 10, "{slots}: {fetches} against {yardstick}");
    }
}

#[test]
fn a_scan_after_uses_with_no_period_is_foreseen_again() {
    let mut device = Device::new(120, 200);
    device.read(drifting(&mut Rng::with_seed(1)).into_iter().chain(passes(5, 1)));
    let (fetches, waits) = device.read(passes(1, 1));
    assert!(fetches <= 96 && waits == 0, "{fetches}, {waits}");
}

#[test]
fn a_loop_that_just_fits_comes_to_have_no_traffic() {
    let mut device = Device::new(200, 400);
    device.read((0..400).cycle().take(2000).chain(passes(40, 1)));
    assert_eq!(device.read(passes(2, 1)), (0, 0));
}

#[test]
fn a_loop_that_fits_only_by_the_figures_is_not_fetched_whole_at_each_pass() {
    let mut device = Device::new(100, 200);
    (device.lost, device.room.overlaps_copies) = (8 * SIZE, false);
    device.read(drifting(&mut Rng::with_seed(1)).into_iter().chain((0..97).cycle().take(97 * 5)));
    let (fetches, _) = device.read((0..97).cycle().take(97 * 10));
    assert!(fetches <= 100, "{fetches}");
}

#[test]
fn more_is_kept_free_while_the_allocator_moves_far_more_than_leaves() {
    let on_host_after = |moved_for_each: u64| {
        let mut device = Device::new(200, 200);
        for key in (200..600).map(Key) {
            device.room.moved += moved_for_each * SIZE;
            device.load(key);
        }
        device.room.on_host / SIZE
    };
    assert_eq!(on_host_after(0), on_host_after(2));
    assert!(on_host_after(20) >= on_host_after(0) + 5);
}

#[test]
fn hints_decide_what_leaves_and_what_is_fetched() {
    let mut device = Device::new(100, 200);
    device.read(passes(3, 1));
    let find = |on_host| {
        *device.standings.iter().find(|(_, it)| (**it == Standing::OnHost) == on_host).unwrap().0
    };
    let (wanted, unwanted) = (find(true), find(false));
    device.residency.expect_soon(wanted);
    device.residency.expect_never(unwanted);
    device.fetch_ahead();
    assert_eq!(device.standings[&unwanted], Standing::OnHost);
    let all = device.residency.choose_victims(u64::MAX, |key| Status::free(device.standings[&key]));
    assert_eq!(all.keys.last(), Some(&wanted));
}

#[test]
fn what_is_saved_ahead_is_dirty_and_next_to_leave() {
    let mut device = Device::new(300, 600);
    let status = |key| Status::free(device.standings[&key]);
    let saved = device.residency.save_ahead(device.room, 4 * SIZE, status);
    assert!(!saved.is_empty());
    assert_eq!(saved, device.residency.choose_victims(saved.len() as u64 * SIZE, status).keys);
    let clean = |_| Status::free(Standing::Clean);
    assert_eq!(device.residency.save_ahead(device.room, 4 * SIZE, clean), []);
    let room = Room { overlaps_copies: false, ..device.room };
    assert_eq!(device.residency.save_ahead(room, 4 * SIZE, status), []);
}

#[test]
fn an_allocation_too_small_to_pack_leaves_as_it_is() {
    for (smallest, packed, sent) in [(SIZE, 4, 0), (SIZE + 1, 0, 1)] {
        let mut residency = Residency::new();
        residency.allow_packing(Packing { smallest, ..Packing::default() });
        (0..100).for_each(|key| residency.add(Key(key), SIZE, Standing::Dirty));
        let victims = residency.choose_victims(SIZE, |_| Status::free(Standing::Dirty));
        assert_eq!((victims.to_pack.len(), victims.keys.len()), (packed, sent));
    }
}

#[test]
fn a_held_allocation_never_leaves_and_only_a_brief_hold_is_met_by_every_search() {
    for (hold, most_asked) in [(Hold::Brief, 1001), (Hold::UntilReleased, 1), (Hold::Lasting, 1)] {
        let mut residency = Residency::new();
        (0..2000).for_each(|key| residency.add(Key(key), SIZE, Standing::Dirty));
        (0..1000).for_each(|key| residency.expect_never(Key(key)));
        let asked = Cell::new(0);
        let status = |key: Key| {
            asked.set(asked.get() + 1);
            Status { standing: Standing::Dirty, hold: if key.0 < 1000 { hold } else { Hold::None } }
        };
        for _ in 0..2 {
            asked.set(0);
            assert!(residency.choose_victims(1, status).keys[0] >= Key(1000));
        }
        assert_eq!(asked.get(), most_asked, "{hold:?}");
        (0..1000).for_each(|key| residency.set_standing(Key(key), Standing::Dirty));
        let all = residency.choose_victims(u64::MAX, |_| Status::free(Standing::Dirty));
        assert_eq!(all.keys.len(), 2000);
    }
}

#[test]
fn any_calls_with_any_figures_leave_just_the_allocations_on_the_device_as_victims() {
    for seed in 0..20 {
        let (mut dice, mut residency) = (Rng::with_seed(seed), Residency::new());
        if seed % 4 > 0 {
            let (is_timed, remaps) = (seed % 2 == 0, (seed % 3 == 0).then_some(2 * SIZE));
            residency.allow_packing(Packing {
                unpack_ahead: 3 * SIZE,
                is_timed,
                remaps,
                smallest: seed % 3,
            });
        }
        let mut standings = BTreeMap::new();
        for _ in 0..2000 {
            let mut bytes = || [0, 1, SIZE, 20 * SIZE, u64::MAX][dice.usize(..5)];
            let [size, limit, reserve, used, packed, on_host, moved] = [(); 7].map(|()| bytes());
            let room = Room { limit, reserve, used, packed, on_host, moved, overlaps_copies: true };
            let key = Key(u32::MAX - dice.u32(..40));
            let standing = dice.choice(STANDINGS).unwrap();
            let status = |key| Status::free(standings[&key]);
            match dice.u32(..12) {
                0 => {
                    residency.add(key, size, standing);
                    standings.remove(&key);
                    standings.extend((size > 0).then_some((key, standing)));
                }
                1 => _ = (residency.remove(key), standings.remove(&key)),
                2 => {
                    residency.set_standing(key, standing);
                    standings.entry(key).and_modify(|it| *it = standing);
                }
                3 => residency.expect_soon(key),
                4 => residency.expect_never(key),
                5 => {
                    _ = (
                        residency.make_room(room, size, status),
                        residency.save_ahead(room, size, status),
                    )
                }
                6 => residency.next_fetch(room).into_iter().for_each(|fetch| {
                    assert!(!standings[&fetch.key].is_plain());
                    residency.make_room_ahead(room, fetch, status);
                    residency.postpone(fetch);
                }),
                7 => residency.note_use(key),
                8 => _ = residency.set_packed_size(key, packed),
                9 => residency.note_time(Duration::from_nanos(used), Duration::from_secs(moved)),
                _ => residency.note_operation([Operand { key, is_written: dice.bool() }]),
            }
        }
        let here = standings.iter().filter(|(_, it)| !it.is_on_host()).map(|(key, _)| *key);
        let mut victims = Vec::new();
        residency.choose_victims(1, |key| {
            victims.push(key);
            Status { standing: Standing::Dirty, hold: Hold::Brief }
        });
        victims.sort_unstable();
        victims.dedup();
        assert_eq!(victims, here.collect::<Vec<_>>());
    }
}

#[test]
fn among_many_small_allocations_one_request_restores_only_a_part_of_the_margin() {
    let (mut residency, count, size) = (Residency::new(), 300_000, 4096);
    (0..count).for_each(|key| residency.add(Key(key), size, Standing::Dirty));
    let limit = u64::from(count) * size;
    let room = Room { limit, used: limit, ..Room::default() };
    for (asked, most) in [(size, 512), (2000 * size, 2000)] {
        let victims = residency.make_room(room, asked, |_| Status::free(Standing::Dirty));
        assert!(victims.bytes >= asked && victims.keys.len() <= most, "{}", victims.keys.len());
    }
}

#[test]
fn a_search_asks_about_few_allocations_however_many_were_written_unreported() {
    let (mut residency, count, size) = (Residency::new(), 100_000, 4096);
    (0..count).for_each(|key| residency.add(Key(key), size, Standing::Clean));
    let (limit, asked) = (u64::from(count) * size, Cell::new(0));
    let room =
        Room { limit, used: limit, on_host: limit, overlaps_copies: true, ..Room::default() };
    let status = |_| {
        asked.update(|count| count + 1);
        Status::free(Standing::Dirty)
    };
    assert!(residency.make_room(room, size, status).bytes >= size && asked.take() <= 1024);
    assert!(!residency.save_ahead(room, limit, status).is_empty() && asked.take() <= 1536);
}

#[test]
fn new_rules_come_to_rank_every_allocation_however_many_there_are() {
    let (mut residency, count) = (Residency::new(), 80_000);
    // The last allocations are the cheapest to pack, since they are the largest.
    let size = |key| if key < count - 100 { SIZE / 4 } else { SIZE };
    (0..count).for_each(|key| residency.add(Key(key), size(key), Standing::Clean));
    (count - 100..count).for_each(|key| residency.expect_never(Key(key)));
    (0..100).for_each(|key| residency.expect_never(Key(key)));
    residency.allow_packing(Packing::default());
    (0..count / 4).for_each(|key| residency.note_use(Key(1000 + key % 2)));
    let victims = residency.choose_victims(1, |_| Status::free(Standing::Clean));
    assert!(victims.to_pack[0] >= Key(count - 100), "{victims:?}");
}

#[test]
fn with_an_outlook_steps_that_leave_out_random_experts_are_fetched_ahead() {
    for seed in 0..5 {
        let (mut dice, mut device) = (Rng::with_seed(seed), Device::new(100, 0));
        device.residency.foresee_growth();
        (0..200).for_each(|key| device.load(Key(key)));
        let mut steps = |count: usize| {
            let experts = (0..100).cycle().take(100 * count);
            let used = experts.filter(|expert| expert % 25 == 0 || dice.f32() < 0.75);
            device.read(used.flat_map(|expert| [2 * expert, 2 * expert + 1]))
        };
        steps(6);
        let (fetches, waits) = steps(10);
        assert!(waits * 6 < fetches * 5, "seed {seed}: waited for {waits} of {fetches} fetches");
    }
}

/// A fused optimizer writes a weight and its two moments into any of the three buffers that they came in.
#[test]
fn training_whose_buffers_change_their_parts_at_each_step_is_fetched_ahead() {
    for seed in 0..5 {
        let (mut dice, mut device) = (Rng::with_seed(seed), Device::new(150, 300));
        let mut layers: Vec<_> =
            (0..100).map(|it| [0, 1, 2].map(|part| Key(3 * it + part))).collect();
        for step in 0..10 {
            if step == 6 {
                (device.fetches, device.waits) = (0, 0);
            }
            let forwards_and_back = layers.iter().chain(layers.iter().rev());
            forwards_and_back.for_each(|&[weight, ..]| device.touch(weight, false));
            for layer in &mut layers {
                layer.iter().for_each(|&buffer| device.touch(buffer, true));
                layer.rotate_left(1 + usize::from(dice.u8(..8) == 0));
            }
        }
        let Device { fetches, waits, .. } = device;
        assert!(waits * 8 < fetches, "seed {seed}: waited for {waits} of {fetches} fetches");
    }
}
