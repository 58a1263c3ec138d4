//! The back end on a real wgpu device: conformance, wgpu's own rules, misuse and loss.

use std::sync::mpsc;
use std::time::Duration;

use restow_storage::StorageError::{DeviceLost, Driver, Invalid, Unsupported};
use restow_storage::conformance::Suite;
use restow_storage::{
    CopyList, CopyQueue, CopyRecorder, MappingMut, Memory, PageRequest, Storage, StorageCopy,
    StorageError, StorageRange, Timeline, Wait,
};
use restow_wgpu::{WgpuDevice, WgpuStorage, WgpuTimeline};

fn open() -> WgpuDevice {
    WgpuDevice::open_with(|_| wgpu::Limits::default()).unwrap()
}

fn page(storage: &mut WgpuStorage, memory: Memory) -> StorageRange {
    StorageRange::new(storage.allocate(&PageRequest::new(256, memory)).unwrap().id, 0, 256)
}

fn copy(source: StorageRange, target: StorageRange) -> CopyList {
    CopyList::from_iter([StorageCopy { source, target }])
}

/// A runtime's stream, which records copies into its own encoder, and skips timeline values.
struct Recording(WgpuDevice, WgpuTimeline);

impl CopyQueue<WgpuStorage> for Recording {
    fn timeline(&self) -> &WgpuTimeline {
        &self.1
    }

