//! Turns a queue's jobs of packing into commands, and keeps the sizes that they find.
//!
//! A job that finds a size has a slot: a word on the device in which the shader counts, and a word on the
//! host to which that is copied when the submission ends.

use std::sync::Arc;

use ash::vk;
use restow_storage::packing::{self, PACKED_ALIGNMENT, PackJob, PackSubmission, TILE};
use restow_storage::parts::{SizeSlots, TakenSlots, Touch};
use restow_storage::{Memory, Storage, StorageError, StorageRange, Wait};

use crate::commands::{Scope, barrier};
use crate::own_buffer::OwnBuffer;
use crate::pipeline::{Pipeline, words};
use crate::{VulkanDevice, VulkanStorage, VulkanTimeline, memory_type};

const SPIRV: &[u8] = include_bytes!("../shaders/packing.spv");
/// As in shaders/packing.comp.
const TILES_PER_GROUP: u32 = 4;
const SLOT_BYTES: u64 = size_of::<u32>() as u64;
/// Jobs that touch different bytes run side by side. A barrier after this many ranges bounds the search
/// for conflicts.
const MOST_RANGES_AT_ONCE: usize = 128;

#[derive(Debug)]
pub(crate) struct Packer {
    /// To measure, to pack and to unpack, which are the shader's variants 0, 1 and 2.
    pipelines: [Pipeline<9>; 3],
    slots: SizeSlots,
    counters: OwnBuffer,
    readback: Arc<OwnBuffer>,
    device: VulkanDevice,
}

/// Checked jobs, with their slots.
pub(crate) struct Prepared<'a> {
    packer: &'a Packer,
    storage: &'a VulkanStorage,
    jobs: &'a [PackJob],
    slots: TakenSlots,
}

impl Packer {
    pub(crate) fn new(device: &VulkanDevice) -> Result<Self, StorageError> {
        use vk::BufferUsageFlags as Usage;
        let buffer = |memory| {
            let (types, kind) = (&device.facts().memory, device.properties().device_type);
            let usage = Usage::STORAGE_BUFFER | Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
            let choose = |allowed| memory_type::choose(types, kind, allowed, memory);
            OwnBuffer::new(device, u64::from(SizeSlots::COUNT) * SLOT_BYTES, usage, choose)
        };
        let pipeline = |variant| Pipeline::new(device, SPIRV, variant);
        Ok(Self {
            counters: buffer(Memory::Device)?,
            readback: Arc::new(buffer(Memory::Readback)?),
            pipelines: [pipeline(0)?, pipeline(1)?, pipeline(2)?],
            slots: SizeSlots::default(),
            device: device.clone(),
        })
    }

    pub(crate) fn prepare<'a>(
        &'a self,
        storage: &'a VulkanStorage,
        jobs: &'a [PackJob],
    ) -> Result<Prepared<'a>, StorageError> {
        storage.check_jobs(&self.device, jobs)?;
        Ok(Prepared { packer: self, storage, jobs, slots: self.slots.take(jobs)? })
    }
}

