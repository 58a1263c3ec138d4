//! Stands in for `cubecl-hip`, so that Burn's ROCm devices are the ones that restow-cubecl opened.
//!
//! Burn names a runtime by an enum that no other crate can extend. This crate takes over one variant.

mod no_server;

use std::sync::{PoisonError, RwLock};

use cubecl_core::device::DeviceId;
use cubecl_core::ir::TargetProperties;
use cubecl_core::zspace::{Shape, Strides};
use cubecl_runtime::client::Client;
pub use cubecl_runtime::device::AmdDevice;
use cubecl_runtime::runtime::Runtime;

type CanReadTensor = fn(&Shape, &Strides) -> bool;

struct Filled {
    client: Client,
    can_read_tensor: CanReadTensor,
}

static DEVICES: RwLock<Vec<Filled>> = RwLock::new(Vec::new());

/// Makes `client` one of Burn's ROCm devices, and returns its index.
///
/// If the compiler cannot find this, the application's `Cargo.toml` lacks the patch that
/// restow-cubecl's README shows.
pub fn add_device_to_the_patched_in_burn_slot(
    client: Client,
    can_read_tensor: CanReadTensor,
) -> usize {
    let mut devices = DEVICES.write().unwrap_or_else(PoisonError::into_inner);
    devices.push(Filled { client, can_read_tensor });
    devices.len() - 1
}

fn with_devices<T>(read: impl FnOnce(&[Filled]) -> T) -> T {
    read(&DEVICES.read().unwrap_or_else(PoisonError::into_inner))
}

/// What Burn takes for CubeCL's ROCm runtime.
#[derive(Debug, Clone)]
pub struct HipRuntime;

impl Runtime for HipRuntime {
    type Server = no_server::NoServer;
    type Device = AmdDevice;

    fn client(device: &AmdDevice) -> Client {
        let client = with_devices(|all| Some(all.get(device.index)?.client.clone()));
        client.unwrap_or_else(|| {
            panic!(
                "ROCm device {} is not open. In this build Burn's ROCm devices are those of \
                 restow-cubecl: get one from `Restow::burn`",
                device.index
            )
        })
    }

    /// Burn does not say which device it asks about, and a no costs only a copy.
    fn can_read_tensor(shape: &Shape, strides: &Strides) -> bool {
        with_devices(|all| all.iter().all(|device| (device.can_read_tensor)(shape, strides)))
    }

    /// Kernels take the real ones from their client.
    fn target_properties() -> TargetProperties {
        TargetProperties::default()
    }

    fn enumerate_devices(_type_id: u16) -> Vec<DeviceId> {
        (0..).take(with_devices(<[_]>::len)).map(|index| DeviceId::new(0, index)).collect()
    }
}
