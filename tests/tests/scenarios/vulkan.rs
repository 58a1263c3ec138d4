//! Vulkan as the scenarios need it, and the few that only it can show.

use std::rc::Rc;

use restow::storage::{Storage, StorageError, Wait};
use restow::{Batch, Config, Layout, Memory, Pass, PassLimits, Request, Result};
use restow_vulkan::ash::vk;
use restow_vulkan::{
    CopyEngine, Gpu, GpuOptions, VulkanQueue, VulkanStorage, VulkanStream, VulkanTimeline,
};

use crate::adaptive::read_back_in_place;
use crate::rig::{Backend, KIB, MIB, Place, Rig, Runtime};

/// With the shader engine or the transfer one, and in the arena layout or all the others.
pub(crate) struct Vulkan<const SHADER: bool, const SPARSE: bool> {
    lanes: Vec<VulkanStream>,
    recorder: VulkanQueue,
    pool: vk::CommandPool,
    gpu: Rc<Gpu>,
}

pub(crate) struct Work {
    commands: vk::CommandBuffer,
    is_ended: bool,
}

impl<const SHADER: bool, const SPARSE: bool> Backend for Vulkan<SHADER, SPARSE> {
    type Device = Rc<Gpu>;
    type Storage = VulkanStorage;
    type Queue = VulkanQueue;
    const LAYOUTS: &[Layout] = match SPARSE {
        true => &[Layout::Arena],
        false => &[Layout::Compact, Layout::Adaptive, Layout::Exclusive],
    };

    fn device() -> Rc<Gpu> {
        Rc::new(Gpu::open(&GpuOptions::new().queues(2)).unwrap_or_else(|error| panic!("{error}")))
    }

    fn open(gpu: &Rc<Gpu>) -> (Self, VulkanStorage, VulkanQueue) {
        let engine = if SHADER { CopyEngine::Shader } else { CopyEngine::Transfer };
        let queue = || VulkanQueue::with_engine(gpu.queue(0), engine).unwrap();
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(gpu.queue(0).family());
        // SAFETY: the family is the device's.
        let pool = unsafe { gpu.device().raw().create_command_pool(&info, None) }.unwrap();
        let backend = Self { lanes: Vec::new(), recorder: queue(), pool, gpu: gpu.clone() };
        (backend, gpu.storage().unwrap(), queue())
    }
}

impl<const SHADER: bool, const SPARSE: bool> Runtime for Vulkan<SHADER, SPARSE> {
    type Work = Work;

    fn add_lane(&mut self) -> VulkanTimeline {
        // The first lane is not on the queue of the copies, where the device has two.
        let stream = VulkanStream::new(self.gpu.queue(self.lanes.len() + 1)).unwrap();
        self.lanes.push_mut(stream).timeline().clone()
    }

    fn work(&mut self) -> Work {
        let device = self.gpu.device().raw();
        let info = vk::CommandBufferAllocateInfo::default().command_pool(self.pool);
        let usage = vk::CommandBufferUsageFlags::SIMULTANEOUS_USE;
        // SAFETY: a new command buffer, of a pool that only this thread uses.
        unsafe {
            let commands =
                device.allocate_command_buffers(&info.command_buffer_count(1)).unwrap()[0];
            let begin = vk::CommandBufferBeginInfo::default().flags(usage);
            device.begin_command_buffer(commands, &begin).unwrap();
            Work { commands, is_ended: false }
        }
    }

    fn copy(&mut self, work: &mut Work, from: &Place<Self>, to: &Place<Self>) {
        let (device, stage) = (self.gpu.device().raw(), vk::PipelineStageFlags::ALL_COMMANDS);
        let barrier = [vk::MemoryBarrier::default()
            .src_access_mask(vk::AccessFlags::MEMORY_WRITE)
            .dst_access_mask(vk::AccessFlags::MEMORY_READ | vk::AccessFlags::MEMORY_WRITE)];
        let region =
            vk::BufferCopy { src_offset: from.offset, dst_offset: to.offset, size: from.size };
        assert!(from.size <= to.size && !work.is_ended);
        // SAFETY: the buffer is recording, and both ranges are whole allocations or the start of one.
        unsafe {
            let flags = vk::DependencyFlags::empty();
            device.cmd_pipeline_barrier(work.commands, stage, stage, flags, &barrier, &[], &[]);
            device.cmd_copy_buffer(work.commands, from.buffer, to.buffer, &[region]);
        }
    }

