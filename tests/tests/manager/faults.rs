//! Fails every call into the back end in turn. The model checks that no byte is lost while the
//! device lives, that nothing is freed under running work, and that nothing leaks.

use std::panic::catch_unwind;

use restow::Layout;
use restow::storage::faults::{Call, Fault, Faults};
use restow::storage::packing::Contents;
use restow::storage::reorder::ReorderStorage;
use restow::storage::{CopyQueue, StorageError};
use restow::{Access, Config, Error, Manager};
use restow_tests::{Kind, Model, Op, Rng, Setup};

use crate::rig::{KIB, MIB};
use crate::spilling::options;

const WORKLOADS: u64 = 3;
const STEPS: usize = 170;

/// Grows, fragments, and then does a little of everything.
fn workload(seed: u64) -> Vec<Op> {
    let mut rng = Rng::new(seed);
    let op = |step| {
        let any = Op::from_bytes([0, 1, 2].map(|_| rng.any() as u8));
        let kind = match (step % 85, any.kind) {
            (0..20, _) => Kind::Reserve,
            (20..26, _) => Kind::Submit,
            (26 | 70, _) => Kind::FreeMany,
            (27, _) => Kind::Record,
            (45, _) => Kind::Pass,
            (50, _) | (_, Kind::Fault) => Kind::Read,
            (75, _) => Kind::Cleanup,
            (_, kind) => kind,
        };
        Op { kind, ..any }
    };
    (0..STEPS).map(op).collect()
}

/// The same, with a sleep before each run of operations, and few pins to keep anything on the device.
fn spilling_workload(seed: u64) -> Vec<Op> {
    let op = |(step, op): (usize, Op)| match (step % 85, op.kind) {
        (28 | 29 | 55 | 56, _) => Op { kind: Kind::Sleep, ..op },
        (30..44 | 57..69, _) | (_, Kind::Guard | Kind::Capture | Kind::Budget) => {
            Op { kind: Kind::Operate, ..op }
        }
        _ => op,
    };
    workload(seed).into_iter().enumerate().map(op).collect()
}

/// Captures, sleeps and replays, with few other pins, so that an arena's memory goes back and returns.
fn sleeping_workload(seed: u64) -> Vec<Op> {
    let op = |(step, op): (usize, Op)| match (step % 85, op.kind) {
        (28..31, _) => Op { kind: Kind::Capture, ..op },
        (31..40 | 52..60, _) => Op { kind: Kind::Submit, ..op },
        (40..43 | 60..63, _) => Op { kind: Kind::Sleep, ..op },
        (26 | 70, _)
        | (_, Kind::Guard | Kind::Capture | Kind::Bind | Kind::Map | Kind::Operate) => {
            Op { kind: Kind::Replay, ..op }
        }
        _ => op,
    };
    workload(seed).into_iter().take(85).enumerate().map(op).collect()
}

fn sweep(layout: Layout, unused: &[Call]) {
    sweep_from(Setup::new, workload, layout, unused);
}

fn sweep_from(
    setup: fn(u64) -> Setup,
    workload: fn(u64) -> Vec<Op>,
    layout: Layout,
    unused: &[Call],
) {
    use Call::{Allocate, Flush, Grow, Map, Poll, Record, Shrink, Submit, Wait};
    let mut missed = vec![Allocate, Grow, Shrink, Map, Flush, Submit, Record, Wait, Poll];
    let (mut cases, mut failed) = (0, Vec::new());
    for seed in 0..WORKLOADS {
        let (mut setup, ops) = (setup(seed).roomy(), workload(seed));
        (setup.layout, setup.lazy, setup.poison) =
            (layout, seed == 1 && layout != Layout::Stable, seed == 2);
        let mut model = Model::new(setup.clone());
        ops.iter().for_each(|&op| model.step(op));
        missed.retain(|&call| model.faults().calls_of(call) == 0);
        let opening = Model::new(setup.clone()).faults().calls();

        // Loss is for good by its nature.
        let faults = [StorageError::OutOfMemory, StorageError::TimedOut]
            .map(|error| [Fault::once(error.clone()), Fault::for_good(error)]);
        for fault in faults.into_iter().flatten().chain([Fault::once(StorageError::DeviceLost)]) {
            for call in 0..model.faults().calls() - opening {
                let case = || {
                    let mut model = Model::new(setup.clone());
                    model.faults().inject(fault.clone().after(call));
                    ops.iter().for_each(|&op| model.step(op));
                    assert!(model.faults().struck() > 0);
                    model.finish()
                };
                failed.extend(catch_unwind(case).err().map(|_| (seed, call, fault.clone())));
                cases += 1;
            }
        }
    }
    println!("{layout}: {cases} cases");
    assert!(failed.is_empty(), "{} cases failed, first {:?}", failed.len(), failed[0]);
    assert!(missed.iter().all(|call| unused.contains(call)), "never called: {missed:?}");
}

