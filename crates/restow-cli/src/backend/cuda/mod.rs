//! A CUDA device, with copies and the verifier on one stream.

mod paging;
#[cfg(all(test, feature = "cuda-tests"))]
mod tests;
mod verifier;

use restow_cuda::{CudaDevice, CudaQueue, CudaStorage, CudaStream};

use super::device::{Description, Device};
use crate::failure::Failure;
use verifier::KernelVerifier;

/// The device with this number or this part of a name, or else the first.
pub(crate) fn find(wanted: Option<&str>) -> Result<CudaDevice, Failure> {
    let Some(wanted) = wanted else { return CudaDevice::open(0).map_err(Failure::run) };
    let (count, number) =
        (CudaDevice::count().map_err(Failure::run)?, wanted.parse::<usize>().ok());
    if let Some(index) = number.filter(|&index| index < count) {
        return CudaDevice::open(index).map_err(Failure::run);
    }
    let mut names = Vec::new();
    for index in 0..count {
        let device = CudaDevice::open(index).map_err(Failure::run)?;
        if device.name().to_lowercase().contains(&wanted.to_lowercase()) {
            return Ok(device);
        }
        names.push(format!("{index}: {}", device.name()));
    }
    Err(Failure::input(format!("no CUDA device matches `{wanted}` among [{}]", names.join(", "))))
}

pub(crate) fn open(gpu: &CudaDevice, verify: bool) -> Result<Device<CudaStorage>, Failure> {
    let description = Description { backend: "cuda", device: gpu.name().into(), copy: None };
    let shared = gpu.clone();
    let spill = move || shared.spill_queues();
    let storage = gpu.storage();
    let (paged, map) = (gpu.clone(), storage.span_map());
    let mut device = if verify {
        // SAFETY: the default stream lasts as long as the context. It has no owner to outlive.
        let borrow = || unsafe { CudaStream::borrow(gpu, std::ptr::null_mut()) };
        let mut device = Device::new(description, storage, CudaQueue::new(borrow()?));
        device.verifier = Some(Box::new(KernelVerifier::new(gpu, borrow()?, &mut device.storage)?));
        device
    } else {
        Device::new(description, storage, gpu.copy_queue()?)
    };
    if let Some(map) = map {
        device.open_pager = Some(Box::new(|caps, settle| paging::open(paged, map, caps, settle)));
    }
    Ok(device.with_spill_queues(spill))
}
