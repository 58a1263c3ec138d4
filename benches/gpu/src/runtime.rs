//! A stand-in for a runtime: a manager, two streams, and allocations whose bytes are known.

use fastrand::Rng;
use restow::{Access, Config, Handle, Layout, Manager, Request, Stream};
use restow_storage::{Storage, Timeline};
use restow_vulkan::ash::vk;
use restow_vulkan::{VulkanDevice, VulkanQueue, VulkanStorage};

use crate::commands::Commands;
use crate::lab::{Lab, MIB, Result};
use crate::meter::Metered;
use crate::noise::{Noise, PERIOD, periods};
use crate::pages::Pages;

/// An allocation that holds the noise from `position` on.
pub(crate) struct Item {
    pub(crate) handle: Handle,
    pub(crate) size: u64,
    position: u64,
}

/// What one batch does.
pub(crate) enum Work<'a> {
    /// Overwrites each with other noise.
    Rewrite(&'a mut [Item]),
    /// Copies the first over the second, which is the same size.
    Copy(&'a Item, &'a mut Item),
}

struct Worker {
    stream: Stream,
    commands: Commands,
}

pub(crate) struct Runtime<'a> {
    /// Dropped first, which waits for the work that uses the rest.
    workers: Vec<Worker>,
    pub(crate) manager: Manager<VulkanStorage>,
    pub(crate) copies: VulkanQueue,
    pub(crate) rng: Rng,
    /// The bytes that each batch also copies outside the manager, to keep its queue busy.
    pub(crate) ballast: u64,
    /// Two periods of noise, and then each worker's ballast.
    fixed: vk::Buffer,
    _fixed_memory: Pages<'a>,
    noise: &'a Noise,
    read: Vec<u8>,
    device: VulkanDevice,
}

/// The layouts that move allocations to stay small, where the device has them.
pub(crate) fn layouts(lab: &Lab) -> impl Iterator<Item = Layout> {
    [Layout::Compact].into_iter().chain(lab.gpu.info().sparse_residency.then_some(Layout::Arena))
}

/// The most ballast that a batch can have.
pub(crate) fn most_ballast(lab: &Lab) -> u64 {
    256 * MIB / lab.scale
}

impl<'a> Runtime<'a> {
    pub(crate) fn new(lab: &'a Lab, config: Config) -> Result<Self> {
        let mut pages = Pages::new(lab)?;
        let fixed = pages.allocate(2 * PERIOD + 4 * most_ballast(lab))?;
        pages.fill(fixed, 0)?;
        let metered = Metered::new(&lab.gpu)?;
        let manager = Manager::new(metered.storage()?, config)?;
        let mut workers = Vec::new();
        for queue in &metered.queues {
            let commands = Commands::new(queue)?;
            workers.push(Worker {
                stream: manager.stream(commands.stream.timeline().clone())?,
                commands,
            });
        }
        Ok(Self {
            workers,
            manager,
            copies: VulkanQueue::new(&metered.queues[0])?,
            rng: Rng::with_seed(4),
            ballast: 0,
            fixed: pages.storage.buffer(fixed.page).ok_or("a page has no buffer")?,
            _fixed_memory: pages,
            noise: &lab.noise,
            read: vec![0; PERIOD as usize],
            device: lab.gpu.device().clone(),
        })
    }

    /// An allocation for `worker`, whose bytes are yet to be written. Others may move to make room.
    pub(crate) fn reserve(&mut self, worker: usize, size: u64) -> Result<Item> {
        let request = Request::new(size).stream(&self.workers[worker].stream).wait(true);
        Ok(Item {
            handle: self.manager.reserve_moving(request, &mut self.copies)?,
            size,
            position: 0,
        })
    }

    /// How many of a worker's batches have not finished.
    pub(crate) fn backlog(&self, worker: usize) -> Result<u64> {
        let stream = &self.workers[worker].commands.stream;
        Ok(stream.timeline().submitted() - stream.timeline().reached()?)
    }

    /// Submits one batch, and does not wait for it.
    pub(crate) fn submit(&mut self, worker: usize, work: Work<'_>) -> Result {
        let Worker { stream, commands } = &mut self.workers[worker];
        let (mut batch, recording) = (self.manager.begin(stream)?, commands.begin()?);
        let mut place = |item: &Item, access| {
            let resolved = self.manager.resolve_in(&mut batch, &item.handle, access);
            resolved.map(|resolved| (resolved.buffer, resolved.offset))
        };
        let copy = |(source, src_offset), (target, dst_offset), size| {
            let region = [vk::BufferCopy { src_offset, dst_offset, size }];
            // SAFETY: it is recording, and the batch's ranges are distinct and in their buffers.
            unsafe { self.device.raw().cmd_copy_buffer(recording, source, target, &region) };
        };
        match work {
            Work::Rewrite(items) => {
                for item in items {
                    item.position = 256 * self.rng.u64(..PERIOD / 256);
                    let (buffer, offset) = place(item, Access::Overwrite)?;
                    for part in periods(item.size) {
                        let target = (buffer, offset + part.start);
                        copy((self.fixed, item.position), target, part.end - part.start);
                    }
                }
            }
            Work::Copy(source, target) => {
                copy(place(source, Access::Read)?, place(target, Access::Overwrite)?, source.size);
                target.position = source.position;
            }
        }
        if self.ballast > 0 {
            let at = 2 * PERIOD + 2 * worker as u64 * self.ballast;
            copy((self.fixed, at), (self.fixed, at + self.ballast), self.ballast);
        }
        // SAFETY: the manager keeps what the batch resolved, and the workers are dropped first.
        Ok(self
            .manager
            .submit(batch, |waits, signal| unsafe { commands.submit(recording, waits, signal) })?)
    }

    /// Reads an allocation back, and compares every byte.
    pub(crate) fn check(&mut self, item: &Item) -> Result {
        for part in periods(item.size) {
            let bytes = &mut self.read[..(part.end - part.start) as usize];
            self.manager.read(&item.handle, part.start, bytes, &mut self.copies)?;
            if bytes != self.noise.at(item.position, part.end - part.start) {
                return Err(format!(
                    "a byte is wrong in {part:?} of an allocation of {}",
                    item.size
                )
                .into());
            }
        }
        Ok(())
    }
}
