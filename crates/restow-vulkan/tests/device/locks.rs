//! The queue's lock, as a runtime and a manager share it.

use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex, TryLockError};
use std::time::Duration;

use restow::{Config, Layout, Manager};
use restow_storage::faults::Faults;
use restow_storage::{CopyList, CopyQueue, QueueLock, Storage};
use restow_vulkan::ash::vk;
use restow_vulkan::{Gpu, SharedQueue, StorageOptions, VulkanQueue, VulkanStorage, VulkanStream};

use crate::rig::{Gate, MIB, gpu};

/// A queue behind a lock that the test can see. Nothing else may use the GPU's own queue meanwhile.
fn share(gpu: &Gpu, queue: &SharedQueue) -> (SharedQueue, Arc<Mutex<vk::Queue>>) {
    let mutex = Arc::new(Mutex::new(queue.with(|raw| raw).unwrap()));
    // SAFETY: the test submits only through this lock.
    (unsafe { SharedQueue::new(gpu.device(), queue.family(), mutex.clone()) }, mutex)
}

fn assert_takes(lock: Option<Arc<dyn QueueLock>>, mutex: &Mutex<vk::Queue>) {
    let is_held = || matches!(mutex.try_lock(), Err(TryLockError::WouldBlock));
    let mut seen = vec![is_held()];
    lock.unwrap().hold(&mut || seen.push(is_held()));
    seen.push(is_held());
    assert_eq!(seen, [false, true, false]);
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_copy_queue_offers_the_runtimes_lock_and_submits_while_its_thread_holds_it() {
    let gpu = gpu();
    let (shared, mutex) = share(&gpu, gpu.queue(0));
    let faults = Faults::new();
    let storage = faults.storage(VulkanStorage::new(gpu.device(), &StorageOptions::new()).unwrap());
    let mut queue = faults.queue(VulkanQueue::new(&shared).unwrap());
    assert!(storage.queue_lock().is_none());
    assert_takes(queue.queue_lock(), &mutex);
    assert_eq!(shared.with(|_| queue.submit(&storage, &CopyList::new(), &[])), Ok(Ok(1)));

    // After a panic the thread no longer counts as holding it.
    let panics = std::panic::AssertUnwindSafe(|| shared.with(|_| panic!("the runtime's")));
    assert!(std::panic::catch_unwind(panics).is_err());
    assert_takes(queue.queue_lock(), &mutex);
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_storage_offers_the_sparse_queues_lock_and_binds_while_its_thread_holds_it() {
    let gpu = gpu();
    let (shared, mutex) = share(&gpu, gpu.sparse_queue().unwrap());
    let options = StorageOptions::new().sparse_queue(&shared);
    let mut storage = Faults::new().storage(VulkanStorage::new(gpu.device(), &options).unwrap());
    assert_takes(storage.queue_lock(), &mutex);
    let arena = storage.create_arena().unwrap().id;
    assert_eq!(shared.with(|_| storage.grow(arena, &[2 << 20])), Ok(Ok(())));
}

#[test]
#[cfg(debug_assertions)]
#[ignore = "needs a Vulkan device"]
#[should_panic = "taken in both orders"]
fn taking_two_queues_locks_in_both_orders_is_caught() {
    let gpu = gpu();
    let [one, other] = [1, 2].map(|name| {
        let lock = Arc::new(Mutex::new(<vk::Queue as vk::Handle>::from_raw(name)));
        // SAFETY: these queues never reach the driver. Many devices have only one.
        unsafe { SharedQueue::new(gpu.device(), 0, lock) }
    });
    let _ = one.with(|_| other.with(|_| ()));
    let _ = other.with(|_| one.with(|_| ()));
}

#[test]
#[ignore = "needs a Vulkan device"]
fn other_threads_carry_on_while_a_sparse_bind_waits_behind_its_queues_work() {
    let gpu = gpu();
    let (shared, mutex) = share(&gpu, gpu.sparse_queue().unwrap());
    let options = StorageOptions::new().sparse_queue(&shared);
    let storage = VulkanStorage::new(gpu.device(), &options).unwrap();
    let manager = &Manager::new(storage, Config::new().layout(Layout::Arena)).unwrap();
    let idle = &manager.reserve(256).unwrap();

    let (mut work, gate) = (VulkanStream::new(&shared).unwrap(), Gate::new(gpu.device()));
    let batch = manager.begin(&manager.stream(work.timeline().clone()).unwrap()).unwrap();
    // SAFETY: there are no commands.
    manager.submit(batch, |_, signal| unsafe { work.submit(&[], &gate.0, signal) }).unwrap();

    std::thread::scope(|scope| {
        let grower = scope.spawn(|| manager.reserve(64 * MIB).map(drop));
        while mutex.try_lock().is_ok() && !grower.is_finished() {
            std::thread::yield_now();
        }
        // Time for it to get from the queue's lock to its wait. Less would only make the test lenient.
        std::thread::sleep(Duration::from_millis(200));
        let (done, is_done) = channel();
        scope.spawn(move || done.send(manager.resolve(idle).is_ok()));
        let resolved = is_done.recv_timeout(Duration::from_secs(20));
        drop(gate);
        assert_eq!((resolved, grower.join().unwrap()), (Ok(true), Ok(())));
    });
}
