//! Packing: what stays on the device, what crosses the link, and that nothing else is any different.

use restow::storage::Wait;
use restow::storage::packing::Contents;
use restow::storage::reorder::Commands;
use restow::storage::sim::SimStorage;
use restow::{Access, Config, Handle, Layout, Manager, NewPages, Report, Resolved};
use restow_tests::{Journal, Rng};

use crate::rig::{GIB, KIB, Lane, MIB, Rig};
use crate::spilling::options;

const SIZE: u64 = 64 * KIB;
/// Room for 32 plain allocations.
const BUDGET: u64 = 32 * SIZE + 16 * KIB;
const LAYOUTS: [Layout; 2] = [Layout::Compact, Layout::Arena];

fn config(layout: Layout) -> Config {
    Config::new().layout(layout).budget(BUDGET).spill(64 * MIB)
}

/// Each layout, with and without queues for spilling.
fn rigs() -> impl Iterator<Item = Rig> {
    LAYOUTS
        .into_iter()
        .flat_map(|layout| [false, true].map(|ahead| Rig::with(options(), config(layout), ahead)))
}

/// An allocation of bf16 floats, and the bytes that it must hold.
struct Tensor {
    handle: Handle,
    bytes: Vec<u8>,
}

impl Rig {
    fn tensor(&self, size: u64) -> Tensor {
        let handle = self.manager.reserve_moving(size, &mut self.queue.clone()).unwrap();
        let mut bytes = vec![0; size as usize];
        Contents::Bf16.fill(handle.id().get(), &mut bytes);
        self.manager.write(&handle, 0, &bytes, &mut self.queue.clone()).unwrap();
        Tensor { handle, bytes }
    }

    fn tensors(&self, count: usize) -> Vec<Tensor> {
        (0..count).map(|_| self.tensor(SIZE)).collect()
    }

    /// An operation that checks the bytes on the device. With `Access::Write` it then changes them.
    fn operate(&self, lane: &Lane, tensor: &mut Tensor, access: Access) {
        let operands = [(&tensor.handle, access)];
        let _resident = self.manager.make_resident(&operands, &mut self.queue.clone()).unwrap();
        let (mut batch, mut commands) =
            (self.manager.begin(&lane.stream).unwrap(), Commands::new());
        let at = self.manager.resolve_in(&mut batch, &tensor.handle, access).unwrap();
        commands.expect(at.page, at.offset, tensor.bytes.clone());
        if access == Access::Write {
            tensor.bytes.rotate_left(6);
            commands.write(at.page, at.offset, tensor.bytes.clone());
        }
        self.submit(lane, batch, commands);
    }

    fn passes(&self, tensors: &mut [Tensor], count: usize, access: Access) -> Report {
        let lane = self.lane();
        for _ in 0..count {
            tensors.iter_mut().for_each(|tensor| self.operate(&lane, tensor, access));
        }
        self.manager.report()
    }

    #[track_caller]
    fn assert_holds(&self, tensor: &Tensor) {
        let mut bytes = vec![0; tensor.bytes.len()];
        self.manager.read(&tensor.handle, 0, &mut bytes, &mut self.queue.clone()).unwrap();
        assert!(bytes == tensor.bytes, "{:?} has lost bytes", tensor.handle);
    }

    fn packed_so_far(&self) -> u64 {
        self.device.probe().usage().packed_bytes
    }
}

#[test]
fn weights_of_a_quarter_more_than_the_budget_are_packed_once_and_stop_crossing() {
    for rig in rigs() {
        let mut weights = rig.tensors(40);
        let (settled, packed) = (rig.passes(&mut weights, 5, Access::Read), rig.packed_so_far());
        let later = rig.passes(&mut weights, 4, Access::Read);
        assert_eq!(
            (later.crossed_bytes, rig.packed_so_far()),
            (settled.crossed_bytes, packed),
            "{later}"
        );
        assert!(later.packed_bytes >= 16 * SIZE, "{later}");
        assert!(later.peak_reserved_bytes <= BUDGET && later.peak_packed_bytes <= BUDGET);
    }
}

