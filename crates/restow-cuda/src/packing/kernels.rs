//! The compiled kernels of packing, which a device loads once and its packers share.

use std::sync::Arc;

use restow_storage::StorageError;

use crate::context::Context;
use crate::driver::Raw;
use crate::module::Module;

#[derive(Debug)]
pub(crate) struct PackingKernels {
    pub(super) measure: Raw,
    pub(super) pack: Raw,
    pub(super) unpack: Raw,
    _module: Module,
}

impl PackingKernels {
    pub(crate) fn load(context: &Arc<Context>) -> Result<Self, StorageError> {
        let module = Module::load(context, include_str!("../../kernels/packing.ptx"))?;
        Ok(Self {
            measure: module.kernel(c"restow_measure")?,
            pack: module.kernel(c"restow_pack")?,
            unpack: module.kernel(c"restow_unpack")?,
            _module: module,
        })
    }
}
