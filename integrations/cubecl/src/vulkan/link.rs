//! Copies between the stock runtime's buffers and pinned pages, in the stock runtime's own queue.
//!
//! They go through wgpu, which puts barriers around them and keeps their buffers alive.

use cubecl_common::device_handle::{CallResultExt, DeviceHandle};
use cubecl_runtime::runtime::Runtime;
use cubecl_runtime::server::{BufferBinding, ServerStorage};
use cubecl_wgpu::wgpu::{Buffer, BufferTransition, BufferUses, CommandEncoder};
use cubecl_wgpu::{WgpuResource, WgpuRuntime, WgpuSetup};
use restow::storage::StorageError;

use super::pinned;
use crate::host_pages::{HostPage, HostPages};
use crate::link::{Crossing, Direction, Link};
use crate::stock::{Stock, storage_error};

pub(super) struct VulkanLink {
    stock: Stock,
    server: DeviceHandle<<WgpuRuntime as Runtime>::Server>,
    setup: WgpuSetup,
}

impl VulkanLink {
    /// `setup` is the one that `stock` runs on.
    pub(super) fn new(stock: Stock, setup: WgpuSetup) -> Self {
        Self { server: DeviceHandle::new(stock.client.service_id().device), stock, setup }
    }

    fn resource(&self, place: &BufferBinding) -> Result<WgpuResource, StorageError> {
        let found = self.server.submit_blocking(|it| it.get_resource(place.clone(), place.stream));
        Ok(found.unwrap_or_resume().map_err(storage_error)?.resource().clone())
    }

    /// Submits what `record` records, after all that the stock runtime has been handed.
    fn submit(
        &self,
        record: impl FnOnce(&mut CommandEncoder) -> Result<(), StorageError>,
    ) -> Result<(), StorageError> {
        let mut encoder = self.setup.device.create_command_encoder(&Default::default());
        record(&mut encoder)?;
        self.stock.call(|server, stream| server.flush(stream)).map_err(storage_error)?;
        self.setup.queue.submit([encoder.finish()]);
        Ok(())
    }
}

impl Link for VulkanLink {
    fn allocate(&self, size: u64) -> Result<HostPage, StorageError> {
        pinned::allocate(&self.setup.device, size)
    }

    unsafe fn carry(&self, host: &HostPages, crossings: &[Crossing]) -> Result<(), StorageError> {
        self.submit(|encoder| {
            for Crossing { device, host: range, direction } in crossings {
                let device = self.resource(device)?;
                let on_device = (&device.buffer, device.offset);
                let on_host = (buffer_of(host.holding(*range)?), range.offset);
                let [source, target] = match direction {
                    Direction::ToHost => [on_device, on_host],
                    Direction::ToDevice => [on_host, on_device],
                };
                encoder.copy_buffer_to_buffer(source.0, source.1, target.0, target.1, range.size);
            }
            Ok(())
        })
    }

    fn settle(&self, page: &HostPage) -> Result<(), StorageError> {
        let to_host = BufferTransition { buffer: buffer_of(page), state: BufferUses::MAP_READ };
        self.submit(|encoder| {
            encoder.transition_resources([to_host].into_iter(), std::iter::empty());
            Ok(())
        })?;
        self.stock.finish().map_err(storage_error)
    }
}

fn buffer_of(page: &HostPage) -> &Buffer {
    page.owner().downcast_ref().expect("every page of this link is a pinned buffer")
}