    fn submit(
        &mut self,
        storage: &WgpuStorage,
        list: &CopyList,
        waits: &[Wait<WgpuTimeline>],
    ) -> Result<u64, StorageError> {
        let signal = Wait { timeline: self.1.clone(), value: self.1.submitted() + 3 };
        let mut encoder = self.0.raw().create_command_encoder(&Default::default());
        encoder.record(storage, list, &signal)?;
        self.0.submit([encoder.finish()], waits, &signal).map(|()| signal.value)
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn the_queue_and_the_recorder_conform_at_the_default_and_the_best_limits() {
    for device in [open(), WgpuDevice::open_with(Clone::clone).unwrap()] {
        let (mut storage, mut queue) = (device.storage(), device.copy_queue());
        let mut recording = Recording(device.clone(), device.timeline());
        Suite::new().run(&mut storage, &mut queue, &mut recording).unwrap();
        Suite::new().run(&mut storage, &mut recording, &mut queue).unwrap();
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn polling_alone_sees_work_finish_on_many_threads() {
    let device = open();
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let (mut storage, mut queue) = (device.storage(), device.copy_queue());
            scope.spawn(move || {
                let (up, back) =
                    (page(&mut storage, Memory::Upload), page(&mut storage, Memory::Readback));
                for turn in 0..50 {
                    storage.map_mut(up).unwrap().fill(50 * thread + turn);
                    let value = queue.submit(&storage, &copy(up, back), &[]).unwrap();
                    while queue.timeline().reached().unwrap() < value {
                        std::thread::yield_now();
                    }
                    assert_eq!(*storage.map(back).unwrap(), [50 * thread + turn; 256]);
                }
            });
        }
    });
}

#[test]
#[ignore = "needs a Vulkan device"]
fn what_wgpu_cannot_do_is_refused_and_never_answered_with_stale_bytes() {
    let device = open();
    let (mut storage, mut queue) = (device.storage(), device.copy_queue());
    let [up, uniform, back] =
        [Memory::Upload, Memory::Uniform, Memory::Readback].map(|kind| page(&mut storage, kind));
    assert!(matches!(queue.submit(&storage, &copy(back, up), &[]), Err(Unsupported(_))));
    storage.map_mut(up).unwrap().fill(7);
    queue.submit(&storage, &copy(up, uniform), &[]).unwrap();
    assert_eq!(*storage.map(up).unwrap(), [7; 256]);
    assert_eq!(*storage.map(uniform).unwrap(), [7; 256]);

    let mut storage = storage.with_usage(wgpu::BufferUsages::MAP_READ);
    assert!(matches!(storage.allocate(&PageRequest::new(256, Memory::Device)), Err(Driver(_))));
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_refused_submission_signals_nothing_and_the_next_one_works() {
    let (device, other) = (open(), open());
    let (mut storage, timeline) = (device.storage(), device.timeline());
    let at = |value| Wait { timeline: timeline.clone(), value };
    let (source, target) = (page(&mut storage, Memory::Device), page(&mut storage, Memory::Device));
    let mut encoder = device.raw().create_command_encoder(&Default::default());
    encoder.record(&storage, &copy(source, target), &at(1)).unwrap();
    let commands = encoder.finish();
    storage.release(source.page);

    assert!(matches!(device.submit([commands], &[], &at(1)), Err(Driver(_))));
    assert!(matches!(device.submit([], &[at(1)], &at(2)), Err(Invalid(_))));
    assert!(matches!(device.submit([], &[], &at(0)), Err(Invalid(_))));
    assert!(matches!(device.submit([], &[], &at(u64::MAX)), Err(Invalid(_))));
    assert!(matches!(other.submit([], &[], &at(1)), Err(Invalid(_))));
    assert!(matches!(other.copy_queue().submit(&storage, &CopyList::new(), &[]), Err(Invalid(_))));
    assert!(matches!(WgpuDevice::new(device.raw(), other.raw_queue()), Err(Invalid(_))));
    assert_eq!(timeline.submitted(), 0);

    device.submit([], &[], &at(1)).unwrap();
    timeline.wait(1, Duration::MAX).unwrap();
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_submission_that_started_counts_even_if_what_it_deferred_fails() {
    let device = open();
    let (mut storage, timeline) = (device.storage(), device.timeline());
    let signal = Wait { timeline: timeline.clone(), value: 1 };
    let [up, back, unmappable] =
        [Memory::Upload, Memory::Readback, Memory::Device].map(|kind| page(&mut storage, kind));
    storage.map_mut(up).unwrap().fill(7);
    let mut encoder = device.raw().create_command_encoder(&Default::default());
    encoder.record(&storage, &copy(up, back), &signal).unwrap();
    let (buffer, (sender, mapped)) = (storage.buffer(unmappable.page).unwrap(), mpsc::channel());
    encoder.map_buffer_on_submit(&buffer, wgpu::MapMode::Read, .., move |result| {
        sender.send(result).unwrap();
    });

    device.submit([encoder.finish()], &[], &signal).unwrap();
    timeline.wait(1, Duration::MAX).unwrap();
    assert_eq!(*storage.map(back).unwrap(), [7; 256]);
    assert!(mapped.try_recv().unwrap().is_err());
}

#[test]
#[ignore = "needs a Vulkan device"]
fn every_call_reports_a_lost_device_and_mappings_stay_valid() {
    let device = open();
    let (mut storage, mut queue) = (device.storage(), device.copy_queue());
    let [up, spare, back] =
        [Memory::Upload, Memory::Upload, Memory::Readback].map(|kind| page(&mut storage, kind));
    storage.map_mut(up).unwrap().fill(7);
    queue.submit(&storage, &copy(up, back), &[]).unwrap();
    let (reader, writer) = (storage.map(back).unwrap(), storage.map_mut(spare).unwrap());
    let value = queue.submit(&storage, &CopyList::new(), &[]).unwrap();
    device.raw().destroy();

    assert_eq!(*reader, [7; 256]);
    assert_eq!(writer.finish(), Err(DeviceLost));
    assert_eq!(queue.timeline().reached(), Err(DeviceLost));
    assert_eq!(queue.timeline().wait(value, Duration::MAX), Err(DeviceLost));
    assert_eq!(queue.submit(&storage, &CopyList::new(), &[]), Err(DeviceLost));
    assert_eq!(storage.allocate(&PageRequest::new(256, Memory::Device)), Err(DeviceLost));
    assert_eq!(storage.map(back).err(), Some(DeviceLost));
    storage.release(back.page);
}

/// A new page that holds 7s, put there by the runtime's own encoder or by one of restow's copies.
fn copied_into(
    device: &WgpuDevice,
    storage: &mut WgpuStorage,
    memory: Memory,
    own: bool,
) -> StorageRange {
    let [source, target] = [Memory::Upload, memory].map(|kind| page(storage, kind));
    storage.map_mut(source).unwrap().fill(7);
    storage.map_mut(target).unwrap().fill(1);
    if own {
        let [from, to] = [source, target].map(|range| storage.buffer(range.page).unwrap());
        let mut encoder = device.raw().create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(&from, 0, &to, 0, 256);
        device.raw_queue().submit([encoder.finish()]);
    } else {
        device.copy_queue().submit(storage, &copy(source, target), &[]).unwrap();
    }
    target
}

#[test]
#[ignore = "needs a Vulkan device"]
fn what_a_copy_put_in_a_page_is_read_and_survives_every_kind_of_partial_write() {
    let device = open();
    let mut storage = device.storage();
    for (memory, own) in
        [(Memory::Uniform, true), (Memory::Uniform, false), (Memory::Upload, false)]
    {
        for (at, size, by_index) in [(8, 4, false), (19, 2, false), (8, 4, true)] {
            let range = copied_into(&device, &mut storage, memory, own);
            let mut expected = [7; 256];
            assert_eq!(*storage.map(range).unwrap(), expected);
            // What the host wrote there before, so no comparison with an old copy would find it.
            expected[at..][..size].fill(1);
            let mut mapping = storage.map_mut(range).unwrap();
            match by_index {
                true => mapping[at..][..size].fill(1),
                false => mapping.write(at, &expected[at..][..size]),
            }
            mapping.finish().unwrap();
            assert_eq!(*storage.map(range).unwrap(), expected, "{memory:?} {own} {at} {by_index}");
        }
    }

    let range = copied_into(&device, &mut storage, Memory::Upload, true);
    storage.map_mut(range).unwrap().write(0, &[1; 8]);
    assert_eq!(storage.map(range).unwrap()[4..12], [1, 1, 1, 1, 7, 7, 7, 7]);
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_runtime_may_use_a_timeline_while_its_command_buffers_are_collected() {
    let device = open();
    let signal = Wait { timeline: device.timeline(), value: 1 };
    let mut waited = None;
    let commands = std::iter::from_fn(|| {
        waited = Some(signal.timeline.wait(0, Duration::ZERO));
        None
    });
    device.submit(commands, &[], &signal).unwrap();
    assert_eq!(waited, Some(Ok(())));
}