#[test]
fn at_twice_the_budget_under_half_as_much_crosses() {
    for ahead in [false, true] {
        let [plain, packed] = [false, true].map(|packing| {
            let rig = Rig::with(options(), config(Layout::Arena).packing(packing), ahead);
            let mut weights = rig.tensors(64);
            let before = rig.passes(&mut weights, 5, Access::Read).crossed_bytes;
            let report = rig.passes(&mut weights, 4, Access::Read);
            assert_eq!(report.crossed_bytes < report.spilled_bytes + report.fetched_bytes, packing);
            report.crossed_bytes - before
        });
        assert!(packed > 0 && packed <= plain / 2, "{packed} against {plain}");
    }
}

#[test]
fn what_is_written_at_every_step_is_packed_afresh() {
    for rig in rigs() {
        let mut state = rig.tensors(50);
        let report = rig.passes(&mut state, 5, Access::Write);
        assert!(rig.packed_so_far() >= 4 * 25 * SIZE && report.peak_reserved_bytes <= BUDGET);
        state.iter().for_each(|tensor| rig.assert_holds(tensor));
    }
}

#[test]
fn bytes_that_do_not_pack_cross_as_they_would_without_packing_and_are_seldom_measured() {
    let [plain, tried] = [false, true].map(|packing| {
        let rig = Rig::with(options(), config(Layout::Arena).packing(packing), true);
        let (state, lane) = (rig.many(64), rig.lane());
        for handle in state.iter().cycle().take(64 * 12) {
            rig.touch(handle, Access::Write);
            rig.run(&lane, handle, Access::Write);
        }
        let (report, usage) = (rig.manager.report(), rig.device.probe().usage());
        assert_eq!(report.crossed_bytes, report.spilled_bytes + report.fetched_bytes);
        assert!(
            usage.measured_bytes <= report.spilled_bytes / 10 && usage.packed_bytes == 0,
            "{usage:?}"
        );
        report.crossed_bytes
    });
    assert!(tried <= plain + plain / 50, "{tried} against {plain}");
}

#[test]
fn a_packed_allocation_is_read_and_written_without_moving_anything() {
    for (rig, records) in rigs().zip([false, true, true, false]) {
        let mut weights = rig.tensors(60);
        assert!(rig.passes(&mut weights, 3, Access::Read).packed_bytes > 0);
        let begin = || rig.manager.begin_capture(NewPages::Allow, &mut rig.queue.clone()).unwrap();
        let (recording, moves) = (records.then(begin), rig.manager.report().moves);
        for (index, weight) in weights.iter_mut().enumerate() {
            if index % 2 == 0 {
                weight.bytes[1001..1004].fill(7);
                rig.manager.write(&weight.handle, 1001, &[7; 3], &mut rig.queue.clone()).unwrap();
            }
            rig.assert_holds(weight);
        }
        assert_eq!(rig.manager.report().moves, moves);
        drop(recording);
        rig.passes(&mut weights, 2, Access::Read);
    }
}

