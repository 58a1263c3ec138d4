//! The copy shader's pipeline.
//!
//! `shaders/copy.spv` is `glslangValidator --target-env vulkan1.2` run on `shaders/copy.comp`.

use std::io::Cursor;

use ash::vk;
use restow_storage::StorageError;

use super::table::{Dispatch, words};
use crate::VulkanDevice;

const SPIRV: &[u8] = include_bytes!("../../shaders/copy.spv");

/// The words of the shader's push constants.
const PUSHED: usize = 6;

#[derive(Debug)]
pub(super) struct Shader {
    layout: vk::PipelineLayout,
    pipeline: vk::Pipeline,
    device: VulkanDevice,
}

impl Shader {
    pub(super) fn new(device: &VulkanDevice) -> Result<Self, StorageError> {
        let raw = device.raw();
        let stage = vk::ShaderStageFlags::COMPUTE;
        let pushed = [vk::PushConstantRange::default().stage_flags(stage).size(4 * PUSHED as u32)];
        let info = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&pushed);
        // SAFETY: every device has this much room for push constants.
        let layout = device.check(unsafe { raw.create_pipeline_layout(&info, None) })?;
        let pipeline = vk::Pipeline::null();
        let mut shader = Self { layout, pipeline, device: device.clone() };

        let code = ash::util::read_spv(&mut Cursor::new(SPIRV))
            .map_err(|error| StorageError::Driver(error.to_string()))?;
        let info = vk::ShaderModuleCreateInfo::default().code(&code);
        // SAFETY: the module is valid for Vulkan 1.2, and needs only `bufferDeviceAddress`.
        let module = device.check(unsafe { raw.create_shader_module(&info, None) })?;
        let stage =
            vk::PipelineShaderStageCreateInfo::default().stage(stage).module(module).name(c"main");
        let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(layout);
        // SAFETY: every device allows this workgroup, and a pipeline may outlive its module.
        let made = unsafe {
            let made = raw.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            raw.destroy_shader_module(module, None);
            made
        };
        shader.pipeline = device.check(made.map_err(|(_, result)| result))?[0];
        Ok(shader)
    }

    /// # Safety
    /// `commands` is recording, for a queue that computes.
    pub(super) unsafe fn bind(&self, commands: vk::CommandBuffer) {
        let point = vk::PipelineBindPoint::COMPUTE;
        // SAFETY: the caller's promise.
        unsafe { self.device.raw().cmd_bind_pipeline(commands, point, self.pipeline) };
    }

    /// # Safety
    /// The pipeline is bound in `commands`, and `wave` is of the table at the address `table`.
    pub(super) unsafe fn dispatch(&self, commands: vk::CommandBuffer, table: u64, wave: Dispatch) {
        let ([a, b], [c, d]) = (words(table + wave.regions), words(table + wave.index));
        let pushed: [_; PUSHED] = [a, b, c, d, wave.tiles, wave.shift].map(u32::to_ne_bytes);
        // Each axis takes 65535 groups or more, and a wave has fewer than 65535² tiles.
        let widest = self.device.properties().limits.max_compute_work_group_count[0];
        let rows = wave.tiles.div_ceil(widest);
        let (raw, stage) = (self.device.raw(), vk::ShaderStageFlags::COMPUTE);
        // SAFETY: the caller's promise, and the grid is within the device's limits.
        unsafe {
            raw.cmd_push_constants(commands, self.layout, stage, 0, pushed.as_flattened());
            raw.cmd_dispatch(commands, wave.tiles.div_ceil(rows), rows, 1);
        }
    }
}

impl Drop for Shader {
    fn drop(&mut self) {
        // SAFETY: its queue drops it only when no work uses it. A null pipeline is ignored.
        unsafe {
            self.device.raw().destroy_pipeline(self.pipeline, None);
            self.device.raw().destroy_pipeline_layout(self.layout, None);
        }
    }
}
