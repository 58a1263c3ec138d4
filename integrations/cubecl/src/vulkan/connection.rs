//! restow-vulkan on the stock runtime's device: its storage, and lanes on the transfer queues.

use std::sync::Arc;

use ash::vk;
use cubecl_common::device::Device;
use cubecl_common::device_handle::{CallResultExt, DeviceHandle};
use cubecl_runtime::runtime::Runtime;
use cubecl_runtime::server::{BufferBinding, ServerStorage};
use cubecl_wgpu::wgpu::hal;
use cubecl_wgpu::wgpu::hal::api::Vulkan;
use cubecl_wgpu::{WgpuDevice, WgpuRuntime, WgpuSetup};
use restow::storage::{CopyQueue, PageId, Storage, StorageError};
use restow_vulkan::{
    CopyEngine, DeviceDesc, SharedQueue, StorageOptions, VulkanDevice, VulkanQueue, VulkanStorage,
    VulkanTimeline,
};

use super::hooks::{self, Making, STOCK_FAMILY};
use super::queues::{InOrder, StockQueue, VulkanQueues};
use crate::back_end::{BackEnd, CopyQueues, SharedBackEnd, Sharing};
use crate::connection::Connection;
use crate::stock::Stock;
use crate::stock_server::{StockServer, storage_error};

type Result<T = ()> = std::result::Result<T, StorageError>;

/// A submission of restow's own takes three of wgpu's around it, which cost about as much as this many launches.
const LEAST_MOVES: usize = 12;

/// `setup` is of restow's [instance](hooks::instance), and the stock runtime of `device` runs on it.
pub(super) fn connect(
    stock: &StockServer,
    device: &WgpuDevice,
    setup: &WgpuSetup,
) -> Result<Connection> {
    // SAFETY: the device is only used to make objects of restow's own.
    let hal = unsafe { setup.device.as_hal::<Vulkan>() }.expect("it was opened on Vulkan");
    let (family, count) =
        hooks::transfer_queues(hal.raw_physical_device()).unwrap_or((STOCK_FAMILY, 1));
    let (vulkan, binder) = borrow(&hal, family)?;
    let queue = |family, index| {
        // SAFETY: the hooks gave the device this queue, and all its submissions take their lock.
        unsafe {
            let queue = hooks::Queue(vulkan.raw().get_device_queue(family, index));
            SharedQueue::new(&vulkan, family, Arc::new(queue))
        }
    };

    let mut options = StorageOptions::new();
    if let Some(binder) = binder {
        // The stock runtime binds no larger buffer.
        let largest = stock.client.properties().memory.max_page_size;
        options = options.sparse_queue(&queue(binder, 0)).arena_size(largest);
    }
    let storage = VulkanStorage::new(&vulkan, &options)?;
    let lane =
        |index| VulkanQueue::with_engine(&queue(family, index % count), CopyEngine::Transfer);
    let (lanes, signals) = ([lane(0)?, lane(1)?], VulkanTimeline::new(&vulkan)?);

    let stock = StockQueue { stock: stock.clone(), queue: setup.queue.clone() };
    let in_order =
        InOrder { stock: stock.clone(), own: VulkanQueue::new(&queue(STOCK_FAMILY, 0))? };
    let timelines = lanes.each_ref().map(|lane| lane.timeline().clone());
    let queues = VulkanQueues { stock, signals: signals.clone(), lanes: timelines };
    let lanes = lanes.map(|lane| Box::new(lane) as _);
    let back_end = BackEnd {
        limits: storage.limits().clone(),
        storage,
        sharing: Box::new(Buffers { server: DeviceHandle::new(device.to_id()), family }),
        queues: Some(CopyQueues {
            lanes,
            in_order: Some(Box::new(in_order)),
            least_moves: LEAST_MOVES,
            signals,
        }),
    };
    Ok(Connection {
        back_end: SharedBackEnd::new(back_end),
        queues: Some(Box::new(queues)),
        making_page: Arc::new(move |make| hooks::making(Making::Page(family), make)),
    })
}

/// The device as restow-vulkan knows it, and the family that binds arenas if it can have any.
fn borrow(device: &hal::vulkan::Device, lanes: u32) -> Result<(VulkanDevice, Option<u32>)> {
    let physical = device.raw_physical_device();
    let (instance, raw) = hooks::unhooked(device.raw_device());
    // SAFETY: these are plain queries.
    let (features, properties, families) = unsafe {
        (
            instance.get_physical_device_features(physical),
            instance.get_physical_device_properties(physical),
            instance.get_physical_device_queue_family_properties(physical),
        )
    };
    // On an integrated device CubeCL maps each of its buffers, which a sparse one does not allow.
    let has_arenas = features.sparse_residency_buffer == vk::TRUE
        && properties.device_type != vk::PhysicalDeviceType::INTEGRATED_GPU;
    let binds =
        |it: &u32| families[*it as usize].queue_flags.contains(vk::QueueFlags::SPARSE_BINDING);
    let binder = [lanes, STOCK_FAMILY].into_iter().find(binds).filter(|_| has_arenas);

    let desc = DeviceDesc::new(STOCK_FAMILY).queue_family(lanes).device_addresses(true);
    // The other half is for the stock runtime's uniforms and staging, each of which is an allocation.
    let share = properties.limits.max_memory_allocation_count / 2;
    let desc = desc.sparse_residency(has_arenas).max_allocations(share);
    // SAFETY: CubeCL enables addresses, and every core feature that a device has. It is never closed.
    Ok((unsafe { VulkanDevice::new(instance, physical, &raw, desc) }?, binder))
}

struct Buffers {
    server: DeviceHandle<<WgpuRuntime as Runtime>::Server>,
    /// The lanes' queue family.
    family: u32,
}

impl Buffers {
    /// The buffer of an allocation. During a dry run the stock runtime makes it only now, as `making` says.
    fn buffer(&self, allocation: &BufferBinding, making: Making) -> Result<vk::Buffer> {
        let found = self.server.submit_blocking(|server| {
            hooks::making(making, || server.get_resource(allocation.clone(), allocation.stream))
        });
        let found = found.unwrap_or_resume().map_err(storage_error)?;
        assert_eq!(found.resource().offset, 0, "a dedicated allocation has a buffer to itself");
        // SAFETY: the buffer is not destroyed through its handle.
        Ok(unsafe {
            found.resource().buffer.as_hal::<Vulkan>().expect("it is on Vulkan").raw_handle()
        })
    }
}

impl Sharing<VulkanStorage> for Buffers {
    fn allocate(
        &self,
        stock: &Stock,
        storage: &mut VulkanStorage,
        size: u64,
    ) -> Result<(BufferBinding, Option<PageId>)> {
        let mut page = None;
        let make = || {
            let page = page.insert(stock.allocate_page(size).map_err(storage_error)?);
            self.buffer(page, Making::Page(self.family))
        };
        // SAFETY: CubeCL's buffers have addresses and transfer usage, and the hooks share them with the
        // lanes' family. The binding keeps the buffer alive until the page has been released.
        let adopted = unsafe { storage.adopt(size, make) }?;
        Ok((page.expect("it was made"), Some(adopted)))
    }

    fn lend(&self, stock: &Stock, arena: vk::Buffer, size: u64) -> Result<BufferBinding> {
        let making = Making::Arena(arena);
        let lent = stock.allocate_dedicated(size, |make| hooks::making(making, make));
        let lent = lent.map_err(storage_error)?;
        assert_eq!(self.buffer(&lent, making)?, arena, "the stock runtime takes the arena");
        Ok(lent)
    }
}