    fn record_pass(
        rig: &mut Rig<Self>,
        limits: PassLimits,
        batch: &mut Batch,
        work: &mut Work,
    ) -> Result<Pass> {
        // SAFETY: the buffer is recording, and is submitted with this batch or never.
        let mut recorder = unsafe { rig.backend.recorder.recorder(work.commands) };
        rig.manager.record_pass(limits, batch, &mut rig.faults.recorder(&mut recorder))
    }

    fn submit(
        &mut self,
        lane: usize,
        work: &mut Work,
        waits: &[Wait<VulkanTimeline>],
        signal: &Wait<VulkanTimeline>,
    ) -> Result<(), StorageError> {
        // SAFETY: the manager keeps what the work uses until `signal`, and the pool outlives it.
        unsafe {
            if !std::mem::replace(&mut work.is_ended, true) {
                self.gpu.device().raw().end_command_buffer(work.commands).unwrap();
            }
            self.lanes[lane].submit(&[work.commands], waits, signal)
        }
    }

    fn run(&mut self) {
        self.idle();
    }
}

impl<const SHADER: bool, const SPARSE: bool> Vulkan<SHADER, SPARSE> {
    fn idle(&self) {
        for queue in [self.gpu.queue(0), self.gpu.queue(1)] {
            // SAFETY: the queue is locked while it is waited for.
            queue
                .with(|raw| unsafe { self.gpu.device().raw().queue_wait_idle(raw) })
                .unwrap()
                .unwrap();
        }
    }
}

impl<const SHADER: bool, const SPARSE: bool> Drop for Vulkan<SHADER, SPARSE> {
    fn drop(&mut self) {
        self.idle();
        // SAFETY: nothing is pending.
        unsafe { self.gpu.device().raw().destroy_command_pool(self.pool, None) }
    }
}

/// The flags of the memory type that `storage` uses for `memory`.
fn flags(gpu: &Gpu, storage: &VulkanStorage, memory: Memory) -> vk::MemoryPropertyFlags {
    let device = gpu.device();
    // SAFETY: the physical device is the instance's.
    let all = unsafe { device.instance().get_physical_device_memory_properties(device.physical()) };
    all.memory_types[storage.memory_type(memory).unwrap() as usize].property_flags
}

/// A rig whose device memory is overridden with the type of read-back memory, which always maps.
fn mappable<const SHADER: bool>() -> Rig<Vulkan<SHADER, false>> {
    let gpu = Vulkan::<SHADER, false>::device();
    let (backend, usual, queue) = Vulkan::open(&gpu);
    let cached = usual.memory_type(Memory::Readback).unwrap();
    let options = gpu.storage_options().memory_type(Memory::Device, cached);
    let storage = VulkanStorage::new(gpu.device(), &options).unwrap();
    assert_eq!(storage.memory_type(Memory::Device), Some(cached));
    assert!(storage.limits().maps_device_memory);
    Rig::of(backend, storage, queue, Config::new().layout(Layout::Adaptive))
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_read_back_in_mapped_memory_keeps_its_page_outdated_with_either_engine() {
    read_back_in_place(mappable::<false>());
    read_back_in_place(mappable::<true>());
}

#[test]
#[ignore = "needs a Vulkan device"]
fn each_use_gets_a_memory_type_that_suits_it() {
    use vk::MemoryPropertyFlags as Flags;
    let gpu = Vulkan::<false, false>::device();
    let storage = gpu.storage().unwrap();
    assert!(flags(&gpu, &storage, Memory::Device).contains(Flags::DEVICE_LOCAL));
    assert!(flags(&gpu, &storage, Memory::Upload).contains(Flags::HOST_VISIBLE));
    assert!(
        flags(&gpu, &storage, Memory::Readback).contains(Flags::HOST_VISIBLE | Flags::HOST_CACHED)
    );
}

#[test]
#[ignore = "needs a Vulkan device"]
fn a_device_address_follows_its_allocation_and_keeps_its_alignment() {
    let mut rig = Rig::<Vulkan<true, false>>::new(&Vulkan::<true, false>::device(), Config::new());
    let kept = rig.fragment();
    let aligned = rig.filled(Request::new(MIB / 4 + 1).align(64 * KIB));
    assert!(rig.cleanup().moves > 0);
    assert_eq!(rig.manager.resolve(&aligned.handle).unwrap().offset % (64 * KIB), 0);
    for filled in &kept {
        let at = rig.manager.resolve(&filled.handle).unwrap();
        let info = vk::BufferDeviceAddressInfo::default().buffer(at.buffer);
        // SAFETY: the buffer is live, and was made for addresses.
        let base = unsafe { rig.backend.gpu.device().raw().get_buffer_device_address(&info) };
        assert_eq!(at.address, Some(base + at.offset));
    }
}
