//! The compiled copy kernels, which a device loads once and its streams share.

use std::sync::Arc;

use restow_storage::StorageError;

use super::workspace::SpareWorkspaces;
use crate::context::Context;
use crate::driver::Raw;
use crate::module::Module;

/// Every stream holds this value until its launches have finished.
#[derive(Debug)]
pub(crate) struct Kernels {
    pub(super) wave: Raw,
    pub(super) long_wave: Raw,
    pub(super) slide: Raw,
    _module: Module,
    pub(super) workspaces: SpareWorkspaces,
}

impl Kernels {
    pub(crate) fn load(context: &Arc<Context>) -> Result<Self, StorageError> {
        let module = Module::load(context, include_str!("../../kernels/copy.ptx"))?;
        Ok(Self {
            wave: module.kernel(c"restow_wave")?,
            long_wave: module.kernel(c"restow_long_wave")?,
            slide: module.kernel(c"restow_slide")?,
            _module: module,
            workspaces: SpareWorkspaces::new(context.clone()),
        })
    }
}
