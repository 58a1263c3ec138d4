//! CubeCL's wgpu runtime on Vulkan, where the device itself can carry spilled bytes.

mod link;
mod pinned;

use std::sync::{Mutex, PoisonError};

use cubecl_wgpu::{Vulkan, WgpuDevice, WgpuInitError, WgpuRuntime, WgpuSetup};
use restow::Config;

use crate::error::Error;
use crate::runtime::{Restow, RestowRuntime};
use link::VulkanLink;

/// Opens CubeCL's wgpu runtime on Vulkan, and puts restow on it as [`RestowRuntime::open`] does.
///
/// Spilled bytes then wait in pinned memory, and the device copies them while the host runs ahead.
///
/// # Errors
/// [`Error::AlreadyOpen`] also if anything has had the stock runtime's client for this device,
/// [`Error::Vulkan`], or as [`RestowRuntime::open`].
pub fn open_vulkan(device: &WgpuDevice, config: Config) -> Result<Restow, Error> {
    let setup = open_stock(device)?;
    let link = |stock| Box::new(VulkanLink::new(stock, setup.clone())) as _;
    let mut restow = RestowRuntime::<WgpuRuntime>::open_with(device, config, link)?;
    restow.wgpu = Some(setup);
    Ok(restow)
}

/// Opens it once, so that a caller whose configuration was refused can try another.
fn open_stock(device: &WgpuDevice) -> Result<WgpuSetup, Error> {
    static OPEN: Mutex<Vec<(WgpuDevice, WgpuSetup)>> = Mutex::new(Vec::new());
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, setup)) = open.iter().find(|(known, _)| known == device) {
        return Ok(setup.clone());
    }
    match cubecl_wgpu::try_init_setup::<Vulkan>(device, Default::default()) {
        Ok(setup) => {
            open.push((device.clone(), setup.clone()));
            Ok(setup)
        }
        Err(WgpuInitError::Registration { .. }) => Err(Error::AlreadyOpen),
        Err(other) => Err(Error::Vulkan(other)),
    }
}
