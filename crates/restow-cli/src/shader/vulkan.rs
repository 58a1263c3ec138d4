//! Runs pattern.comp on Vulkan: a dispatch for each job, and a barrier only where two jobs touch.
//!
//! Nothing is running between calls, so every object can be reset or destroyed then.

use std::io::Cursor;

use restow::storage::{
    MappingMut, Memory, PageId, PageRequest, Storage, StorageError, StorageRange,
};
use restow_vulkan::ash::{self, vk};
use restow_vulkan::{Gpu, VulkanDevice, VulkanStorage, VulkanStream};

use super::{BATCH_JOBS, Engine, Job, SLOT_BYTES, Verdict, await_end};

const SPIRV: &[u8] = include_bytes!("../../shaders/pattern.spv");

/// The most dispatches between two barriers. Each new job is compared with all of them.
const WAVE_JOBS: usize = 32;

pub(crate) struct VulkanEngine {
    stream: VulkanStream,
    objects: Objects,
    /// Holds the verdicts, apart from the memory that is being measured.
    storage: VulkanStorage,
    verdicts: PageId,
}

/// Each is null until it is made, and Vulkan lets a null object be destroyed.
struct Objects {
    device: VulkanDevice,
    set_layout: vk::DescriptorSetLayout,
    layout: vk::PipelineLayout,
    module: vk::ShaderModule,
    pipeline: vk::Pipeline,
    descriptor_pool: vk::DescriptorPool,
    sets: Vec<vk::DescriptorSet>,
    command_pool: vk::CommandPool,
    commands: vk::CommandBuffer,
}

impl VulkanEngine {
    pub(crate) fn new(gpu: &Gpu) -> Result<Self, StorageError> {
        let mut objects = Objects {
            device: gpu.device().clone(),
            set_layout: vk::DescriptorSetLayout::null(),
            layout: vk::PipelineLayout::null(),
            module: vk::ShaderModule::null(),
            pipeline: vk::Pipeline::null(),
            descriptor_pool: vk::DescriptorPool::null(),
            sets: Vec::new(),
            command_pool: vk::CommandPool::null(),
            commands: vk::CommandBuffer::null(),
        };
        objects.create(gpu.queue(0).family()).map_err(|error| gpu.device().error(error))?;
        let mut storage = gpu.storage()?;
        let request = PageRequest::new(BATCH_JOBS as u64 * SLOT_BYTES, Memory::Readback);
        let verdicts = storage.allocate(&request)?.id;
        Ok(Self { stream: VulkanStream::new(gpu.queue(0))?, objects, storage, verdicts })
    }
}

impl Engine for VulkanEngine {
    type Buffer = vk::Buffer;

    unsafe fn run(&mut self, jobs: &[Job<vk::Buffer>]) -> Result<Vec<Verdict>, StorageError> {
        let slots = StorageRange::new(self.verdicts, 0, jobs.len() as u64 * SLOT_BYTES);
        let mut cleared = self.storage.map_mut(slots)?;
        cleared.fill(0);
        cleared.finish()?;
        let verdicts = self.storage.buffer(self.verdicts).expect("the page is held");
        let signal = self.stream.next_signal();
        // SAFETY: the caller vouches for the jobs, and this returns only once they have ended.
        unsafe {
            self.objects.describe(jobs, verdicts);
            self.objects.record(jobs).map_err(|error| self.objects.device.error(error))?;
            self.stream.submit(&[self.objects.commands], &[], &signal)?;
        }
        await_end(&signal)?;
        Ok(Verdict::all(&self.storage.map(slots)?))
    }
}

