//! The card's ceiling: the fastest single large copy, by a bare shader in each of several shapes.

use restow_storage::{Storage, StorageRange};
use restow_vulkan::ash::{util::read_spv, vk};

use crate::commands::Commands;
use crate::lab::{Lab, Result, median_of, rate};
use crate::pages::{BACKGROUND, Expected, Pages};

/// Invocations in a workgroup, and 16-byte loads in each.
const SHAPES: [[u32; 2]; 8] =
    [[128, 1], [128, 2], [128, 4], [256, 1], [256, 2], [256, 4], [512, 1], [256, 8]];

/// The best rate of any shape, in GB/s, over the first `size` bytes of two pages. A shape's rate
/// is the median of `runs`.
pub(crate) fn measure(
    lab: &Lab,
    pages: &mut Pages<'_>,
    [source, target]: [StorageRange; 2],
    size: u64,
    runs: usize,
) -> Result<f64> {
    let addresses = [source, target].map(|range| pages.storage.device_address(range.page));
    let [Some(from), Some(to)] = addresses else { return Ok(0.0) };
    let pushed = [from, to].map(u64::to_ne_bytes);
    let (device, limits) = (lab.gpu.device().raw(), lab.gpu.device().properties().limits);
    let mut commands = Commands::new(lab.gpu.queue(0))?;
    let code = read_spv(&mut std::io::Cursor::new(include_bytes!("../shaders/ceiling.spv")))?;
    let compute = vk::ShaderStageFlags::COMPUTE;
    let ranges = [vk::PushConstantRange { stage_flags: compute, offset: 0, size: 16 }];
    let layout = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&ranges);
    let ids = [(0, 0), (1, 4)].map(|(constant_id, offset)| vk::SpecializationMapEntry {
        constant_id,
        offset,
        size: 4,
    });

    let mut best = 0.0f64;
    // SAFETY: each shape is within the device's limits, its grid covers `size` bytes that both
    // pages have, and each run is waited for before anything is destroyed.
    unsafe {
        let layout = device.create_pipeline_layout(&layout, None)?;
        let module = device
            .create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None)?;
        for shape @ [width, loads] in SHAPES {
            let groups = (size / u64::from(16 * width * loads)) as u32;
            if width > limits.max_compute_work_group_size[0]
                || groups > limits.max_compute_work_group_count[0]
            {
                continue;
            }
            let data = shape.map(u32::to_ne_bytes).concat();
            let values = vk::SpecializationInfo::default().map_entries(&ids).data(&data);
            let mut info = vk::ComputePipelineCreateInfo::default().layout(layout);
            info.stage =
                info.stage.stage(compute).module(module).name(c"main").specialization_info(&values);
            let made = device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            let pipeline = made.map_err(|(_, error)| error)?[0];
            pages.fill(target, BACKGROUND)?;
            let seconds = median_of(runs, || {
                commands.device_time(|it, _| {
                    device.cmd_bind_pipeline(it, vk::PipelineBindPoint::COMPUTE, pipeline);
                    device.cmd_push_constants(it, layout, compute, 0, pushed.as_flattened());
                    device.cmd_dispatch(it, groups, 1, 1);
                    Ok(())
                })
            })?;
            device.destroy_pipeline(pipeline, None);
            if rate(size, seconds) > best {
                best = rate(size, seconds);
                let copied = Expected { offset: 0, size, position: 0 };
                pages.check(target, BACKGROUND, &[copied])?;
            }
        }
        device.destroy_shader_module(module, None);
        device.destroy_pipeline_layout(layout, None);
    }
    Ok(best)
}
