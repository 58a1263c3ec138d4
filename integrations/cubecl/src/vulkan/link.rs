//! Copies between the stock runtime's buffers and pinned pages, on two lanes beside its queue.
//!
//! The manager takes all work to run in order, as in one queue. The link keeps that true for all that
//! anyone can see: each queue waits, on the device, for the others' work on the same bytes.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ash::vk;
use cubecl_common::device::Device;
use cubecl_common::device_handle::{CallResultExt, DeviceHandle};
use cubecl_runtime::memory_management::ManagedMemoryId;
use cubecl_runtime::runtime::Runtime;
use cubecl_runtime::server::{BufferBinding, ServerStorage};
use cubecl_wgpu::wgpu::hal;
use cubecl_wgpu::wgpu::hal::api::Vulkan;
use cubecl_wgpu::{WgpuDevice, WgpuRuntime, WgpuSetup};
use restow::Access;
use restow::storage::{PageId, StorageError, StorageRange};

use super::arenas::SparseArenas;
use super::hazards::{Hazards, Use};
use super::hooks::Making;
use super::lane::{Address, Lane, new_timeline};
use super::result::storage_error;
use super::{hooks, pinned};
use crate::host_pages::{HostPage, HostPages};
use crate::link::{Arenas, Claim, Crossing, Direction, Link};
use crate::stock_server::{self, StockServer};

/// The stock runtime's place among the queues. The lanes come first, by [`Direction`].
const STOCK: usize = 2;
/// An epoch has at most this many pieces of work, as many as the stock runtime submits at once.
const EPOCH_WORK: u32 = 32;
/// Noting uses slows each launch by a sixth, so it stops after this many epochs without a crossing.
const QUIET_EPOCHS: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Page {
    OnDevice(ManagedMemoryId),
    OnHost(PageId),
}

pub(super) struct VulkanLink {
    server: DeviceHandle<<WgpuRuntime as Runtime>::Server>,
    setup: WgpuSetup,
    /// The lanes' queue family.
    family: u32,
    /// The stock runtime's work is cut into *epochs*, counted from 1. The end of each signals this.
    epochs: vk::Semaphore,
    order: Mutex<Order>,
}

struct Order {
    lanes: [Lane; 2],
    hazards: Hazards<Page>,
    ended_epoch: u64,
    /// The epochs in which the stock runtime's uses are noted. A crossing waits for all earlier ones.
    noted_epochs: Range<u64>,
    work_in_epoch: u32,
    /// The values of the lanes that the stock runtime's next work is sure to come after.
    awaited: [u64; 2],
    has_unseen_work: bool,
}

impl VulkanLink {
    /// `setup` is of restow's [instance](hooks::instance), and the stock runtime of `device` runs on it.
    pub(super) fn new(device: &WgpuDevice, setup: WgpuSetup) -> Result<Self, StorageError> {
        // SAFETY: the device is only used to make objects of the link's own.
        let vulkan = unsafe { setup.device.as_hal::<Vulkan>() }.expect("it was opened on Vulkan");
        let (family, count) = hooks::transfer_queues(vulkan.raw_physical_device())
            .unwrap_or((hooks::STOCK_FAMILY, 1));
        // SAFETY: the hooks gave the device these queues, and the lock.
        let lane = |index| unsafe { Lane::new(vulkan.raw_device(), family, index % count) };
        let order = Mutex::new(Order {
            lanes: [lane(0).map_err(storage_error)?, lane(1).map_err(storage_error)?],
            hazards: Hazards::new(),
            ended_epoch: 0,
            noted_epochs: 0..0,
            work_in_epoch: 0,
            awaited: [0; 2],
            has_unseen_work: false,
        });
        let epochs = new_timeline(vulkan.raw_device()).map_err(storage_error)?;
        drop(vulkan);
        Ok(Self { server: DeviceHandle::new(device.to_id()), setup, family, epochs, order })
    }

    fn order(&self) -> MutexGuard<'_, Order> {
        self.order.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn address(&self, place: &BufferBinding) -> Result<Address, StorageError> {
        let found = self.server.submit_blocking(|it| it.get_resource(place.clone(), place.stream));
        let found = found.unwrap_or_resume().map_err(stock_server::storage_error)?;
        // SAFETY: the buffer is not destroyed through its handle.
        let buffer =
            unsafe { found.resource().buffer.as_hal::<Vulkan>() }.expect("it is on Vulkan");
        // SAFETY: as above.
        Ok((unsafe { buffer.raw_handle() }, found.resource().offset))
    }

    /// Submits all that the stock runtime has been handed, and then the semaphores that `add` adds.
    fn submit(
        &self,
        stock: &StockServer,
        add: impl FnOnce(&hal::vulkan::Queue),
    ) -> Result<(), StorageError> {
        stock.call(|server, stream| server.flush(stream)).map_err(stock_server::storage_error)?;
        // SAFETY: the queue is only given semaphores.
        add(&unsafe { self.setup.queue.as_hal::<Vulkan>() }.expect("it is on Vulkan"));
        self.setup.queue.submit([]);
        Ok(())
    }

    fn end_epoch(&self, stock: &StockServer, order: &mut Order) -> Result<(), StorageError> {
        let epoch = order.ended_epoch + 1;
        self.submit(stock, |queue| queue.add_signal_semaphore(self.epochs, Some(epoch)))?;
        (order.ended_epoch, order.work_in_epoch) = (epoch, 0);
        Ok(())
    }

