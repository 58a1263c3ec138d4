//! The suite that every back end passes, with each engine and each way to run a list.

use restow_storage::conformance::Suite;
use restow_storage::{CopyList, CopyQueue, CopyRecorder, Storage, StorageError, Wait};
use restow_vulkan::{Gpu, GpuOptions, VulkanQueue, VulkanStorage, VulkanStream, VulkanTimeline};

use crate::rig::{Commands, ENGINES, gpu};

fn passes(gpu: &Gpu, mut storage: VulkanStorage) {
    for engine in ENGINES {
        let [mut one, mut other] =
            [0, 1].map(|index| VulkanQueue::with_engine(gpu.queue(index), engine).unwrap());
        Suite::new().run(&mut storage, &mut one, &mut other).unwrap();
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn both_engines_conform() {
    let gpu = Gpu::open(&GpuOptions::new().queues(2)).unwrap();
    for mapped in [true, false] {
        let options = restow_vulkan::StorageOptions::new().map_device_memory(mapped);
        passes(&gpu, VulkanStorage::new(gpu.device(), &options).unwrap());
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn both_engines_conform_with_sparse_arenas() {
    let gpu = Gpu::open(&GpuOptions::new().queues(2)).unwrap();
    let storage = gpu.storage().unwrap();
    assert!(storage.limits().arena.is_some(), "the device has no sparse residency");
    passes(&gpu, storage);
}

#[test]
#[ignore = "needs a Vulkan device"]
fn the_shader_that_packs_agrees_with_the_host_on_many_ranges() {
    let gpu = gpu();
    let [mut one, mut other] = [(); 2].map(|()| gpu.copy_queue().unwrap());
    assert_eq!(one.start_packing(), Ok(true));
    Suite::new().packing_cases(200).run(&mut gpu.storage().unwrap(), &mut one, &mut other).unwrap();
}

/// Runs each list as a runtime would: recorded into its own command buffer, on its own stream.
struct Recording {
    copies: VulkanQueue,
    stream: VulkanStream,
    commands: Commands,
}

impl CopyQueue<VulkanStorage> for Recording {
    fn timeline(&self) -> &VulkanTimeline {
        self.stream.timeline()
    }

    fn submit(
        &mut self,
        storage: &VulkanStorage,
        list: &CopyList,
        waits: &[Wait<VulkanTimeline>],
    ) -> Result<u64, StorageError> {
        let signal = self.stream.next_signal();
        let (commands, recorded) = self.commands.record(|commands| {
            // SAFETY: it is recording, and is submitted once, with `signal`.
            unsafe { self.copies.recorder(commands) }.record(storage, list, &signal)
        });
        recorded?;
        // SAFETY: the pool outlives the work.
        unsafe { self.stream.submit(&[commands], waits, &signal) }.map(|()| signal.value)
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn copies_recorded_into_the_callers_command_buffer_conform() {
    let gpu = gpu();
    let [mut one, mut other] = ENGINES.map(|engine| Recording {
        copies: VulkanQueue::with_engine(gpu.queue(0), engine).unwrap(),
        stream: VulkanStream::new(gpu.queue(0)).unwrap(),
        commands: Commands::new(gpu.queue(0)),
    });
    let mut storage = gpu.storage().unwrap();
    Suite::new().run(&mut storage, &mut one, &mut other).unwrap();
    Suite::new().run(&mut storage, &mut other, &mut one).unwrap();
}
