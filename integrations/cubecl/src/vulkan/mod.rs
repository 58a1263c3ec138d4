//! CubeCL's wgpu runtime on Vulkan, where the device's copy engines carry spilled bytes beside the kernels.

mod connection;
mod device;
mod hooks;
mod queues;

use std::sync::{Mutex, PoisonError};

use cubecl_wgpu::{RuntimeOptions, WgpuDevice, WgpuRuntime, WgpuSetup};
use restow::Config;

use crate::error::Error;
use crate::runtime::{Restow, RestowRuntime};

type OnWgpu = RestowRuntime<WgpuRuntime>;

/// Opens CubeCL's wgpu runtime on Vulkan, and puts restow on it as [`RestowRuntime::open`] does.
///
/// A discrete card with sparse residency can then have the arena layout. Spilled bytes wait in pinned
/// memory, and cross ahead of need while kernels run.
///
/// The stock runtime beneath has a Vulkan device of its own, whose id is that of restow's client.
/// So `WgpuRuntime::client(device)` would open another.
///
/// # Errors
/// [`Error::Vulkan`], or as [`RestowRuntime::open`].
pub fn open_vulkan(device: &WgpuDevice, config: Config) -> Result<Restow, Error> {
    // A caller whose configuration was refused can try another, on the stock runtime that was opened.
    static OPENED: Mutex<Vec<(WgpuDevice, WgpuDevice, WgpuSetup)>> = Mutex::new(Vec::new());
    let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    if OnWgpu::find(device).is_some() {
        return Err(Error::AlreadyOpen);
    }
    let (_, stock, setup) = match opened.iter().find(|(asked, ..)| asked == device) {
        Some(known) => known,
        None => {
            let setup = device::open(device).map_err(Error::Vulkan)?;
            let stock = RuntimeOptions::try_default()
                .and_then(|options| cubecl_wgpu::try_init_device(setup.clone(), options));
            opened.push_mut((device.clone(), stock.map_err(Error::Vulkan)?, setup))
        }
    };
    let connect = |server: &_| connection::connect(server, stock, setup);
    let mut restow = OnWgpu::open_with(stock, config, connect)?;
    restow.wgpu = Some(setup.clone());
    OnWgpu::remember(device, restow.clone());
    Ok(restow)
}
