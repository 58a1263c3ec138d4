//! What host memory and the simulated back end promise beyond the conformance suite.

use restow_storage::StorageError::{Invalid, OutOfMemory};
use restow_storage::host::{HostStorage, HostTimeline};
use restow_storage::sim::SimStorage;
use restow_storage::{
    CopyList, CopyQueue, Limits, Memory, PageRequest, Storage, StorageRange, Wait,
};

fn device(size: u64) -> PageRequest {
    PageRequest::new(size, Memory::Device)
}

#[test]
fn host_pages_are_aligned_and_an_impossible_one_is_an_error() {
    let mut limits = Limits::new(4096, u64::MAX);
    limits.maps_device_memory = true;
    let mut storage = HostStorage::with_limits(limits);
    for size in [1 << 62, 1 << 63, u64::MAX - 4095] {
        assert_eq!(storage.allocate(&device(size)), Err(OutOfMemory));
    }
    let page = storage.allocate(&device(4096)).unwrap().id;
    assert_eq!(storage.map(StorageRange::new(page, 0, 4096)).unwrap().as_ptr().addr() % 4096, 0);
    assert_eq!(storage.probe().usage().total_allocations, 1);
}

#[cfg(target_os = "linux")]
#[test]
fn a_large_host_page_is_not_touched() {
    let mut storage = HostStorage::new();
    storage.allocate(&device(1 << 30)).unwrap();
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    let kib: u64 = resident.trim_end_matches("kB").trim().parse().unwrap();
    assert!(kib < 256 << 10, "{kib} KiB are resident");
}

#[test]
fn a_host_copy_never_runs_ahead_of_its_waits() {
    let storage = HostStorage::new();
    let (mut queue, timeline) = (storage.queue(), HostTimeline::new());
    let waits = [Wait { timeline: timeline.clone(), value: 2 }];
    assert!(matches!(queue.submit(&storage, &CopyList::new(), &waits), Err(Invalid(_))));
    timeline.signal(2);
    timeline.signal(1);
    assert_eq!(queue.submit(&storage, &CopyList::new(), &waits), Ok(1));
}

#[test]
fn the_simulated_driver_counts_pages_and_pieces_against_its_capacity() {
    const BLOCK: u64 = 64 << 10;
    assert_eq!(SimStorage::with_capacity(4 * BLOCK).headroom(), None);
    let mut storage = SimStorage::with_capacity(4 * BLOCK).with_headroom();
    let probe = storage.probe();
    let page = storage.allocate(&device(2 * BLOCK)).unwrap().id;
    let arena = storage.create_arena().unwrap().id;
    assert_eq!(storage.grow(arena, &[BLOCK; 3]), Err(OutOfMemory));
    storage.grow(arena, &[BLOCK; 2]).unwrap();
    assert_eq!(storage.allocate(&device(256)), Err(OutOfMemory));
    storage.release(page);
    storage.shrink(arena, BLOCK).unwrap();
    storage.allocate(&device(BLOCK)).unwrap();
    assert_eq!(storage.headroom(), Some(2 * BLOCK));

    let usage = probe.usage();
    assert_eq!(
        [usage.held_bytes, usage.peak_bytes, usage.total_bytes],
        [2, 4, 5].map(|n| n * BLOCK)
    );
    assert_eq!([usage.held_allocations, usage.total_allocations], [2, 4]);
    drop(storage);
    assert_eq!(probe.usage().held_bytes, 0);
}