#[test]
fn any_call_may_fail_in_the_compact_layout() {
    sweep(Layout::Compact, &[Call::Grow, Call::Shrink]);
}

#[test]
fn any_call_may_fail_in_the_arena() {
    sweep(Layout::Arena, &[]);
}

#[test]
fn any_call_may_fail_in_the_stable_layout() {
    sweep(Layout::Stable, &[Call::Record]);
}

#[test]
fn any_call_may_fail_while_allocations_are_spilled() {
    let setup = |seed| {
        let mut setup = Setup::spilling(seed);
        (setup.budget, setup.spill) = (Some(6 << 10), Some(MIB));
        setup
    };
    let fetches = |seed| Model::new(setup(seed).roomy()).run(spilling_workload(seed)).fetched_bytes;
    let fetched: Vec<_> = (0..WORKLOADS).map(fetches).collect();
    assert!(fetched.iter().filter(|&&bytes| bytes > 0).count() >= 2, "{fetched:?}");
    sweep_from(
        setup,
        spilling_workload,
        Layout::Compact,
        &[Call::Grow, Call::Shrink, Call::Record],
    );
    sweep_from(setup, spilling_workload, Layout::Arena, &[Call::Record]);
}

/// Loads floats, works on them, reads and writes some where they are, and sleeps once.
fn packing_workload(seed: u64) -> Vec<Op> {
    let op = |(step, op): (usize, Op)| {
        let kind = match step {
            0..48 => [Kind::Reserve, Kind::Write, Kind::Write, Kind::Submit][step % 4],
            64 | 65 => Kind::Sleep,
            _ => {
                [Kind::Operate, Kind::Submit, Kind::Operate, Kind::Read, Kind::Operate, Kind::Write]
                    [step % 6]
            }
        };
        Op { kind, ..op }
    };
    workload(seed).into_iter().take(85).enumerate().map(op).collect()
}

#[test]
fn any_call_may_fail_while_allocations_are_packed() {
    let setup = |seed| {
        let mut setup = Setup::packing(seed);
        (setup.budget, setup.spill) = (Some(24 << 10), Some(MIB));
        setup
    };
    let unpacks = |seed| Model::new(setup(seed).roomy()).run(packing_workload(seed)).unpacked_bytes;
    let unpacked: Vec<_> = (0..WORKLOADS).map(unpacks).collect();
    assert!(unpacked.iter().filter(|&&bytes| bytes > 0).count() >= 2, "{unpacked:?}");
    sweep_from(setup, packing_workload, Layout::Compact, &[Call::Grow, Call::Shrink, Call::Record]);
    sweep_from(setup, packing_workload, Layout::Arena, &[Call::Record]);
}

