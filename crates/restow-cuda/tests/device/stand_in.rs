//! Failures of the driver, which only the stand-in can inject, and its several devices.

use std::ffi::{CStr, c_char};

use restow::storage::StorageError::{DeviceLost, Driver, Invalid, OutOfMemory};
use restow::storage::packing::{Contents, PackJob};
use restow::storage::{CopyList, CopyQueue, Memory, PageRequest, Storage, StorageCopy};
use restow::storage::{StorageError, StorageRange, Timeline};
use restow_cuda::{CudaDevice, OpenError};

use crate::rig::{Gate, MIB, PATIENCE, one_copy, page, part, point, run};

const INVALID_VALUE: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;

struct Controls {
    fail: unsafe extern "C" fn(*const c_char, u32, u32),
    heal: extern "C" fn() -> bool,
    objects: extern "C" fn() -> usize,
}

impl Controls {
    fn new() -> Self {
        let device = CudaDevice::open(0).unwrap();
        // SAFETY: these are the stand-in's types.
        unsafe {
            Self {
                fail: device.function("stand_in_fail").unwrap(),
                heal: device.function("stand_in_heal").unwrap(),
                objects: device.function("stand_in_objects").unwrap(),
            }
        }
    }

    fn fail(&self, function: Option<&CStr>, after: u32, error: u32) {
        // SAFETY: it copies the name.
        unsafe { (self.fail)(function.map_or(std::ptr::null(), CStr::as_ptr), after, error) };
    }
}

/// A refused call changed nothing, so it works the second time.
fn again<T>(mut call: impl FnMut() -> Result<T, StorageError>) -> Result<T, StorageError> {
    match call() {
        Err(OutOfMemory | Driver(_)) => Ok(call().unwrap()),
        first => first,
    }
}

fn open(index: usize) -> Result<CudaDevice, StorageError> {
    CudaDevice::open(index).map_err(|error| match error {
        OpenError::Storage(error) => error,
        error => panic!("{error}"),
    })
}

/// Packs bytes, and unpacks them at another place.
fn packed_trip(index: usize) -> Result<(), StorageError> {
    let device = again(|| open(index))?;
    let (mut storage, mut queue) = (device.storage(), again(|| device.copy_queue())?);
    let mut page = |memory| {
        let page = again(|| storage.allocate(&PageRequest::new(MIB, memory)))?;
        Ok(StorageRange::new(page.id, 0, 64 << 10))
    };
    let (host, plain) = (page(Memory::Readback)?, page(Memory::Device)?);
    let [packed, unpacked] = [1, 2].map(|nth| part(plain, nth * plain.size, plain.size));
    let mut bytes = vec![0; plain.size as usize];
    Contents::Bf16.fill(1, &mut bytes);
    storage.map_mut(host)?.copy_from_slice(&bytes);

    again(|| queue.submit(&storage, &one_copy(host, plain), &[]))?;
    let jobs = [PackJob::Pack { plain, packed }, PackJob::Unpack { packed, plain: unpacked }];
    let sizes = again(|| queue.submit_packing(&storage, &jobs, &[]))?.sizes;
    let value = again(|| queue.submit(&storage, &one_copy(unpacked, host), &[]))?;
    again(|| queue.timeline().wait(value, PATIENCE))?;
    assert!(*storage.map(host)? == *bytes);
    assert!(matches!(again(|| sizes.get())?.as_deref(), Some([44_000..46_000])));
    Ok(())
}

/// Sends bytes through every kind of memory, and swaps its halves, which would show a list that ran twice.
fn round_trip(index: usize) -> Result<(), StorageError> {
    let device = again(|| open(index))?;
    let (mut storage, mut queue) = (device.storage(), again(|| device.copy_queue())?);
    let mut stream = again(|| device.stream())?;
    let size = 2 * MIB;
    let mut page = |memory| {
        let page = again(|| storage.allocate(&PageRequest::new(size, memory)))?;
        Ok(StorageRange::new(page.id, 0, size))
    };
    let (host, mut middle) = (page(Memory::Readback)?, page(Memory::Device)?);
    if storage.limits().arena.is_some() {
        middle.page = again(|| storage.create_arena())?.id;
        again(|| storage.grow(middle.page, &[size, size]))?;
        again(|| storage.shrink(middle.page, size))?;
    }
    let mut mapping = storage.map_mut(host)?;
    mapping.chunks_mut(MIB as usize).zip(1..).for_each(|(half, byte)| half.fill(byte));
    drop(mapping);

    let mut list = one_copy(host, middle);
    for (from, to) in [(0, MIB), (MIB, 0)] {
        list.barrier();
        list.push(StorageCopy { source: part(middle, from, MIB), target: part(host, to, MIB) });
    }
    let mut graph = again(|| stream.capture(|_| Ok(())))?;
    let signal = point(&stream, 1);
    // SAFETY: the graph is empty.
    again(|| stream.submit(&[], &signal, |work| unsafe { work.run_graph(&mut graph) }))?;
    let value = again(|| queue.submit(&storage, &list, std::slice::from_ref(&signal)))?;
    again(|| queue.timeline().wait(value, PATIENCE))?;
    let mapping = storage.map(host)?;
    assert_eq!((mapping.first(), mapping.last()), (Some(&2), Some(&1)));
    Ok(())
}

