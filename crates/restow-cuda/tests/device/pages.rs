//! Opening, pages and mappings, where CUDA has rules of its own.

use std::time::Duration;

use restow::storage::StorageError::{Invalid, OutOfMemory, TimedOut};
use restow::storage::{CopyQueue, Memory, PageRequest, Storage, StorageRange, Timeline};
use restow::{Config, Manager};
use restow_cuda::{CudaDevice, OpenError};
use restow_tests::Rng;

use crate::rig::{Gate, MIB, devices, driver, one_copy, page, part, point};

#[test]
fn a_device_that_is_not_there_is_a_typed_error() {
    let count = CudaDevice::count().unwrap();
    for index in [count, usize::MAX] {
        assert_eq!(CudaDevice::open(index).err(), Some(OpenError::NoDevice { index, count }));
    }
    // SAFETY: null is refused before it is used.
    let borrowed = unsafe { CudaDevice::borrow(std::ptr::null_mut()) };
    assert!(matches!(borrowed, Err(OpenError::Storage(Invalid(_)))));
}

#[test]
fn calls_leave_the_threads_context_and_capture_mode_as_they_were() {
    for device in devices() {
        page(&mut device.storage(), MIB, Memory::Device);
        let (mut context, mut mode) = (1usize, 0u32);
        // SAFETY: each writes one value, and the mode put in is the default.
        unsafe {
            driver!(device, cuCtxGetCurrent(&mut context => *mut usize));
            driver!(device, cuThreadExchangeStreamCaptureMode(&mut mode => *mut u32));
        }
        assert_eq!((context, mode), (0, 0));
    }
}

#[test]
fn nothing_waits_for_running_work_while_pages_come_and_go() {
    for device in devices() {
        let (mut storage, mut stream) = (device.storage(), device.stream().unwrap());
        let (mut queue, kinds) = (device.copy_queue().unwrap(), [Memory::Device, Memory::Upload]);
        let pages = kinds.map(|memory| page(&mut storage, 4 * MIB, memory));
        let kept = page(&mut storage, 4 * MIB, Memory::Device);
        let gate = Gate::close(&device, &mut stream, 1);

        kinds.iter().for_each(|&memory| _ = page(&mut storage, MIB, memory));
        pages.iter().for_each(|range| storage.release(range.page));
        assert_eq!(stream.timeline().wait(1, Duration::from_millis(50)), Err(TimedOut));
        let list = one_copy(part(kept, 0, MIB), part(kept, MIB, MIB));
        queue.submit(&storage, &list, &[point(&stream, 1)]).unwrap();
        if let Some(limits) = storage.limits().arena {
            let arena = storage.create_arena().unwrap().id;
            storage.grow(arena, &[limits.block_size; 2]).unwrap();
            storage.shrink(arena, limits.block_size).unwrap();
            storage.release(arena);
            page(&mut storage, MIB, Memory::Device);
        }
        gate.open();
    }
}

#[test]
fn a_full_device_refuses_and_then_gives_what_was_released() {
    for device in devices() {
        let mut storage = device.storage();
        let before = storage.headroom().unwrap();
        let size = (before / 3 * 2).next_multiple_of(2 * MIB);
        for _ in 0..3 {
            let held = page(&mut storage, size, Memory::Device);
            assert!(storage.headroom().unwrap() <= before - size);
            assert_eq!(storage.allocate(&PageRequest::new(size, Memory::Device)), Err(OutOfMemory));
            if let Some(limits) = storage.limits().arena {
                let (arena, left) = (storage.create_arena().unwrap().id, storage.headroom());
                assert_eq!(storage.grow(arena, &[limits.block_size, size]), Err(OutOfMemory));
                assert_eq!(storage.headroom(), left, "a refused growth kept a piece");
                storage.release(arena);
            }
            storage.release(held.page);
            assert!(storage.headroom().unwrap() > size, "an idle device kept a released page");
        }
    }
}

#[test]
fn plain_pages_keep_the_promise_though_the_driver_rounds_them_up() {
    for device in devices() {
        let (budget, rng, mut live) = (96 * MIB, &mut Rng::new(1), Vec::new());
        let manager = Manager::new(
            device.storage(),
            Config::new().layout(restow::Layout::Compact).budget(budget),
        );
        let (manager, mut queue) = (manager.unwrap(), device.copy_queue().unwrap());
        for _ in 0..300 {
            let size = 256 * (1 + rng.below(3 * MIB / 256));
            while live.iter().map(|(_, size)| size).sum::<u64>() + size + 8 * MIB > budget {
                live.swap_remove(rng.index(live.len()));
            }
            let request = restow::Request::new(size).wait(true);
            live.push((manager.reserve_moving(request, &mut queue).unwrap(), size));
        }
    }
}

#[test]
fn small_pages_share_a_block_but_not_the_place_of_a_mapping() {
    for device in devices() {
        let mut storage = device.storage();
        let mut request = PageRequest::new(1024, Memory::Upload);
        request.may_share = true;
        let [first, second] = [(); 2].map(|()| storage.allocate(&request).unwrap());
        assert_eq!((first.backing.id, second.backing.offset), (second.backing.id, 1024));

        let mapping = storage.map_mut(StorageRange::new(first.id, 0, 1024)).unwrap();
        storage.release(first.id);
        request.room = 0;
        assert_eq!(storage.allocate(&request).unwrap().backing.offset, 2048);
        drop(mapping);
        assert_eq!(storage.allocate(&request).unwrap().backing, first.backing);
    }
}

#[test]
fn a_mapping_waits_for_the_copies_that_it_would_race_with() {
    for device in devices() {
        let (mut storage, mut stream) = (device.storage(), device.stream().unwrap());
        let mut queue = device.copy_queue().unwrap();
        let host = page(&mut storage, 3 * MIB, Memory::Readback);
        let [source, target, beside] = [0, 1, 2].map(|nth| part(host, nth * MIB, MIB));
        storage.map_mut(source).unwrap().fill(9);
        let gate = Gate::close(&device, &mut stream, 1);
        queue.submit(&storage, &one_copy(source, target), &[point(&stream, 1)]).unwrap();

        storage.set_timeout(Duration::from_millis(5));
        assert_eq!(storage.map(target).err(), Some(TimedOut));
        assert_eq!(storage.map_mut(source).err(), Some(TimedOut));
        assert!(storage.map(source).is_ok() && storage.map_mut(beside).is_ok());
        storage.set_timeout(crate::rig::PATIENCE);
        gate.open();
        assert!(storage.map(target).unwrap().iter().all(|&byte| byte == 9));
    }
}
