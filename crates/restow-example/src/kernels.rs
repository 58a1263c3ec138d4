//! The compute pipelines. Each reads bindings 0 and 1, writes binding 2, and takes its arguments
//! as push constants.

use std::io::Cursor;
use std::sync::Arc;

use anyhow::Result;
use ash::{khr, vk};

use crate::owner::Owner;

/// The shaders, in the order of [`CODE`].
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kernel {
    Map,
    Matmul,
    Sum,
    Attend,
    Merge,
    Sample,
}

const CODE: [&[u8]; 6] = [
    include_bytes!("../shaders/map.spv"),
    include_bytes!("../shaders/matmul.spv"),
    include_bytes!("../shaders/sum.spv"),
    include_bytes!("../shaders/attend.spv"),
    include_bytes!("../shaders/merge.spv"),
    include_bytes!("../shaders/sample.spv"),
];
/// What matmul.comp takes, which is the most.
const ARGUMENT_WORDS: usize = 7;
const STAGE: vk::ShaderStageFlags = vk::ShaderStageFlags::COMPUTE;

/// One dispatch, but for its buffers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Launch<'a> {
    pub(crate) kernel: Kernel,
    pub(crate) groups: [u32; 2],
    pub(crate) arguments: &'a [u32],
}

pub(crate) struct Kernels {
    pub(crate) device: Arc<Owner>,
    push: khr::push_descriptor::Device,
    bindings: vk::DescriptorSetLayout,
    layout: vk::PipelineLayout,
    pipelines: Vec<vk::Pipeline>,
}

impl Kernels {
    pub(crate) fn new(device: Arc<Owner>) -> Result<Self> {
        let push = khr::push_descriptor::Device::new(&device.instance.raw, &device.raw);
        let (bindings, layout, pipelines) = Default::default();
        // Filled in step by step, so that a failure destroys what was made before it.
        let mut this = Self { device: device.clone(), push, bindings, layout, pipelines };
        let raw = &device.raw;

        let buffers = [0, 1, 2].map(|binding| {
            vk::DescriptorSetLayoutBinding::default()
                .binding(binding)
                .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
                .descriptor_count(1)
                .stage_flags(STAGE)
        });
        let info = vk::DescriptorSetLayoutCreateInfo::default()
            .flags(vk::DescriptorSetLayoutCreateFlags::PUSH_DESCRIPTOR_KHR)
            .bindings(&buffers);
        // SAFETY: push descriptors are enabled.
        this.bindings = unsafe { raw.create_descriptor_set_layout(&info, None) }?;

        let sets = [this.bindings];
        let size = 4 * ARGUMENT_WORDS as u32;
        let constants = [vk::PushConstantRange { stage_flags: STAGE, offset: 0, size }];
        let info = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets);
        // SAFETY: every device has 128 bytes of push constants.
        this.layout =
            unsafe { raw.create_pipeline_layout(&info.push_constant_ranges(&constants), None) }?;

        for code in CODE {
            let words = ash::util::read_spv(&mut Cursor::new(code))?;
            // SAFETY: the code is valid SPIR-V that fits the layout, and a pipeline outlives its module.
            let made = unsafe {
                let info = vk::ShaderModuleCreateInfo::default().code(&words);
                let module = raw.create_shader_module(&info, None)?;
                let stage = vk::PipelineShaderStageCreateInfo::default().stage(STAGE);
                let info = vk::ComputePipelineCreateInfo::default()
                    .stage(stage.module(module).name(c"main"))
                    .layout(this.layout);
                let made = raw.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
                raw.destroy_shader_module(module, None);
                made
            };
            this.pipelines.extend(made.map_err(|(_, error)| error)?);
        }
        Ok(this)
    }

    /// Records a dispatch, and a barrier that keeps the stream's promise to run in order.
    ///
    /// # Safety
    /// `commands` is recording, and the launch touches nothing outside `buffers`.
    pub(crate) unsafe fn record(
        &self,
        commands: vk::CommandBuffer,
        launch: Launch<'_>,
        buffers: &[vk::DescriptorBufferInfo; 3],
    ) {
        let mut words = [0; ARGUMENT_WORDS];
        words[..launch.arguments.len()].copy_from_slice(launch.arguments);
        let writes = [0, 1, 2].map(|binding| {
            vk::WriteDescriptorSet::default()
                .dst_binding(binding as u32)
                .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
                .buffer_info(&buffers[binding..=binding])
        });
        let order = [vk::MemoryBarrier::default()
            .src_access_mask(vk::AccessFlags::SHADER_WRITE)
            .dst_access_mask(vk::AccessFlags::SHADER_READ | vk::AccessFlags::SHADER_WRITE)];
        let (raw, point) = (&self.device.raw, vk::PipelineBindPoint::COMPUTE);
        let (stage, flags) = (vk::PipelineStageFlags::COMPUTE_SHADER, vk::DependencyFlags::empty());
        // SAFETY: the caller's promise, and all that the pipeline uses is set here.
        unsafe {
            raw.cmd_bind_pipeline(commands, point, self.pipelines[launch.kernel as usize]);
            self.push.cmd_push_descriptor_set(commands, point, self.layout, 0, &writes);
            raw.cmd_push_constants(commands, self.layout, STAGE, 0, bytemuck::cast_slice(&words));
            raw.cmd_dispatch(commands, launch.groups[0], launch.groups[1], 1);
            raw.cmd_pipeline_barrier(commands, stage, stage, flags, &order, &[], &[]);
        }
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        let raw = &self.device.raw;
        // SAFETY: every command pool held this until its work had ended. Null handles are ignored.
        unsafe {
            self.pipelines.iter().for_each(|&pipeline| raw.destroy_pipeline(pipeline, None));
            raw.destroy_pipeline_layout(self.layout, None);
            raw.destroy_descriptor_set_layout(self.bindings, None);
        }
    }
}
