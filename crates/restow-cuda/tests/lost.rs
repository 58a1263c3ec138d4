//! A real fault on the device, and what every call says afterwards.

use std::time::Duration;

use restow::storage::StorageError::DeviceLost;
use restow::storage::{
    CopyList, CopyQueue, CopyRecorder, Memory, PageRequest, Storage, StorageCopy, StorageRange,
    Timeline, Wait,
};
use restow_cuda::{CudaDevice, CudaRecorder};

#[test]
fn a_copy_into_a_released_page_loses_the_device_for_every_call() {
    let device = CudaDevice::open(0).unwrap();
    let (mut storage, mut stream) = (device.storage(), device.stream().unwrap());
    let mut queue = device.copy_queue().unwrap();
    let [source, target, host] = [Memory::Device, Memory::Device, Memory::Upload].map(|memory| {
        let page = storage.allocate(&PageRequest::new(4 << 20, memory)).unwrap();
        StorageRange::new(page.id, 0, 4 << 20)
    });
    let mut mapping = storage.map_mut(host).unwrap();

    let (list, mut moves) =
        (CopyList::from_iter([StorageCopy { source, target }]), CudaRecorder::new());
    let signal = Wait { timeline: stream.timeline().clone(), value: 1 };
    moves.record(&storage, &list, &signal).unwrap();
    storage.release(target.page);
    // SAFETY: the moves are this batch's, and reach no memory of the host.
    let submitted = stream.submit(&[], &signal, |work| unsafe { work.run_moves(moves) });
    let ended = submitted.and_then(|()| signal.timeline.wait(1, Duration::from_secs(60)));
    assert_eq!(ended, Err(DeviceLost));

    assert_eq!(signal.timeline.reached(), Err(DeviceLost));
    assert_eq!(queue.timeline().wait(0, Duration::ZERO), Err(DeviceLost));
    assert_eq!(queue.submit(&storage, &CopyList::new(), &[]), Err(DeviceLost));
    assert_eq!(stream.submit(&[], &Wait { value: 2, ..signal }, |_| Ok(())), Err(DeviceLost));
    assert_eq!(storage.allocate(&PageRequest::new(256, Memory::Device)), Err(DeviceLost));
    assert_eq!(storage.create_arena(), Err(DeviceLost));
    assert_eq!(storage.map(host).err(), Some(DeviceLost));
    assert_eq!(device.stream().err(), Some(DeviceLost));

    // The host's bytes outlast the device.
    drop((storage, stream, queue, device));
    mapping.fill(7);
    assert!(mapping.iter().all(|&byte| byte == 7));
}
