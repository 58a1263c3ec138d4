//! A compute pipeline whose only inputs are push constants.

use std::io::Cursor;

use ash::vk;
use restow_storage::StorageError;

use crate::VulkanDevice;

const STAGE: vk::ShaderStageFlags = vk::ShaderStageFlags::COMPUTE;

/// A shader with `PUSHED` words of push constants. Its owner drops it only when no work uses it.
#[derive(Debug)]
pub(crate) struct Pipeline<const PUSHED: usize> {
    layout: vk::PipelineLayout,
    raw: vk::Pipeline,
    device: VulkanDevice,
}

impl<const PUSHED: usize> Pipeline<PUSHED> {
    /// Compiles one of the committed shaders, which `cargo xtask shaders` builds. `variant` is the value
    /// of its specialization constant 0, if it has one.
    pub(crate) fn new(
        device: &VulkanDevice,
        spirv: &[u8],
        variant: u32,
    ) -> Result<Self, StorageError> {
        let raw = device.raw();
        let pushed = [vk::PushConstantRange::default().stage_flags(STAGE).size(4 * PUSHED as u32)];
        let info = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&pushed);
        // SAFETY: every device has this much room for push constants.
        let layout = device.check(unsafe { raw.create_pipeline_layout(&info, None) })?;
        let mut pipeline = Self { layout, raw: vk::Pipeline::null(), device: device.clone() };

        let code = ash::util::read_spv(&mut Cursor::new(spirv))
            .map_err(|error| StorageError::Driver(error.to_string()))?;
        let info = vk::ShaderModuleCreateInfo::default().code(&code);
        // SAFETY: the module is valid for Vulkan 1.2, and needs only `bufferDeviceAddress`.
        let module = device.check(unsafe { raw.create_shader_module(&info, None) })?;
        let (entries, value) =
            ([vk::SpecializationMapEntry::default().size(4)], variant.to_ne_bytes());
        let constants = vk::SpecializationInfo::default().map_entries(&entries).data(&value);
        let stage =
            vk::PipelineShaderStageCreateInfo::default().stage(STAGE).module(module).name(c"main");
        let stage = stage.specialization_info(&constants);
        let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(layout);
        // SAFETY: every device allows the shaders' workgroups, and a pipeline may outlive its module.
        let made = unsafe {
            let made = raw.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            raw.destroy_shader_module(module, None);
            made
        };
        pipeline.raw = device.check(made.map_err(|(_, result)| result))?[0];
        Ok(pipeline)
    }

    /// # Safety
    /// `commands` is recording, for a queue that computes.
    pub(crate) unsafe fn bind(&self, commands: vk::CommandBuffer) {
        let point = vk::PipelineBindPoint::COMPUTE;
        // SAFETY: the caller's promise.
        unsafe { self.device.raw().cmd_bind_pipeline(commands, point, self.raw) };
    }

    /// Dispatches at least `groups` workgroups, in rows. The shader must leave the spare ones idle.
    ///
    /// # Safety
    /// The pipeline is bound in `commands`, and the shader may run with these constants.
    pub(crate) unsafe fn dispatch(
        &self,
        commands: vk::CommandBuffer,
        pushed: [u32; PUSHED],
        groups: u32,
    ) {
        // Each axis takes 65535 groups or more, and no caller has 65535² of them.
        let rows = groups.div_ceil(self.device.properties().limits.max_compute_work_group_count[0]);
        let (raw, pushed) = (self.device.raw(), pushed.map(u32::to_ne_bytes));
        // SAFETY: the caller's promise, and the grid is within the device's limits.
        unsafe {
            raw.cmd_push_constants(commands, self.layout, STAGE, 0, pushed.as_flattened());
            raw.cmd_dispatch(commands, groups.div_ceil(rows), rows, 1);
        }
    }
}

impl<const PUSHED: usize> Drop for Pipeline<PUSHED> {
    fn drop(&mut self) {
        // SAFETY: no work uses it. A null pipeline is ignored.
        unsafe {
            self.device.raw().destroy_pipeline(self.raw, None);
            self.device.raw().destroy_pipeline_layout(self.layout, None);
        }
    }
}

/// An address as a shader reads it.
pub(crate) fn words(address: u64) -> [u32; 2] {
    [address as u32, (address >> 32) as u32]
}