    /// Makes the stock runtime's next work come after a copy of each lane.
    fn await_copies(&self, stock: &StockServer, order: &mut Order, values: [u64; 2]) {
        for ((lane, awaited), value) in order.lanes.iter().zip(&mut order.awaited).zip(values) {
            // A wait costs a submission, and a copy that was made ahead has often finished.
            if value > *awaited {
                *awaited = lane.reached().unwrap_or(0).max(*awaited);
            }
            if value > *awaited {
                let (timeline, all) = (lane.timeline, vk::PipelineStageFlags::ALL_COMMANDS);
                let add =
                    |it: &hal::vulkan::Queue| it.add_wait_semaphore(timeline, Some(value), all);
                if self.submit(stock, add).is_err() {
                    // This fails only on a lost device, which runs nothing more.
                    _ = lane.wait(value);
                }
                *awaited = value;
            }
        }
    }

    /// Blocks until the host may make a use.
    fn wait_for(&self, next: Use<Page>) -> Result<(), StorageError> {
        let Order { lanes, hazards, .. } = &*self.order();
        let mut waits = lanes.iter().zip(hazards.before(&[next])).filter(|&(_, value)| value > 0);
        waits.try_for_each(|(lane, value)| lane.wait(value)).map_err(storage_error)
    }

    fn forget(&self, page: Page) {
        // This fails only on a lost device, which touches nothing more.
        _ = self.wait_for(Use { page, bytes: 0..u64::MAX, is_write: true });
        self.order().hazards.forget(page);
    }
}

impl Link for VulkanLink {
    fn allocate(&self, size: u64) -> Result<HostPage, StorageError> {
        pinned::allocate(&self.setup.device, size)
    }

    unsafe fn carry(
        &self,
        stock: &StockServer,
        pages: &HostPages,
        Crossing { device, host, direction }: &Crossing,
    ) -> Result<(), StorageError> {
        let is_fetch = *direction == Direction::ToDevice;
        let mut ends =
            [self.address(device)?, (pinned::buffer_of(pages.holding(*host)?), host.offset)];
        if is_fetch {
            ends.reverse();
        }
        let (order, uses) =
            (&mut *self.order(), [on_device(device, is_fetch), on_host(*host, !is_fetch)]);
        let waits = order.hazards.before(&uses);
        let open = order.ended_epoch + 1;
        if order.has_unseen_work || !order.noted_epochs.contains(&open) {
            order.noted_epochs.start = open + 1;
        }
        let epoch = waits[STOCK].max(order.noted_epochs.start - 1);
        order.noted_epochs.end = open + QUIET_EPOCHS;
        if epoch == open {
            self.end_epoch(stock, order)?;
        }
        let (lane, other) = (*direction as usize, 1 - *direction as usize);
        let after = [(self.epochs, epoch), (order.lanes[other].timeline, waits[other])];
        // SAFETY: both pages were made for the lanes' family, and are released only after `forget`.
        // `after` covers the queues' conflicting uses, and the caller vouches for the host's.
        let value = unsafe { order.lanes[lane].copy(ends, host.size, after) };
        order.hazards.note(&uses, lane, value.map_err(storage_error)?);
        Ok(())
    }

    fn runs_beside_kernels(&self) -> bool {
        true
    }

    fn making_page(&self, make: &mut dyn FnMut()) {
        hooks::making(Making::Page(self.family), make);
    }

    fn arenas(&self, size: u64) -> Result<Option<Box<dyn Arenas>>, StorageError> {
        // SAFETY: the device is only used to make objects of restow's own. It has the lanes' queues.
        let arenas = unsafe {
            let vulkan = self.setup.device.as_hal::<Vulkan>().expect("it was opened on Vulkan");
            SparseArenas::new(&vulkan, self.family, size)?
        };
        Ok(arenas.map(|it| Box::new(it) as _))
    }

    fn claim(&self, stock: &StockServer, claims: &mut dyn Iterator<Item = Claim<'_>>) {
        let order = &mut *self.order();
        let is_noting = |order: &Order| order.ended_epoch + 1 < order.noted_epochs.end;
        if is_noting(order) && order.work_in_epoch >= EPOCH_WORK {
            // If that fails the epoch only gets longer.
            _ = self.end_epoch(stock, order);
        }
        if !is_noting(order) {
            let all = order.lanes.each_ref().map(|lane| lane.submitted);
            return self.await_copies(stock, order, all);
        }
        order.work_in_epoch += 1;
        let real = claims.filter(|(place, _)| place.memory.descriptor().is_allocated());
        let uses: Vec<_> = real.map(|(it, access)| on_device(it, access != Access::Read)).collect();
        let [to_host, to_device, _] = order.hazards.before(&uses);
        self.await_copies(stock, order, [to_host, to_device]);
        order.hazards.note(&uses, STOCK, order.ended_epoch + 1);
    }

    fn expect_unseen_work(&self) {
        self.order().has_unseen_work = true;
    }

    fn settle(&self, range: StorageRange) -> Result<(), StorageError> {
        self.wait_for(on_host(range, true))
    }

    fn forget_on_device(&self, page: &BufferBinding) {
        self.forget(Page::OnDevice(page.memory.id()));
    }

    fn forget_on_host(&self, page: PageId) {
        self.forget(Page::OnHost(page));
    }

    fn finish(&self) -> Result<(), StorageError> {
        self.order().lanes.iter().try_for_each(|it| it.wait(it.submitted)).map_err(storage_error)
    }
}

fn on_device(place: &BufferBinding, is_write: bool) -> Use<Page> {
    Use { page: Page::OnDevice(place.memory.id()), bytes: place.range(), is_write }
}

fn on_host(range: StorageRange, is_write: bool) -> Use<Page> {
    Use { page: Page::OnHost(range.page), bytes: range.offset..range.end(), is_write }
}
