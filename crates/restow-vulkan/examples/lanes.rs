//! A whole runtime with two streams and spilling: the tutorial of `docs/integrating.md`.

use std::time::Duration;

use restow::storage::{StorageError, Timeline, Wait};
use restow::{Access, Config, Handle, Lanes, Manager, Resolved, Submit};
use restow_vulkan::ash::vk;
use restow_vulkan::{Gpu, SharedQueue, VulkanDevice, VulkanStorage, VulkanStream, VulkanTimeline};

type Result<T = (), E = Box<dyn std::error::Error>> = std::result::Result<T, E>;
type Memory = Lanes<VulkanStorage, Commands>;
type Point = Wait<VulkanTimeline>;

const SIZE: u64 = 4 << 20;

fn open(gpu: &Gpu, config: Config) -> Result<Memory> {
    let manager = Manager::new(gpu.storage()?, config)?;
    let commands = [Commands::new(gpu.queue(0))?, Commands::new(gpu.queue(1))?];
    Ok(Lanes::new(manager, gpu.copy_queue()?, commands)?)
}

fn duplicate(memory: &mut Memory, lane: usize, input: &Handle) -> Result<Handle> {
    let mut operation = memory.prepare(lane, &[(input, Access::Read)], &[SIZE.into()])?;
    let (from, to) = (operation.places[0].clone(), operation.places[1].clone());
    memory.commands(lane).copies.push((from, to));
    Ok(operation.results.remove(0))
}

fn main() -> Result {
    let gpu = Gpu::new()?;
    let mut memory = open(&gpu, Config::new().budget(16 * SIZE).spill(1 << 30))?;

    let mut results = Vec::new();
    for value in 0..32 {
        let input = memory.reserve(0, SIZE)?;
        memory.write(&input, 0, &vec![value; SIZE as usize])?;
        let temporary = duplicate(&mut memory, 0, &input)?;
        results.push(duplicate(&mut memory, 1, &temporary)?);
    }
    for (value, result) in (0..).zip(&results) {
        let mut bytes = vec![0; SIZE as usize];
        memory.read(result, 0, &mut bytes)?;
        assert!(bytes.iter().all(|&byte| byte == value));
    }
    println!("{}", memory.manager().report());
    Ok(())
}

impl Submit<VulkanStorage> for Commands {
    fn timeline(&self) -> &VulkanTimeline {
        self.stream.timeline()
    }

    fn submit(&mut self, waits: &[Point], signal: &Point) -> Result<(), StorageError> {
        let buffer = self.record()?;
        // SAFETY: restow keeps every prepared place valid until `signal` has passed.
        unsafe { self.stream.submit(&[buffer], waits, signal) }
    }
}

struct Commands {
    stream: VulkanStream,
    device: VulkanDevice,
    pool: vk::CommandPool,
    buffer: vk::CommandBuffer,
    copies: Vec<(Resolved<vk::Buffer>, Resolved<vk::Buffer>)>,
}

impl Commands {
    fn new(queue: &SharedQueue) -> Result<Self> {
        let (stream, device) = (VulkanStream::new(queue)?, queue.device().clone());
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(queue.family());
        // SAFETY: the device has this queue family.
        let pool = unsafe { device.raw().create_command_pool(&info, None) }?;
        let info = vk::CommandBufferAllocateInfo::default().command_pool(pool);
        // SAFETY: no other thread has the pool.
        let buffers =
            unsafe { device.raw().allocate_command_buffers(&info.command_buffer_count(1)) };
        Ok(Self { stream, device, pool, buffer: buffers?[0], copies: Vec::new() })
    }

    fn wait_until_idle(&self) -> Result<(), StorageError> {
        self.timeline().wait(self.stream.next_signal().value - 1, Duration::from_secs(60))
    }

    fn record(&mut self) -> Result<vk::CommandBuffer, StorageError> {
        let copies = std::mem::take(&mut self.copies);
        self.wait_until_idle()?;
        let (raw, buffer, error) = (self.device.raw(), self.buffer, |it| self.device.error(it));
        let stage = vk::PipelineStageFlags::TRANSFER;
        let barrier = [vk::MemoryBarrier::default()
            .src_access_mask(vk::AccessFlags::MEMORY_WRITE)
            .dst_access_mask(vk::AccessFlags::MEMORY_READ | vk::AccessFlags::MEMORY_WRITE)];
        // SAFETY: the command buffer is idle, and each copy stays within its two places.
        unsafe {
            raw.reset_command_pool(self.pool, Default::default()).map_err(error)?;
            raw.begin_command_buffer(buffer, &Default::default()).map_err(error)?;
            for (from, to) in copies {
                let (src_offset, dst_offset, size) = (from.offset, to.offset, from.size);
                let region = vk::BufferCopy { src_offset, dst_offset, size };
                raw.cmd_copy_buffer(buffer, from.buffer, to.buffer, &[region]);
                raw.cmd_pipeline_barrier(
                    buffer,
                    stage,
                    stage,
                    Default::default(),
                    &barrier,
                    &[],
                    &[],
                );
            }
            raw.end_command_buffer(buffer).map_err(error)?;
        }
        Ok(buffer)
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        if self.wait_until_idle().is_ok() {
            // SAFETY: the pool's command buffer has finished.
            unsafe { self.device.raw().destroy_command_pool(self.pool, None) };
        }
    }
}

#[test]
#[ignore = "needs a Vulkan device"]
fn it_keeps_every_byte() {
    main().unwrap();
}
