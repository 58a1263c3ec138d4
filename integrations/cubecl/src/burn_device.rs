//! A device of Burn's for a client of restow's, in the place that Burn keeps for ROCm.

use std::sync::{Arc, OnceLock};

use burn::tensor::{BoolDType, Device, DeviceConfig};
use cubecl_core::ir::features::TypeUsage;
use cubecl_core::ir::{ElemType, UIntKind};
use cubecl_core::zspace::{Shape, Strides};
use cubecl_runtime::client::Client;

#[derive(Clone)]
pub(crate) struct BurnDevice {
    can_read_tensor: fn(&Shape, &Strides) -> bool,
    device: Arc<OnceLock<Device>>,
}

impl BurnDevice {
    pub(crate) fn new(can_read_tensor: fn(&Shape, &Strides) -> bool) -> Self {
        Self { can_read_tensor, device: Arc::default() }
    }

    pub(crate) fn get(&self, client: &Client) -> Device {
        self.device.get_or_init(|| self.register(client)).clone()
    }

    fn register(&self, client: &Client) -> Device {
        let index = cubecl_hip::add_device_to_the_patched_in_burn_slot(
            client.clone(),
            self.can_read_tensor,
        );
        let mut device = Device::rocm(index);
        // Burn keeps booleans in bytes on ROCm, without asking whether the device has bytes.
        let bytes = client.properties().type_usage(ElemType::UInt(UIntKind::U8));
        if !bytes.is_superset(TypeUsage::Buffer | TypeUsage::Conversion) {
            let words = DeviceConfig::default().bool_dtype(BoolDType::U32);
            device.configure(words).expect("nobody has had the device yet");
        }
        device
    }
}