#[test]
fn a_size_that_was_measured_is_not_trusted_after_a_write_through_a_kept_address() {
    let rig = Rig::with(options(), config(Layout::Arena), false);
    let (mut weights, queue, timeline) =
        (rig.tensors(32), rig.device.queue(), rig.device.timeline());
    let mut signal = Wait { timeline, value: 0 };
    let mut write = |weight: &mut Tensor, at: &Resolved<_>, contents: Contents| {
        let mut commands = Commands::new();
        contents.fill(signal.value, &mut weight.bytes);
        commands.write(at.page, at.offset, weight.bytes.clone());
        signal.value += 1;
        queue.execute(commands, &[], &signal).unwrap();
        rig.device.finish();
    };
    let kept: Vec<_> = weights.iter().map(|it| rig.manager.resolve(&it.handle).unwrap()).collect();
    weights.iter_mut().zip(&kept).for_each(|(weight, at)| write(weight, at, Contents::Zeros));
    // Zeros pack so well that most of the allocations that are measured for this request can stay.
    let generation = rig.manager.generation();
    let _first = rig.tensor(3 * SIZE);
    let moved = rig.manager.moved_since(generation).unwrap();
    let usage = rig.device.probe().usage();
    assert!(usage.measured_bytes >= usage.packed_bytes + 4 * SIZE, "{usage:?}");
    for (weight, at) in weights.iter_mut().zip(&kept) {
        if !moved.contains(&weight.handle.id()) {
            write(weight, at, Contents::Bf16);
        }
    }
    let _more = rig.tensors(16);
    rig.passes(&mut weights, 1, Access::Read);
}

#[test]
fn an_operand_with_no_room_beside_its_packed_copy_still_comes_back() {
    for rig in rigs() {
        let (mut large, lane) = (rig.tensor(28 * SIZE), rig.lane());
        rig.journal.set_budget(Some(4 * BUDGET));
        rig.manager.set_budget(Some(4 * BUDGET)).unwrap();
        rig.sleep();
        assert!(rig.manager.report().crossed_bytes < 21 * SIZE);
        rig.journal.set_budget(Some(BUDGET));
        rig.manager.set_budget(Some(BUDGET)).unwrap();
        rig.operate(&lane, &mut large, Access::Read);
    }
}

#[test]
fn the_host_s_cap_admits_as_much_as_without_packing_and_all_of_it_can_be_used() {
    for layout in LAYOUTS {
        let [plain, packed] = [false, true].map(|packing| {
            let rig = Rig::with(options(), config(layout).spill(60 * SIZE).packing(packing), true);
            let mut tensors = Vec::new();
            while rig.manager.reserve_moving(SIZE, &mut rig.queue.clone()).is_ok() {
                tensors.push(rig.tensor(SIZE));
            }
            let report = rig.passes(&mut tensors, 2, Access::Write);
            assert_eq!((report.peak_packed_bytes > 0, report.packed_bytes), (packing, 0));
            assert!(report.peak_host_bytes <= 60 * SIZE);
            tensors.len()
        });
        assert!(packed >= plain, "{layout}: {packed} against {plain}");
    }
}

#[test]
fn a_lower_budget_is_met_with_packed_copies_in_the_way() {
    for rig in rigs() {
        let mut weights = rig.tensors(40);
        for budget in [BUDGET, 24 * SIZE, 9 * SIZE] {
            rig.manager.set_budget(Some(budget)).unwrap();
            rig.manager.cleanup(&mut rig.queue.clone()).unwrap();
            assert!(rig.manager.report().reserved_bytes <= budget);
            assert!(rig.passes(&mut weights, 2, Access::Read).packed_bytes > 0);
        }
    }
}

#[test]
fn sleep_and_wake_cross_packed_and_unchanged_bytes_are_not_copied_again() {
    let plain = [Layout::Compact, Layout::Arena, Layout::Adaptive]
        .map(|it| Rig::on(options(), Config::new().layout(it)));
    for rig in plain.into_iter().chain(rigs()) {
        let mut weights = rig.tensors(24);
        assert_eq!(rig.manager.sleep(&mut rig.queue.clone()).unwrap().reserved_bytes, 0);
        rig.manager.wake(&mut rig.queue.clone()).unwrap();
        let awake = rig.passes(&mut weights, 1, Access::Read);
        assert_eq!((awake.spilled_bytes, awake.fetched_bytes), (24 * SIZE, 24 * SIZE));
        assert_eq!((awake.parked_bytes, awake.packed_bytes), (0, 0));
        assert!(awake.crossed_bytes <= 2 * 24 * SIZE * 70 / 100, "{awake}");
        rig.sleep();
        let copied = rig.manager.report().spilled_bytes - awake.spilled_bytes;
        assert_eq!(copied, if awake.host_cap.is_some() { 0 } else { 24 * SIZE });
        weights.iter().for_each(|weight| rig.assert_holds(weight));
    }
}

