//! The fault wrapper fails exactly the calls that it is told to.

use std::time::Duration;

use restow_storage::StorageError::{DeviceLost, OutOfMemory, TimedOut};
use restow_storage::faults::{Call, Fault, Faults};
use restow_storage::reorder::{Commands, ReorderDevice, ReorderStorage};
use restow_storage::{
    CopyList, CopyQueue, CopyRecorder, MappingMut, Memory, PageRequest, Storage, StorageCopy,
    StorageError, StorageRange, Timeline, Wait,
};

/// The calls of [`script`], in order.
const CALLS: [Call; 10] = {
    use Call::{Allocate, Flush, Grow, Map, Poll, Record, Shrink, Submit, Wait};
    [Allocate, Grow, Map, Flush, Record, Submit, Poll, Wait, Map, Shrink]
};

/// Copies four bytes within an arena, and returns those that arrive.
fn script(faults: &Faults, inner: ReorderStorage) -> Result<Vec<u8>, StorageError> {
    let mut queue = faults.queue(inner.queue());
    let mut storage = faults.storage(inner);
    let arena = storage.create_arena()?.id;
    storage.grow(arena, &[64 << 10])?;
    let [source, target] = [0, 256].map(|offset| StorageRange::new(arena, offset, 4));
    let mut mapping = storage.map_mut(source)?;
    mapping.copy_from_slice(&[1, 2, 3, 4]);
    mapping.finish()?;
    let list = CopyList::from_iter([StorageCopy { source, target }]);
    let until = Wait { timeline: queue.timeline().clone(), value: 1 };
    faults.recorder(&mut Commands::new()).record(&storage, &list, &until)?;
    let value = queue.submit(&storage, &list, &[])?;
    queue.timeline().reached()?;
    queue.timeline().wait(value, Duration::MAX)?;
    let bytes = storage.map(target)?.to_vec();
    storage.shrink(arena, 0)?;
    Ok(bytes)
}

fn run(fault: Fault) -> (Faults, ReorderDevice, Result<Vec<u8>, StorageError>) {
    let (faults, inner) = (Faults::new(), ReorderStorage::new());
    faults.inject(fault);
    let device = inner.device();
    let result = script(&faults, inner);
    (faults, device, result)
}

#[test]
fn each_call_can_be_failed_by_its_number_or_its_kind() {
    for (before, kind) in (0..).zip(CALLS) {
        let (faults, _, result) = run(Fault::once(TimedOut).after(before));
        assert_eq!((result, faults.calls(), faults.struck()), (Err(TimedOut), before + 1, 1));

        let of_kind = faults.calls_of(kind);
        let (faults, _, result) = run(Fault::once(OutOfMemory).on(kind).after(of_kind - 1));
        assert_eq!((result, faults.calls()), (Err(OutOfMemory), before + 1));
    }
    let (faults, _, result) = run(Fault::once(TimedOut).after(CALLS.len() as u64));
    assert_eq!((result, faults.struck()), (Ok(vec![1, 2, 3, 4]), 0));
}

#[test]
fn a_fault_lasts_for_one_call_or_until_healed_and_a_loss_for_ever() {
    for (fault, again, healed) in [
        (Fault::once(OutOfMemory), None, None),
        (Fault::for_good(OutOfMemory), Some(OutOfMemory), None),
        (Fault::once(DeviceLost).on(Call::Poll), Some(DeviceLost), Some(DeviceLost)),
    ] {
        let (faults, _, first) = run(fault);
        assert!(first.is_err());
        let mut storage = faults.storage(ReorderStorage::new());
        let request = PageRequest::new(256, Memory::Device);
        assert_eq!(storage.allocate(&request).err(), again);
        faults.heal();
        assert_eq!(storage.allocate(&request).err(), healed);
    }
}

#[test]
fn no_copy_is_running_once_a_loss_is_reported() {
    for (error, violations) in [(TimedOut, 1), (DeviceLost, 0)] {
        let (_, device, _) = run(Fault::once(error).on(Call::Wait));
        assert_eq!(device.take_violations().len(), violations);
    }
}

#[test]
fn a_corruption_flips_one_byte_of_one_submission() {
    let faults = Faults::new();
    faults.corrupt_copy(1);
    let results = [(); 3].map(|()| script(&faults, ReorderStorage::new()).unwrap());
    assert_eq!(results, [[1, 2, 3, 4], [!1, 2, 3, 4], [1, 2, 3, 4]]);
}

#[test]
fn after_a_reset_no_call_fails_and_no_copy_runs() {
    let submit = CALLS.iter().position(|&call| call == Call::Submit).unwrap() as u64;
    for (after, arrives) in [(submit, false), (submit + 1, true)] {
        let (faults, inner) = (Faults::new(), ReorderStorage::new());
        let (device, timeline) = (inner.device(), faults.timeline(inner.device().timeline()));
        faults.reset_device(after);
        assert_eq!(script(&faults, inner).unwrap() == [1, 2, 3, 4], arrives);
        faults.heal();
        assert_eq!((timeline.reached(), faults.struck()), (Ok(u64::MAX), 1));
        assert_eq!(timeline.wait(7, Duration::MAX), Ok(()));
        device.assert_clean();
    }
}