#[test]
fn each_call_may_fail_in_turn_with_no_wrong_byte_and_no_leak() {
    // Only the list's second and third copy and its event come after work that has started.
    fail_each_call(round_trip, 3);
}

#[test]
fn each_call_of_packing_may_fail_in_turn() {
    // Only the second job and the three submissions' events come after work that has started.
    fail_each_call(packed_trip, 4);
}

fn fail_each_call(script: fn(usize) -> Result<(), StorageError>, expected_losses: u32) {
    let controls = Controls::new();
    for (index, error) in [(0, OUT_OF_MEMORY), (0, INVALID_VALUE), (1, OUT_OF_MEMORY)] {
        let (mut calls, mut losses, before) = (0, 0, (controls.objects)());
        loop {
            controls.fail(None, calls, error);
            let outcome = script(index);
            assert!(matches!(outcome, Ok(()) | Err(DeviceLost)), "call {calls}: {outcome:?}");
            losses += u32::from(outcome.is_err());
            if !(controls.heal)() {
                break;
            }
            assert_eq!((controls.objects)(), before, "call {calls} leaked");
            calls += 1;
        }
        assert!(calls > 30 && losses == expected_losses, "{calls} calls, {losses} losses");
    }
}

#[test]
fn a_piece_that_the_driver_would_not_unmap_goes_with_the_next_change() {
    let (controls, device) = (Controls::new(), CudaDevice::open(0).unwrap());
    let mut storage = device.storage();
    let (arena, free) = (storage.create_arena().unwrap().id, storage.headroom().unwrap());
    storage.grow(arena, &[2 * MIB; 3]).unwrap();
    controls.fail(Some(c"cuMemUnmap"), 1, INVALID_VALUE);
    storage.shrink(arena, 0).unwrap();
    assert_eq!(storage.headroom(), Some(free - 4 * MIB));
    assert!(matches!(storage.shrink(arena, 2 * MIB), Err(Invalid(_))));
    storage.grow(arena, &[6 * MIB]).unwrap();
    assert_eq!(storage.headroom(), Some(free - 6 * MIB));
}

#[test]
fn without_virtual_memory_a_page_released_beside_work_goes_before_the_next_is_made() {
    let device = CudaDevice::open(1).unwrap();
    let (mut storage, mut stream) = (device.storage(), device.stream().unwrap());
    let held = page(&mut storage, 8 * MIB, Memory::Device);
    let (free, gate) = (storage.headroom(), Gate::close(&device, &mut stream, 1));
    storage.release(held.page);
    assert_eq!(storage.headroom(), free);
    gate.open();
    page(&mut storage, 8 * MIB, Memory::Device);
    assert_eq!(storage.headroom(), free);
}

#[test]
fn a_wave_of_thousands_of_copies_is_one_launch() {
    let (controls, device) = (Controls::new(), CudaDevice::open(0).unwrap());
    let (mut storage, mut queue) = (device.storage(), device.copy_queue().unwrap());
    let pages = [(); 2].map(|()| page(&mut storage, 4 * MIB, Memory::Device));
    let copies = (0..16_384).map(|nth| pages.map(|page| part(page, 256 * nth, 100)));
    let list = copies.map(|[source, target]| StorageCopy { source, target }).collect();
    controls.fail(Some(c"cuLaunchKernel"), 1, INVALID_VALUE);
    run(&storage, &mut queue, &list).unwrap();
    assert!(!(controls.heal)());
}

#[test]
fn an_error_names_its_function_and_its_code() {
    let (controls, device) = (Controls::new(), CudaDevice::open(0).unwrap());
    controls.fail(Some(c"cuStreamCreate"), 0, INVALID_VALUE);
    let expected = Driver("cuStreamCreate gave CUDA_ERROR_INVALID_VALUE".into());
    assert_eq!(device.stream().err(), Some(expected));
}

#[test]
fn what_belongs_to_another_device_is_refused() {
    let [ours, theirs] = [0, 2].map(|index| CudaDevice::open(index).unwrap());
    let (mut storage, mut queue) = (theirs.storage(), ours.copy_queue().unwrap());
    let [source, target] = [(); 2].map(|()| page(&mut storage, MIB, Memory::Device));
    assert!(matches!(run(&storage, &mut queue, &one_copy(source, target)), Err(Invalid(_))));
    let wait = point(&theirs.stream().unwrap(), 0);
    assert!(matches!(queue.submit(&ours.storage(), &CopyList::new(), &[wait]), Err(Invalid(_))));
}