impl Objects {
    fn create(&mut self, family: u32) -> Result<(), vk::Result> {
        let device = self.device.raw();
        let (storage, compute) =
            (vk::DescriptorType::STORAGE_BUFFER, vk::ShaderStageFlags::COMPUTE);
        let bindings = [0, 1].map(|number| {
            let binding = vk::DescriptorSetLayoutBinding::default().binding(number);
            binding.descriptor_type(storage).descriptor_count(1).stage_flags(compute)
        });
        let constants = [vk::PushConstantRange::default().stage_flags(compute).size(6 * 4)];
        let sizes =
            [vk::DescriptorPoolSize { ty: storage, descriptor_count: 2 * BATCH_JOBS as u32 }];
        let code = ash::util::read_spv(&mut Cursor::new(SPIRV)).expect("the SPIR-V is whole");
        // SAFETY: each object is made from live ones of this device, within the limits that every
        // device has, and the shader needs no feature.
        unsafe {
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            self.set_layout = device.create_descriptor_set_layout(&info, None)?;
            let set_layouts = [self.set_layout; BATCH_JOBS];
            let info = vk::PipelineLayoutCreateInfo::default().set_layouts(&set_layouts[..1]);
            self.layout =
                device.create_pipeline_layout(&info.push_constant_ranges(&constants), None)?;
            self.module = device
                .create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None)?;
            let stage =
                vk::PipelineShaderStageCreateInfo::default().stage(compute).module(self.module);
            let info = vk::ComputePipelineCreateInfo::default()
                .stage(stage.name(c"main"))
                .layout(self.layout);
            let pipelines =
                device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            self.pipeline = pipelines.map_err(|(_, error)| error)?[0];

            let info = vk::DescriptorPoolCreateInfo::default().max_sets(BATCH_JOBS as u32);
            self.descriptor_pool = device.create_descriptor_pool(&info.pool_sizes(&sizes), None)?;
            let info =
                vk::DescriptorSetAllocateInfo::default().descriptor_pool(self.descriptor_pool);
            self.sets = device.allocate_descriptor_sets(&info.set_layouts(&set_layouts))?;
            let info = vk::CommandPoolCreateInfo::default().queue_family_index(family);
            self.command_pool = device.create_command_pool(&info, None)?;
            let info = vk::CommandBufferAllocateInfo::default().command_pool(self.command_pool);
            self.commands = device.allocate_command_buffers(&info.command_buffer_count(1))?[0];
        }
        Ok(())
    }

    /// Points a set at each job's piece and verdict.
    ///
    /// # Safety
    /// As [`Engine::run`], and `verdicts` has a slot for each job.
    unsafe fn describe(&self, jobs: &[Job<vk::Buffer>], verdicts: vk::Buffer) {
        let buffers = (0..).zip(jobs).map(|(slot, job)| {
            let (offset, range) = (slot * SLOT_BYTES, Verdict::BYTES as u64);
            let piece = vk::DescriptorBufferInfo {
                buffer: job.buffer,
                offset: job.offset,
                range: job.range().size,
            };
            [piece, vk::DescriptorBufferInfo { buffer: verdicts, offset, range }]
        });
        let buffers: Vec<_> = buffers.collect();
        // A write of two descriptors runs on from binding 0 into binding 1.
        let writes = buffers.iter().zip(&self.sets).map(|(pair, &set)| {
            let write = vk::WriteDescriptorSet::default().dst_set(set).buffer_info(pair);
            write.descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
        });
        // SAFETY: no set is in use, offsets are aligned as the manager's are, and no piece is
        // larger than the binding range (VUID-VkWriteDescriptorSet-descriptorType-00328, -00333).
        unsafe { self.device.raw().update_descriptor_sets(&writes.collect::<Vec<_>>(), &[]) };
    }

    /// The stream puts a full barrier before and after these commands.
    ///
    /// # Safety
    /// [`describe`](Self::describe) was just called with the same jobs.
    unsafe fn record(&self, jobs: &[Job<vk::Buffer>]) -> Result<(), vk::Result> {
        let (device, commands) = (self.device.raw(), self.commands);
        let (point, stage) =
            (vk::PipelineBindPoint::COMPUTE, vk::PipelineStageFlags::COMPUTE_SHADER);
        let barrier = [vk::MemoryBarrier::default()
            .src_access_mask(vk::AccessFlags::SHADER_WRITE)
            .dst_access_mask(vk::AccessFlags::SHADER_READ | vk::AccessFlags::SHADER_WRITE)];
        let once = vk::CommandBufferBeginInfo::default()
            .flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
        let mut wave: Vec<StorageRange> = Vec::new();
        // SAFETY: the command buffer is not pending and is this thread's alone, and each dispatch
        // has a pipeline, a written set and its constants, and at most 32,768 groups.
        unsafe {
            device.reset_command_pool(self.command_pool, vk::CommandPoolResetFlags::empty())?;
            device.begin_command_buffer(commands, &once)?;
            device.cmd_bind_pipeline(commands, point, self.pipeline);
            for (job, &set) in jobs.iter().zip(&self.sets) {
                if wave.len() == WAVE_JOBS || wave.iter().any(|range| range.overlaps(&job.range()))
                {
                    device.cmd_pipeline_barrier(
                        commands,
                        stage,
                        stage,
                        Default::default(),
                        &barrier,
                        &[],
                        &[],
                    );
                    wave.clear();
                }
                wave.push(job.range());
                device.cmd_bind_descriptor_sets(commands, point, self.layout, 0, &[set], &[]);
                let (compute, parameters) = (vk::ShaderStageFlags::COMPUTE, job.parameters());
                device.cmd_push_constants(
                    commands,
                    self.layout,
                    compute,
                    0,
                    parameters.as_flattened(),
                );
                device.cmd_dispatch(commands, job.groups(), 1, 1);
            }
            device.end_command_buffer(commands)
        }
    }
}

impl Drop for Objects {
    fn drop(&mut self) {
        let device = self.device.raw();
        // SAFETY: no work is running, and `self.device` keeps the device alive.
        unsafe {
            device.destroy_command_pool(self.command_pool, None);
            device.destroy_descriptor_pool(self.descriptor_pool, None);
            device.destroy_pipeline(self.pipeline, None);
            device.destroy_shader_module(self.module, None);
            device.destroy_pipeline_layout(self.layout, None);
            device.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}