#[test]
fn a_recording_that_forbids_device_pages_still_gets_host_memory() {
    for rig in rigs() {
        let (mut weights, queue) = (rig.tensors(24), &mut rig.queue.clone());
        rig.sleep();
        let _recording = rig.manager.begin_capture(NewPages::Forbid, queue).unwrap();
        // Each write needs room on the host for the plain bytes.
        for weight in &mut weights {
            weight.bytes[..64].fill(7);
            rig.manager.write(&weight.handle, 0, &weight.bytes[..64], queue).unwrap();
        }
        weights.iter().for_each(|weight| rig.assert_holds(weight));
    }
}

#[test]
fn a_sleep_packs_nothing_into_a_freed_range_that_an_open_batch_uses() {
    for rig in rigs() {
        let (mut weights, lane) = (rig.tensors(31), rig.lane());
        let mut batch = rig.manager.begin(&lane.stream).unwrap();
        for weight in weights.drain(28..) {
            rig.manager.resolve_in(&mut batch, &weight.handle, Access::Read).unwrap();
        }
        rig.sleep();
        rig.submit(&lane, batch, Commands::new());
        weights.iter().for_each(|weight| rig.assert_holds(weight));
    }
}

#[test]
fn a_new_hook_hears_of_the_packed_copies() {
    let rig = Rig::with(options(), config(Layout::Compact), true);
    let mut weights = rig.tensors(60);
    rig.passes(&mut weights, 3, Access::Read);
    let journal = Journal::of(&rig.manager);
    assert_eq!(
        journal.packed_bytes().div_ceil(SIZE),
        rig.manager.report().packed_bytes.div_ceil(SIZE)
    );
    rig.passes(&mut weights, 2, Access::Read);
    journal.assert_valid();
}

/// The bytes that cross, move and are packed in each settled step of decoding, in a `share` of its weights.
fn decode(layout: Layout, share: f64, contents: Contents) -> [f64; 3] {
    let sizes = [32, 32, 32, 32, 96, 96, 96].repeat(14).into_iter().map(|size| size * MIB);
    let (storage, total) =
        (SimStorage::new().with_contents(contents), sizes.clone().sum::<u64>() as f64);
    let ([mut queue, fetch, copy_out], probe) =
        ([(); 3].map(|()| storage.queue()), storage.probe());
    let config = Config::new().layout(layout).budget((total * share) as u64).spill(64 * GIB);
    let manager =
        Manager::new(storage, config).unwrap().with_spill_queues(fetch, copy_out).unwrap();
    let mut operate = |operands: &[_], size| {
        let _resident = manager.make_resident(operands, &mut queue).unwrap();
        let result = manager.reserve_moving(size, &mut queue).unwrap();
        manager.resolve_for(&result, Access::Overwrite).unwrap();
        result
    };
    let weights: Vec<_> = sizes.map(|size| operate(&[], size)).collect();
    let mut figures_after = |steps| {
        for weight in weights.iter().cycle().take(steps * weights.len()) {
            operate(&[(weight, Access::Read)], 16 * KIB);
        }
        let report = manager.report();
        [report.crossed_bytes, report.moved_bytes, probe.usage().packed_bytes]
    };
    let (before, after) = (figures_after(5), figures_after(10));
    [0, 1, 2].map(|at| (after[at] - before[at]) as f64 / 10.0 / total)
}

