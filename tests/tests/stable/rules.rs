//! Single cases of the stable layout.

use restow::storage::host::HostStorage;
use restow::storage::reorder::{Commands, ReorderStorage};
use restow::storage::sim::SimStorage;
use restow::storage::{Storage, StorageError};
use restow::{Config, Error, Handle, Layout, Manager, Request};
use restow_tests::pattern;

const MIB: u64 = 1 << 20;

fn stable() -> Config {
    Config::new().layout(Layout::Stable)
}

/// Fills 32 MiB, and leaves half of that as four holes.
fn with_holes<S: Storage>(manager: &Manager<S>) -> Vec<Handle> {
    let all: Vec<_> = (0..8).map(|_| manager.reserve(4 * MIB).unwrap()).collect();
    all.into_iter().step_by(2).collect()
}

#[test]
fn a_request_that_no_hole_fits_is_stitched_and_keeps_its_bytes_through_a_cleanup() {
    for poison in [false, true] {
        let storage = ReorderStorage::new();
        let (mut queue, device) = (storage.queue(), storage.device());
        let manager = Manager::new(storage, stable().budget(32 * MIB).poison(poison)).unwrap();
        let kept = with_holes(&manager);
        let (stitched, bytes) = (manager.reserve(16 * MIB).unwrap(), pattern(1, 16 * MIB));
        manager.write(&stitched, 0, &bytes, &mut queue).unwrap();
        assert!(matches!(manager.reserve(1), Err(Error::Full(_))));
        drop(kept);
        manager.cleanup(&mut queue).unwrap();
        assert_eq!(manager.report().reserved_bytes, 16 * MIB);
        let mut read = vec![0; bytes.len()];
        manager.read(&stitched, 0, &mut read, &mut queue).unwrap();
        assert!(read == bytes);
        device.assert_clean();
    }
}

#[test]
fn memory_that_is_kept_for_a_batch_serves_no_other_stream_until_that_has_passed() {
    let storage = ReorderStorage::new();
    let device = storage.device();
    let manager = Manager::new(storage, stable().budget(32 * MIB)).unwrap();
    let [one, other] = [(); 2].map(|()| manager.stream(device.timeline()).unwrap());
    let _kept = with_holes(&manager);
    let request = Request::new(16 * MIB).stream(&one);
    let (handle, mut batch) = (manager.reserve(request).unwrap(), manager.begin(&other).unwrap());
    manager.keep_for(&mut batch, &handle).unwrap();
    drop(handle);
    manager
        .submit(batch, |waits, end| device.queue().execute(Commands::new(), waits, end))
        .unwrap();
    manager.trim().unwrap();
    assert_eq!(manager.report().reserved_bytes, 32 * MIB);
    assert!(matches!(manager.reserve(request), Err(Error::Full(_))));
    manager.reserve(request.wait(true)).unwrap();
}

#[test]
fn what_a_lone_stream_frees_is_kept_from_the_next_stream_and_from_the_driver() {
    let storage = ReorderStorage::new();
    let device = storage.device();
    let manager = Manager::new(storage, stable().budget(8 * MIB)).unwrap();
    let [one, other] = [(); 2].map(|()| manager.stream(device.timeline()).unwrap());
    let mut batch = manager.begin(&one).unwrap();
    for _ in 0..2 {
        let handle = manager.reserve(Request::new(8 * MIB).stream(&one)).unwrap();
        manager.keep_for(&mut batch, &handle).unwrap();
    }
    manager.trim().unwrap();
    assert_eq!(
        (manager.report().reserved_bytes, manager.report().pending_bytes),
        (8 * MIB, 8 * MIB)
    );
    assert!(matches!(manager.reserve(Request::new(MIB).stream(&other)), Err(Error::Full(_))));
    drop(batch);
    manager.reserve(Request::new(MIB).stream(&other)).unwrap();
}

#[test]
fn a_request_that_cannot_fit_takes_no_memory() {
    let manager =
        Manager::new(SimStorage::with_capacity(64 * MIB).with_headroom(), stable()).unwrap();
    assert!(matches!(manager.reserve(65 * MIB), Err(Error::Full(_))));
    assert!(matches!(manager.reserve(u64::MAX), Err(Error::BufferTooBig { .. })));
    assert_eq!(manager.report().driver_allocations, 0);
}

#[test]
fn small_and_large_allocations_take_each_others_idle_memory() {
    let manager = Manager::new(SimStorage::new(), stable().budget(8 * MIB)).unwrap();
    for size in [MIB, 4096, 8 * MIB, 4096] {
        let all: Vec<_> = (0..8 * MIB / size).map(|_| manager.reserve(size).unwrap()).collect();
        assert_eq!(manager.report().live_bytes, all.len() as u64 * size);
    }
}

#[test]
fn what_it_cannot_do_is_refused() {
    let no_spans = Manager::new(HostStorage::new(), stable());
    assert!(matches!(no_spans, Err(Error::Storage(StorageError::Unsupported(_)))));
    assert!(matches!(Manager::new(SimStorage::new(), stable().lazy(true)), Err(Error::Invalid(_))));
    let manager = Manager::new(SimStorage::new(), stable()).unwrap();
    assert!(matches!(manager.guard_page(&manager.reserve(1).unwrap()), Err(Error::Invalid(_))));
    assert_eq!("Stable".parse(), Ok(Layout::Stable));
}