impl Prepared<'_> {
    /// Records the jobs, with a barrier before and after them.
    ///
    /// # Safety
    /// `commands` is recording, outside a render pass, for a queue that computes.
    pub(crate) unsafe fn record(&self, commands: vk::CommandBuffer) {
        let Packer { counters, readback, device, .. } = self.packer;
        let (device, counters, readback) = (device.raw(), counters.buffer.raw, readback.buffer.raw);
        let region = |at| vk::BufferCopy { src_offset: at, dst_offset: at, size: SLOT_BYTES };
        let regions: Vec<_> = self.slots.iter().map(|slot| region(slot * SLOT_BYTES)).collect();
        // SAFETY: the caller's promise. Each region is one slot, which lies in both buffers.
        unsafe {
            if !regions.is_empty() {
                barrier(device, commands, Scope::DEVICE, Scope::TRANSFER);
                for region in &regions {
                    device.cmd_fill_buffer(commands, counters, region.src_offset, SLOT_BYTES, 0);
                }
            }
            barrier(device, commands, Scope::DEVICE, Scope::SHADER);
            self.dispatch_all(commands);
            if !regions.is_empty() {
                barrier(device, commands, Scope::SHADER, Scope::TRANSFER);
                device.cmd_copy_buffer(commands, counters, readback, &regions);
            }
            barrier(device, commands, Scope::DEVICE, Scope::DEVICE.and(Scope::HOST));
        }
    }

    /// # Safety
    /// As [`record`](Self::record).
    unsafe fn dispatch_all(&self, commands: vk::CommandBuffer) {
        let (mut slots, mut running) = (self.slots.iter(), Vec::<Touch>::new());
        let mut bound = None;
        for job in self.jobs {
            let races = job.touches().any(|new| running.iter().any(|old| old.conflicts_with(&new)));
            if races || running.len() >= MOST_RANGES_AT_ONCE {
                // SAFETY: the caller's promise.
                unsafe {
                    barrier(self.packer.device.raw(), commands, Scope::SHADER, Scope::SHADER)
                };
                running.clear();
            }
            running.extend(job.touches());
            let slot = if job.finds_size() { slots.next() } else { None };
            let variant = match job {
                PackJob::Measure { .. } => 0,
                PackJob::Pack { .. } => 1,
                PackJob::Unpack { .. } => 2,
            };
            let (pipeline, groups) =
                (&self.packer.pipelines[variant], tiles(job).div_ceil(TILES_PER_GROUP));
            // SAFETY: the caller's promise. The job's ranges were checked. The shader widens the plain
            // one to whole words, which lie in the same page, and changes no bit outside it.
            unsafe {
                if bound.replace(variant) != Some(variant) {
                    pipeline.bind(commands);
                }
                pipeline.dispatch(commands, self.constants(job, slot), groups);
            }
        }
    }

    /// The shader's `Job`.
    fn constants(&self, job: &PackJob, slot: Option<u64>) -> [u32; 9] {
        let address = |start: Option<u64>, offset| words(start.expect("it has addresses") + offset);
        let locate = |it: StorageRange| address(self.storage.device_address(it.page), it.offset);
        let ([a, b], [c, d]) = (locate(job.plain()), job.packed().map_or([0; 2], locate));
        let [e, f] = address(self.packer.counters.buffer.address, slot.unwrap_or(0) * SLOT_BYTES);
        let last_tile_bytes = (job.plain().size - 1) % TILE + 1;
        let room = job.packed().map_or(0, |packed| packed.size / PACKED_ALIGNMENT);
        [a, b, c, d, e, f, tiles(job), last_tile_bytes as u32, room.try_into().unwrap_or(u32::MAX)]
    }

    /// The jobs, once their commands have been submitted to end at `end`.
    pub(crate) fn submitted(self, end: Wait<VulkanTimeline>) -> PackSubmission {
        let (slots, readback) = (self.slots, self.packer.readback.clone());
        // The shader counts only the bodies.
        let sized = self.jobs.iter().filter(|job| job.finds_size());
        let directories: Vec<_> =
            sized.map(|job| packing::directory_bytes(job.plain().size)).collect();
        PackSubmission::new(end, move || {
            let memory = &readback.memory;
            memory.invalidate(0, memory.size())?;
            let first = memory.pointer().expect("the host sees readback memory").cast::<u32>();
            // SAFETY: the slots lie in the memory. Their jobs have ended, and no other job has them.
            let read = |slot| u64::from(unsafe { first.add(slot as usize).read_volatile() });
            let size = |(slot, directory)| directory + read(slot) * PACKED_ALIGNMENT;
            Ok(slots.iter().zip(&directories).map(size).collect())
        })
    }
}

fn tiles(job: &PackJob) -> u32 {
    job.plain().size.div_ceil(TILE) as u32
}