#[test]
fn decoding_crosses_little_more_than_does_not_fit_packed() {
    for (layout, share) in
        LAYOUTS.into_iter().flat_map(|it| [0.8, 0.67, 0.5, 0.3].map(|share| (it, share)))
    {
        let [crossed, moved, packed] = decode(layout, share, Contents::Bf16);
        let [plain, ..] = decode(layout, share, Contents::Random);
        println!(
            "{layout} at {share}: {crossed:.3} cross, against {plain:.3}; {moved:.2} move; {packed:.2} are packed"
        );
        // What is fetched ahead and kept free, and a few of the largest weights, come to 0.09 of the weights.
        // The compact layout also loses the ends of its pages.
        let (windows, floor) = if layout == Layout::Arena { (0.09, 0.0) } else { (0.11, 0.005) };
        assert!(crossed <= f64::max(0.685 - share + windows, floor), "{layout} at {share}");
        assert!(moved <= 0.25 && packed <= 0.02, "{layout} at {share}");
    }
}

/// The bytes that cross while `sizes` are loaded, and read in turn for some steps in half their memory.
fn crossed_in_half(layout: Layout, sizes: &[u64], steps: usize, contents: Contents) -> f64 {
    let storage = SimStorage::new().with_contents(contents);
    let [mut queue, fetch, copy_out] = [(); 3].map(|()| storage.queue());
    let budget = sizes.iter().sum::<u64>() / 2;
    let manager =
        Manager::new(storage, Config::new().layout(layout).budget(budget).spill(64 * GIB));
    let manager = manager.unwrap().with_spill_queues(fetch, copy_out).unwrap();
    let load = |&size: &u64| {
        let weight = manager.reserve_moving(size, &mut queue).unwrap();
        manager.resolve_for(&weight, Access::Overwrite).map(|_| weight).unwrap()
    };
    let weights: Vec<_> = sizes.iter().map(load).collect();
    for weight in weights.iter().cycle().take(steps * weights.len()) {
        drop(manager.make_resident(&[(weight, Access::Read)], &mut queue).unwrap());
    }
    let report = manager.report();
    assert!(report.peak_reserved_bytes <= budget && report.driver_bytes <= 4 * budget, "{report}");
    report.crossed_bytes as f64
}

#[test]
fn packing_gains_in_both_layouts_with_weights_of_one_size_or_with_one_far_larger() {
    let with_an_embedding = [vec![250 * MIB], vec![24 * MIB; 100]].concat();
    for (sizes, steps) in
        [(vec![16 * MIB; 48], 4), (vec![16 * MIB; 200], 12), (with_an_embedding, 12)]
    {
        for layout in LAYOUTS {
            let [plain, f32, bf16] = [Contents::Random, Contents::F32, Contents::Bf16]
                .map(|contents| crossed_in_half(layout, &sizes, steps, contents));
            let shares = [f32 / plain, bf16 / plain];
            assert!(
                shares[0] <= 0.95 && shares[1] <= if steps < 12 { 0.8 } else { 0.7 },
                "{layout}, {}: {shares:?}",
                sizes.len()
            );
        }
    }
}

#[test]
fn an_operation_of_thousands_of_packed_operands_moves_little_more_than_them() {
    for (layout, count) in LAYOUTS.into_iter().flat_map(|it| [(it, 500), (it, 2000)]) {
        let storage = SimStorage::new().with_contents(Contents::Bf16);
        let (queue, rng) = (&mut storage.queue(), &mut Rng::new(count));
        let config = Config::new().layout(layout).budget(count * 150 * KIB).spill(u64::MAX);
        let manager = Manager::new(storage, config).unwrap();
        let reserve = |_| manager.reserve_moving(1 + rng.below(256 * KIB), queue).unwrap();
        let all: Vec<_> = (0..3 * count).map(reserve).collect();
        for turn in 0..9 {
            let access = [Access::Read, Access::Write][turn % 2];
            let operands: Vec<_> =
                all[turn % 3..].iter().step_by(3).map(|it| (it, access)).collect();
            let before = manager.report().moved_bytes;
            drop(manager.make_resident(&operands, queue).unwrap());
            let moved = manager.report().moved_bytes - before;
            assert!(moved <= count * 256 * KIB, "{layout}, {count} operands, turn {turn}: {moved}");
        }
    }
}
