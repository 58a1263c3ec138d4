//! CubeCL's wgpu runtime on Vulkan, where the device itself can carry spilled bytes.

mod link;
mod pinned;

use cubecl_wgpu::{Vulkan, WgpuDevice, WgpuInitError, WgpuRuntime};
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
    let setup = cubecl_wgpu::try_init_setup::<Vulkan>(device, Default::default());
    let setup = setup.map_err(|error| match error {
        WgpuInitError::Registration { .. } => Error::AlreadyOpen,
        other => Error::Vulkan(other),
    })?;
    let link = |stock| Box::new(VulkanLink::new(stock, setup.clone())) as _;
    let mut restow = RestowRuntime::<WgpuRuntime>::open_with(device, config, link)?;
    restow.wgpu = Some(setup);
    Ok(restow)
}
