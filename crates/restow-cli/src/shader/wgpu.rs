//! Runs pattern.wgsl on wgpu, which orders the dispatches by itself.

use std::num::NonZeroU64;

use restow::storage::{Memory, PageId, PageRequest, Storage, StorageError, StorageRange, Wait};
use restow_wgpu::{WgpuDevice, WgpuStorage, WgpuTimeline};

use super::{BATCH_JOBS, Engine, Job, SLOT_BYTES, Verdict, await_end};

pub(crate) struct WgpuEngine {
    gpu: WgpuDevice,
    pipeline: wgpu::ComputePipeline,
    timeline: WgpuTimeline,
    /// Holds the slots and their copy for the host, apart from the memory that is being measured.
    storage: WgpuStorage,
    slots: PageId,
    verdicts: PageId,
}

/// Makes wgpu calls whose failure would otherwise be a panic.
fn catching<T>(device: &wgpu::Device, calls: impl FnOnce() -> T) -> Result<T, StorageError> {
    use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
    let mut scopes =
        [Validation, Internal, OutOfMemory].map(|filter| device.push_error_scope(filter));
    let made = calls();
    scopes.reverse();
    let errors = scopes.map(|scope| pollster::block_on(scope.pop()));
    errors
        .into_iter()
        .flatten()
        .next()
        .map_or(Ok(made), |error| Err(StorageError::Driver(error.to_string())))
}

impl WgpuEngine {
    pub(crate) fn new(gpu: &WgpuDevice) -> Result<Self, StorageError> {
        let device = gpu.raw();
        let pipeline = catching(device, || {
            device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: None,
                module: &device
                    .create_shader_module(wgpu::include_wgsl!("../../shaders/pattern.wgsl")),
                entry_point: None,
                compilation_options: Default::default(),
                cache: None,
            })
        })?;
        let mut storage = gpu.storage();
        let mut page =
            |memory| storage.allocate(&PageRequest::new(BATCH_JOBS as u64 * SLOT_BYTES, memory));
        let (slots, verdicts) = (page(Memory::Device)?.id, page(Memory::Readback)?.id);
        Ok(Self { gpu: gpu.clone(), pipeline, timeline: gpu.timeline(), storage, slots, verdicts })
    }

    fn record(&self, jobs: &[Job<wgpu::Buffer>]) -> wgpu::CommandBuffer {
        let [slots, verdicts] = [self.slots, self.verdicts]
            .map(|page| self.storage.buffer(page).expect("the page is held"));
        let mut contents = vec![0; jobs.len() * SLOT_BYTES as usize];
        for (slot, job) in contents.chunks_mut(SLOT_BYTES as usize).zip(jobs) {
            let parameters = job.parameters();
            slot[Verdict::BYTES..][..size_of_val(&parameters)]
                .copy_from_slice(parameters.as_flattened());
        }
        self.gpu.raw_queue().write_buffer(&slots, 0, &contents);

        let (device, layout) = (self.gpu.raw(), self.pipeline.get_bind_group_layout(0));
        let mut encoder = device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&self.pipeline);
        for (slot, job) in (0..).zip(jobs) {
            let bound = [
                (0, &job.buffer, job.offset, job.range().size),
                (1, &slots, slot * SLOT_BYTES, SLOT_BYTES),
            ];
            let entries = bound.map(|(binding, buffer, offset, size)| {
                let range = wgpu::BufferBinding { buffer, offset, size: NonZeroU64::new(size) };
                wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) }
            });
            let group =
                wgpu::BindGroupDescriptor { label: None, layout: &layout, entries: &entries };
            pass.set_bind_group(0, &device.create_bind_group(&group), &[]);
            pass.dispatch_workgroups(job.groups(), 1, 1);
        }
        drop(pass);
        encoder.copy_buffer_to_buffer(&slots, 0, &verdicts, 0, contents.len() as u64);
        encoder.finish()
    }
}

impl Engine for WgpuEngine {
    type Buffer = wgpu::Buffer;

    unsafe fn run(&mut self, jobs: &[Job<wgpu::Buffer>]) -> Result<Vec<Verdict>, StorageError> {
        let commands = catching(self.gpu.raw(), || self.record(jobs))?;
        let signal = Wait { timeline: self.timeline.clone(), value: self.timeline.submitted() + 1 };
        self.gpu.submit([commands], &[], &signal)?;
        await_end(&signal)?;
        let slots = StorageRange::new(self.verdicts, 0, jobs.len() as u64 * SLOT_BYTES);
        Ok(Verdict::all(&self.storage.map(slots)?))
    }
}