/// Loads 36 weights into room for 24, and uses each twice. A call that fails is made again. `fault` strikes from
/// the moment that the device is full. Returns the calls since then, and how many pages are left.
fn merge_pages(fault: Option<Fault>) -> (u64, u64) {
    const SIZE: u64 = 16 * KIB;
    let (storage, faults) = (ReorderStorage::with_options(options()), Faults::new());
    let (device, queue) = (storage.device(), &mut faults.queue(storage.queue()));
    let config = Config::new().budget(24 * SIZE + 4 * KIB).spill(64 * MIB);
    let manager = Manager::new(faults.storage(storage), config).unwrap();
    let (mut weights, mut calls_before) = (Vec::new(), 0);
    for index in 0..36 {
        if index == 24 {
            calls_before = faults.calls();
            fault.iter().for_each(|fault| faults.inject(fault.clone()));
        }
        let mut bytes = vec![0; SIZE as usize];
        Contents::Bf16.fill(index, &mut bytes);
        let weight = twice(|| manager.reserve_moving(SIZE, queue));
        twice(|| manager.write(&weight, 0, &bytes, queue));
        weights.push((weight, bytes));
    }
    for (weight, _) in weights.iter().chain(&weights) {
        drop(twice(|| manager.make_resident(&[(weight, Access::Read)], queue)));
    }
    let (calls, report) = (faults.calls() - calls_before, manager.report());
    assert!(report.peak_reserved_bytes <= 24 * SIZE + 4 * KIB, "{report}");
    assert_eq!(report.budget, Some(24 * SIZE + 4 * KIB));
    for (weight, bytes) in &weights {
        let mut found = vec![0; SIZE as usize];
        twice(|| manager.read(weight, 0, &mut found, queue));
        assert!(found == *bytes);
    }
    manager.check_invariants();
    drop(manager);
    device.assert_clean();
    (calls, report.pools[0].pages)
}

#[track_caller]
fn twice<T>(mut call: impl FnMut() -> Result<T, Error>) -> T {
    call().or_else(|_| call()).unwrap()
}

#[test]
fn any_call_may_fail_while_small_pages_are_merged() {
    let (calls, pages) = merge_pages(None);
    println!("{} cases", 2 * calls);
    assert!(pages <= 12, "{pages} pages");
    for error in [StorageError::OutOfMemory, StorageError::TimedOut] {
        (0..calls).for_each(|call| _ = merge_pages(Some(Fault::once(error.clone()).after(call))));
    }
}

#[test]
fn any_call_may_fail_while_captures_sleep() {
    let setup = |seed| {
        let mut setup = Setup::new(seed).roomy();
        (setup.layout, setup.budget) = (Layout::Arena, None);
        setup
    };
    let slept = |seed| Model::new(setup(seed)).run(sleeping_workload(seed)).sleeping_captures;
    assert!((0..WORKLOADS).map(slept).sum::<u64>() > 0);
    sweep_from(setup, sleeping_workload, Layout::Arena, &[Call::Record]);
}

#[test]
fn any_call_may_fail_while_allocations_grow() {
    fn growing_workload(seed: u64) -> Vec<Op> {
        let op = |(step, op): (usize, Op)| match (step, op.kind) {
            (28.., _) if step % 2 == 0 => Op { kind: Kind::Resize, ..op },
            (_, Kind::Guard | Kind::Capture | Kind::Bind | Kind::Use) => {
                Op { kind: Kind::Write, ..op }
            }
            _ => op,
        };
        workload(seed).into_iter().take(85).enumerate().map(op).collect()
    }
    let grown = |seed| Model::new(Setup::new(seed).roomy()).run(growing_workload(seed)).growths;
    assert!((0..WORKLOADS).map(grown).sum::<u64>() > 10);
    let unused = [Call::Grow, Call::Shrink, Call::Record];
    for layout in [Layout::Compact, Layout::Arena] {
        sweep_from(Setup::new, growing_workload, layout, &unused);
        sweep_from(Setup::spilling, growing_workload, layout, &unused);
    }
}

#[test]
fn any_call_may_fail_in_the_adaptive_layout() {
    sweep(Layout::Adaptive, &[Call::Grow, Call::Shrink]);
}

#[test]
fn any_call_may_fail_in_the_exclusive_layout() {
    sweep(Layout::Exclusive, &[Call::Grow, Call::Shrink, Call::Record]);
}

/// Shuts a manager down with an upload in flight. Returns how, and the bytes left with the driver.
fn shut_down_under(fault: Fault) -> (Result<(), Error>, u64) {
    let (storage, faults) = (ReorderStorage::new(), Faults::new());
    let (device, mut queue) = (storage.device(), faults.queue(storage.queue()));
    let manager = Manager::new(faults.storage(storage), Config::new()).unwrap();
    manager.write(&manager.reserve(8).unwrap(), 0, &[1; 8], &mut queue).unwrap();
    assert_eq!(device.pending(), 1);
    faults.inject(fault);
    let outcome = manager.shutdown().map(drop);
    device.assert_clean();
    (outcome, device.probe().usage().held_bytes)
}

