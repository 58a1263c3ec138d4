//! Buffers as committed resources of Direct3D 12, each of which has a heap of its own.

use restow_storage::{Backing, Limits, PageId, PageRequest, StorageError};
use wgpu::hal::api;
use windows::Win32::Foundation::E_OUTOFMEMORY;
use windows::Win32::Graphics::Direct3D12 as d3d;
use windows::Win32::Graphics::Dxgi::Common::DXGI_SAMPLE_DESC;

use super::maker::{OwnMemory, padded_size};
use crate::native::dx12_buffer;

/// A committed buffer takes a multiple of this.
const GRANULARITY: u64 = d3d::D3D12_DEFAULT_RESOURCE_PLACEMENT_ALIGNMENT as u64;

#[derive(Debug)]
struct Dx12 {
    raw: d3d::ID3D12Device,
    device: wgpu::Device,
}

pub(super) fn connect(device: &wgpu::Device, limits: &mut Limits) -> Option<Box<dyn OwnMemory>> {
    // SAFETY: the device is only borrowed.
    let raw = unsafe { device.as_hal::<api::Dx12>() }?.raw_device().clone();
    limits.round_pages(GRANULARITY, GRANULARITY);
    Some(Box::new(Dx12 { raw, device: device.clone() }))
}

impl OwnMemory for Dx12 {
    fn create_buffer(
        &mut self,
        id: PageId,
        request: &PageRequest,
        descriptor: &wgpu::BufferDescriptor<'_>,
    ) -> Result<(wgpu::Buffer, Backing), StorageError> {
        let size = padded_size(descriptor).next_multiple_of(GRANULARITY);
        let counted = if request.memory.may_lie_on_device() { size } else { request.size };
        if counted > request.room {
            return Err(StorageError::OutOfMemory);
        }
        let heap =
            d3d::D3D12_HEAP_PROPERTIES { Type: d3d::D3D12_HEAP_TYPE_DEFAULT, ..Default::default() };
        let description = d3d::D3D12_RESOURCE_DESC {
            Dimension: d3d::D3D12_RESOURCE_DIMENSION_BUFFER,
            Width: size,
            Height: 1,
            DepthOrArraySize: 1,
            MipLevels: 1,
            SampleDesc: DXGI_SAMPLE_DESC { Count: 1, Quality: 0 },
            Layout: d3d::D3D12_TEXTURE_LAYOUT_ROW_MAJOR,
            Flags: d3d::D3D12_RESOURCE_FLAG_ALLOW_UNORDERED_ACCESS,
            ..Default::default()
        };
        let (flags, state) = (d3d::D3D12_HEAP_FLAG_NONE, d3d::D3D12_RESOURCE_STATE_COMMON);
        let mut resource = None::<d3d::ID3D12Resource>;
        // SAFETY: it reads the two descriptions, and writes one interface.
        unsafe {
            self.raw.CreateCommittedResource(&heap, flags, &description, state, None, &mut resource)
        }
        .map_err(|error| match error.code() {
            E_OUTOFMEMORY => StorageError::OutOfMemory,
            _ => StorageError::Driver(error.to_string()),
        })?;
        let resource =
            resource.ok_or_else(|| StorageError::Driver("no resource was made".into()))?;
        // SAFETY: the resource is this device's, and a buffer of `size` bytes, which covers the
        // descriptor. Its flags allow every usage, and the driver has zeroed it.
        let buffer = unsafe {
            self.device.create_buffer_from_hal::<api::Dx12>(dx12_buffer(resource, size), descriptor)
        };
        Ok((buffer, Backing { id: id.0, size: counted, offset: 0 }))
    }

    /// wgpu owns the resource, and releases it with the buffer.
    fn release(&mut self, _id: PageId) {}
}
