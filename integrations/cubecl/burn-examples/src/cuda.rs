//! The first CUDA device, as Burn has it and with restow on it.

use anyhow::Result;
use burn::tensor::Device;
use cubecl_cuda::{CudaDevice, CudaRuntime};
use cubecl_runtime::runtime::Runtime;
use restow_cubecl::Config;

use crate::compare::Bench;
use crate::driver::Driver;
use crate::measure::Side;

pub(crate) fn open(config: Config) -> Result<Bench> {
    let device = CudaDevice::default();
    let restow = restow_cubecl::open_cuda(&device, config)?;
    let stock = Side { client: CudaRuntime::client(&device), device: Device::cuda(device.index) };
    let card = restow_cuda::CudaDevice::open(device.index)?;
    let name = format!("{} on CUDA", card.name());
    // CUDA counts for the whole card, so other programs on it spoil the figures.
    let held = move || card.capacity() - card.free_bytes().expect("the device works");
    Ok(Bench::new(name, Some(Driver::new(held)), stock, restow))
}
