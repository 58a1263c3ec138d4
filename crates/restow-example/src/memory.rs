//! The memory glue: every allocation, address, submission and capture of the runtime goes through
//! here. An address is good only for the batch or capture that it was resolved for.

use ash::vk;
use restow::{Access, Batch, Capture, Config, Handle, Manager, Memory, NewPages};
use restow::{Recording, Request, Resident, Resolved, Result, Stream};
use restow_vulkan::{VulkanQueue, VulkanStorage};

use crate::{Device, commands::Commands};

/// A stream, and its batch that is being recorded.
pub(crate) struct Lane {
    pub(crate) commands: Commands,
    stream: Stream,
    batch: Option<Batch>,
}

impl Lane {
    fn new(manager: &Manager<VulkanStorage>, commands: Commands) -> Result<Self> {
        Ok(Self { stream: manager.stream(commands.timeline().clone())?, batch: None, commands })
    }

    fn batch(&mut self, manager: &Manager<VulkanStorage>) -> Result<&mut Batch> {
        let batch = self.batch.take().map_or_else(|| manager.begin(&self.stream), Ok)?;
        Ok(self.batch.insert(batch))
    }

    fn submit(&mut self, manager: &Manager<VulkanStorage>) -> Result<()> {
        let Some(batch) = self.batch.take() else { return Ok(()) };
        manager.submit(batch, |waits, signal| self.commands.submit(waits, signal))
    }
}

pub(crate) struct Glue {
    pub(crate) manager: Manager<VulkanStorage>,
    pub(crate) compute: Lane,
    uploads: Lane,
    copies: VulkanQueue,
    pub(crate) recording: Option<Recording>,
    may_move: bool,
}

impl Glue {
    pub(crate) fn new(device: &Device, config: Config, may_move: bool) -> Result<Self> {
        let storage = VulkanStorage::new(&device.lent, &device.options)?;
        let mut manager = Manager::new(storage, config)?;
        if manager.report().host_cap.is_some() {
            let [fetch, copy_out] = device.transfers.each_ref().map(VulkanQueue::new);
            manager = manager.with_spill_queues(fetch?, copy_out?)?;
        }
        let compute = Lane::new(&manager, Commands::new(&device.compute, &device.kernels)?)?;
        let uploads = Lane::new(&manager, Commands::new(&device.uploads, &device.kernels)?)?;
        let copies = VulkanQueue::new(&device.compute)?;
        Ok(Self { manager, compute, uploads, copies, recording: None, may_move })
    }

    pub(crate) fn submit(&mut self) -> Result<()> {
        self.compute.submit(&self.manager)
    }

    pub(crate) fn reserve(&mut self, size: u64, label: &str) -> Result<Handle> {
        self.reserve_for(&self.compute.stream.clone(), size, label)
    }

    fn reserve_for(&mut self, stream: &Stream, size: u64, label: &str) -> Result<Handle> {
        let request = Request::new(size).label(label).stream(stream);
        if let Some(handle) = self.manager.try_reserve(request)? {
            return Ok(handle);
        }
        // Nothing that an open batch uses can move, or be waited for.
        self.submit()?;
        if self.may_move {
            self.manager.reserve_moving(request.wait(true), &mut self.copies)
        } else {
            self.manager.reserve(request.wait(true))
        }
    }

    pub(crate) fn make_resident(&mut self, operands: &[(&Handle, Access)]) -> Result<Resident> {
        if let Some(resident) = self.manager.try_make_resident(operands)? {
            return Ok(resident);
        }
        // Nothing that an open batch uses can leave, and the device should not idle meanwhile.
        self.submit()?;
        self.manager.make_resident(operands, &mut self.copies)
    }

    pub(crate) fn resolve(&mut self, handle: &Handle, access: Access) -> Result<Range> {
        let manager = &self.manager;
        Ok(range(match &mut self.recording {
            Some(recording) => manager.resolve_captured(recording, handle, access)?,
            None => manager.resolve_in(self.compute.batch(manager)?, handle, access)?,
        }))
    }

    pub(crate) fn can_mut(&self, handle: &Handle) -> bool {
        self.recording.as_ref().map_or(handle.can_mut(), |recording| recording.can_mut(handle))
    }

    pub(crate) fn upload(&mut self, bytes: &[u8], label: &str) -> Result<Handle> {
        let size = bytes.len() as u64;
        let target = self.reserve_for(&self.uploads.stream.clone(), size, label)?;
        let staging = self.manager.reserve(Request::new(size).memory(Memory::Upload).wait(true))?;
        let mut mapped = self.manager.map_mut(&staging)?;
        mapped.copy_from_slice(bytes);
        mapped.finish()?;

        let batch = self.uploads.batch(&self.manager)?;
        let from = self.manager.resolve_in(batch, &staging, Access::Read)?;
        let to = self.manager.resolve_in(batch, &target, Access::Overwrite)?;
        // SAFETY: two allocations of one size, which the batch keeps until the copy has run.
        unsafe { self.uploads.commands.copy([from, to].map(range)) }?;
        self.uploads.submit(&self.manager).map(|()| target)
    }

    pub(crate) fn read(&mut self, handle: &Handle, bytes: &mut [u8]) -> Result<()> {
        self.submit()?;
        self.manager.read(handle, 0, bytes, &mut self.copies)
    }

    pub(crate) fn begin_capture(&mut self) -> Result<()> {
        self.submit()?;
        self.recording = Some(self.manager.begin_capture(NewPages::Allow, &mut self.copies)?);
        Ok(self.compute.commands.begin_reusable()?)
    }

    pub(crate) fn end_capture(&mut self) -> Result<Graph> {
        let capture = self.recording.take().expect("a capture has begun").finish();
        Ok(Graph(capture, self.compute.commands.end()?))
    }

    pub(crate) fn replay(&mut self, Graph(capture, commands): &Graph) -> Result<()> {
        self.manager.replay(self.compute.batch(&self.manager)?, capture)?;
        // SAFETY: the capture kept its addresses good until now, and the batch does from here on.
        Ok(unsafe { self.compute.commands.execute(*commands) }?)
    }
}

/// A reusable command buffer, and what keeps the addresses in it good.
#[derive(Debug)]
pub struct Graph(Capture, vk::CommandBuffer);

type Range = vk::DescriptorBufferInfo;

fn range(Resolved { buffer, offset, size, .. }: Resolved<vk::Buffer>) -> Range {
    Range { buffer, offset, range: size }
}
