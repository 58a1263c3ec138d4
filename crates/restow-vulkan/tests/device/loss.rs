//! A loss that the driver never reports as an error, and one that the caller reports wrongly.

use std::time::Duration;

use restow::{Config, Error, Layout, Manager};
use restow_storage::StorageError::{DeviceLost, Invalid};
use restow_storage::{CopyList, CopyQueue, Memory, Storage, StorageRange, Timeline, Wait};
use restow_vulkan::ash::vk;
use restow_vulkan::{CopyEngine, Gpu, GpuOptions, Validation, VulkanQueue, VulkanStream};

use crate::rig::{Gate, LONG, MIB, Rig, copy, gpu};
use crate::shim::{Disguise, Fault, Shim, held_bytes, held_objects, plan, reset};

fn rig(shim: &Shim) -> Rig {
    let queue = VulkanQueue::with_engine(&shim.queue, CopyEngine::Transfer).unwrap();
    Rig { storage: shim.storage().unwrap(), queue }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn after_a_reset_a_poll_a_wait_and_a_mapping_each_find_the_device_lost() {
    let gpu = gpu();
    for way in ["poll", "wait", "map"] {
        let shim = Shim::new(&gpu, Disguise::default());
        let mut rig = rig(&shim);
        let page = rig.page(512, Memory::Readback).unwrap();
        reset();
        let list = CopyList::from_iter([copy((page, 0), (page, 256), 256)]);
        let end = rig.queue.submit(&rig.storage, &list, &[]).unwrap();
        let error = match way {
            "poll" => rig.queue.timeline().reached().err(),
            "wait" => rig.queue.timeline().wait(end, LONG).err(),
            _ => rig.storage.map(StorageRange::new(page, 256, 1)).err(),
        };
        assert_eq!(error, Some(DeviceLost), "{way}");
        assert_eq!(rig.run(&list), Err(DeviceLost), "{way}");
        drop(rig);
        assert_eq!((held_bytes(), held_objects()), (0, 0), "{way}");
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn after_a_reset_the_manager_gives_no_bytes() {
    let shim = Shim::new(&gpu(), Disguise::default());
    let Rig { storage, mut queue } = rig(&shim);
    let manager = Manager::new(storage, Config::new()).unwrap();
    let handle = manager.reserve(256).unwrap();
    manager.write(&handle, 0, &[7; 256], &mut queue).unwrap();
    manager.synchronize().unwrap();
    reset();
    assert_eq!(manager.read(&handle, 0, &mut [0; 256], &mut queue), Err(Error::DeviceLost));
    assert_eq!(manager.write(&handle, 0, &[7; 256], &mut queue), Err(Error::DeviceLost));
}

#[test]
#[ignore = "needs a Vulkan device"]
fn after_a_reset_no_sparse_arena_grows() {
    let shim = Shim::new(&gpu(), Disguise::default());
    let config = Config::new().layout(Layout::Arena);
    let manager = Manager::new(shim.storage().unwrap(), config).unwrap();
    reset();
    assert_eq!(manager.reserve(MIB).err(), Some(Error::DeviceLost));
}

/// Behind a vendor's profile, this signal loses the whole device in that vendor's way.
#[test]
#[ignore = "needs a Vulkan device"]
fn a_counter_that_the_driver_puts_at_its_top_is_a_loss() {
    // The layer does not expect a driver to change its other answers.
    let gpu = Gpu::open(&GpuOptions::new().validation(Validation::Off)).unwrap();
    let mut rig = Rig::new(&gpu, CopyEngine::Transfer);
    let end = rig.queue.submit(&rig.storage, &CopyList::new(), &[]).unwrap();
    let top = vk::SemaphoreSignalInfo::default().semaphore(rig.queue.timeline().raw());
    // SAFETY: the queue is locked while it is waited for, and then no signal is pending.
    unsafe {
        let device = gpu.device().raw();
        gpu.queue(0).with(|queue| device.queue_wait_idle(queue)).unwrap().unwrap();
        device.signal_semaphore(&top.value(u64::MAX)).unwrap();
    }
    assert_eq!(rig.queue.timeline().wait(end, LONG), Err(DeviceLost));
    assert_eq!(rig.page(256, Memory::Device), Err(DeviceLost));
}

#[test]
#[ignore = "needs a Vulkan device"]
fn no_stream_may_signal_the_value_of_a_reset() {
    let gpu = gpu();
    let mut stream = VulkanStream::new(gpu.queue(0)).unwrap();
    let signal = Wait { value: u64::MAX, ..stream.next_signal() };
    // SAFETY: there are no commands.
    assert!(matches!(unsafe { stream.submit(&[], &[], &signal) }, Err(Invalid(_))));
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_loss_that_only_the_caller_reports_frees_nothing_under_running_work() {
    let shim = Shim::new(&gpu(), Disguise::default());
    let mut rig = rig(&shim);
    let [copied, runtimes] = [(); 2].map(|()| rig.page(2 * MIB, Memory::Device).unwrap());
    let (device, gate) = (shim.queue.device(), Gate::new(shim.queue.device()));
    let list = CopyList::from_iter([copy((copied, 0), (copied, MIB), MIB)]);
    let end = rig.queue.submit(&rig.storage, &list, &gate.0).unwrap();

    assert_eq!(device.error(vk::Result::ERROR_DEVICE_LOST), DeviceLost);
    assert_eq!(rig.queue.timeline().wait(end, LONG), Err(DeviceLost));
    [runtimes, copied].into_iter().for_each(|page| rig.storage.release(page));
    assert_eq!(held_bytes(), 4 * MIB);

    // A wait that times out must not pass for the end of the work either.
    plan(Some(Fault { at: 0, result: vk::Result::TIMEOUT, for_good: false }));
    // The shim counts on this thread only, so the semaphore must not end on the other.
    let _semaphore = gate.0.clone();
    let opener = std::thread::spawn(|| {
        std::thread::sleep(Duration::from_millis(100));
        drop(gate);
    });
    drop(rig.storage);
    // SAFETY: the queue keeps its semaphore alive.
    let reached = unsafe { device.raw().get_semaphore_counter_value(rig.queue.timeline().raw()) };
    assert_eq!((reached, held_bytes()), (Ok(end), 0));
    opener.join().unwrap();
}