#[test]
fn shutting_down_frees_everything_unless_work_may_still_be_running() {
    assert_eq!(shut_down_under(Fault::once(StorageError::TimedOut)), (Ok(()), 0));
    assert_eq!(shut_down_under(Fault::once(StorageError::DeviceLost)), (Ok(()), 0));
    let (outcome, leaked) = shut_down_under(Fault::for_good(StorageError::TimedOut));
    assert!(outcome == Err(Error::TimedOut) && leaked > 0);
}

#[test]
fn once_any_call_has_said_that_the_device_is_lost_all_that_need_it_say_so() {
    for call in [Call::Allocate, Call::Map, Call::Flush, Call::Submit, Call::Wait, Call::Poll] {
        let (storage, faults) = (ReorderStorage::new(), Faults::new());
        let mut queue = faults.queue(storage.queue());
        let manager = Manager::new(faults.storage(storage), Config::new()).unwrap();
        let [handle, idle] = [8, 8].map(|size| manager.reserve(size).unwrap());
        faults.inject(Fault::once(StorageError::DeviceLost).on(call));
        let written = manager.write(&handle, 0, &[1; 8], &mut queue);
        assert_eq!(written.and_then(|()| manager.wait(&handle)), Err(Error::DeviceLost));
        assert_eq!(manager.reserve(8).err(), Some(Error::DeviceLost), "{call:?}");
        assert_eq!(manager.resolve(&idle).err(), Some(Error::DeviceLost), "{call:?}");
        assert_eq!(manager.poll(), Err(Error::DeviceLost), "{call:?}");
    }
}

#[test]
fn an_operand_that_a_failed_operation_left_unfilled_is_not_packed_from_its_block() {
    const SIZE: u64 = 64 * KIB;
    let (storage, faults) = (ReorderStorage::with_options(options()), Faults::new());
    let (device, queue) = (storage.device(), &mut faults.queue(storage.queue()));
    let config = Config::new().layout(Layout::Arena).budget(32 * SIZE + 16 * KIB).spill(64 * MIB);
    let manager = Manager::new(faults.storage(storage), config).unwrap();
    let tensor = |queue: &mut dyn CopyQueue<_>| {
        let (handle, mut bytes) = (manager.reserve_moving(SIZE, queue).unwrap(), [0; SIZE as _]);
        Contents::Bf16.fill(handle.id().get(), &mut bytes);
        manager.write(&handle, 0, &bytes, queue).map(|()| (handle, bytes.to_vec())).unwrap()
    };
    let mut tensors: Vec<_> = (0..32).map(|_| tensor(queue)).collect();
    // The first is measured, finds no room to be packed in, and leaves as it is.
    manager.sleep(queue).unwrap();
    tensors.extend((0..4).map(|_| tensor(queue)));
    // It gets a block with no copy, and then the fetch of the second fails.
    let operands = [(&tensors[0].0, Access::Overwrite), (&tensors[1].0, Access::Read)];
    faults.inject(Fault::once(StorageError::TimedOut).on(Call::Submit));
    assert_eq!(manager.make_resident(&operands, queue).err(), Some(Error::TimedOut));
    assert!(manager.location(&tensors[0].0).is_ok());
    tensors.extend((0..36).map(|_| tensor(queue)));
    for (handle, bytes) in &tensors {
        let mut found = vec![0; bytes.len()];
        manager.read(handle, 0, &mut found, queue).unwrap();
        assert!(found == *bytes, "{handle:?} has lost bytes");
    }
    device.assert_clean();
}

#[test]
fn a_request_whose_wait_times_out_leaves_the_range_with_the_work_that_still_uses_it() {
    let (storage, faults) = (ReorderStorage::new(), Faults::new());
    let mut queue = faults.queue(storage.queue());
    let manager = Manager::new(faults.storage(storage), Config::new().budget(7 * MIB)).unwrap();
    manager.write(&manager.reserve(4 * MIB).unwrap(), 0, &[1; 8], &mut queue).unwrap();
    faults.inject(Fault::once(StorageError::TimedOut).on(Call::Wait));
    assert_eq!(manager.reserve_moving(4 * MIB, &mut queue).err(), Some(Error::TimedOut));
    assert!(matches!(manager.reserve(4 * MIB), Err(Error::Full(it)) if it.pending == 4 * MIB));
}
