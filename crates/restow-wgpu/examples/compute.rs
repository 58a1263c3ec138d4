//! Doubles arrays of numbers in compute passes, lets restow pack them together, and doubles them again.

use std::error::Error;
use std::num::NonZeroU64;

use restow::{Access, Config, Handle, Manager, Stream};
use restow_wgpu::{WgpuDevice, WgpuStorage, wgpu};

const SHADER: &str = "
@group(0) @binding(0) var<storage, read_write> numbers: array<u32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    numbers[id.x] *= 2u;
}";
const COUNT: u32 = 1 << 16;

fn double(
    device: &WgpuDevice,
    pipeline: &wgpu::ComputePipeline,
    manager: &Manager<WgpuStorage>,
    stream: &Stream,
    numbers: &Handle,
) -> Result<(), restow::Error> {
    // A handle is resolved for each submission, since it may have moved since the last.
    let mut batch = manager.begin(stream)?;
    let place = manager.resolve_in(&mut batch, numbers, Access::Write)?;
    let binding = wgpu::BufferBinding {
        buffer: &place.buffer,
        offset: place.offset,
        size: NonZeroU64::new(place.size),
    };
    let group = device.raw().create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &pipeline.get_bind_group_layout(0),
        entries: &[wgpu::BindGroupEntry {
            binding: 0,
            resource: wgpu::BindingResource::Buffer(binding),
        }],
    });
    let mut encoder = device.raw().create_command_encoder(&Default::default());
    let mut pass = encoder.begin_compute_pass(&Default::default());
    pass.set_pipeline(pipeline);
    pass.set_bind_group(0, &group, &[]);
    pass.dispatch_workgroups(COUNT / 64, 1, 1);
    drop(pass);
    manager.submit(batch, |waits, signal| device.submit([encoder.finish()], waits, signal))
}

fn main() -> Result<(), Box<dyn Error>> {
    let device = WgpuDevice::open()?;
    let source = wgpu::ShaderSource::Wgsl(SHADER.into());
    let pipeline = device.raw().create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &device
            .raw()
            .create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });
    let manager = Manager::new(device.storage(), Config::new())?;
    let (stream, mut queue) = (manager.stream(device.timeline())?, device.copy_queue());

    // Keeping one array in four leaves every page mostly empty.
    let arrays = (0..128).map(|_| manager.reserve(u64::from(4 * COUNT)));
    let arrays: Vec<_> = arrays.collect::<Result<Vec<_>, _>>()?.into_iter().step_by(4).collect();
    let times =
        |factor: u32| (0..COUNT).flat_map(|n| (factor * n).to_le_bytes()).collect::<Vec<_>>();
    for (factor, array) in (1..).zip(&arrays) {
        manager.write(array, 0, &times(factor), &mut queue)?;
        double(&device, &pipeline, &manager, &stream, array)?;
    }

    manager.cleanup(&mut queue)?;
    println!("{}", manager.report());
    assert!(manager.report().moves > 0);

    for (factor, array) in (1..).zip(&arrays) {
        double(&device, &pipeline, &manager, &stream, array)?;
        let mut result = times(0);
        manager.read(array, 0, &mut result, &mut queue)?;
        assert!(result == times(4 * factor));
    }
    Ok(())
}

#[test]
#[ignore = "needs a Vulkan device"]
fn the_numbers_survive_a_move_between_two_passes() {
    main().unwrap();
}
