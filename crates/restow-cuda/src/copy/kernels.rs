//! The compiled copy kernels, which a device loads once and its streams share.

use std::ffi::{CStr, CString};
use std::sync::Arc;

use restow_storage::StorageError;

use super::workspace::SpareWorkspaces;
use crate::context::{Context, call};
use crate::driver::Raw;

/// `cargo xtask shaders` builds it, and `cargo xtask test shaders` checks it against its source.
const PTX: &str = include_str!("../../kernels/copy.ptx");

#[derive(Debug)]
pub(crate) struct Kernels {
    context: Arc<Context>,
    module: Raw,
    pub(super) wave: Raw,
    pub(super) long_wave: Raw,
    pub(super) slide: Raw,
    pub(super) workspaces: SpareWorkspaces,
}

impl Kernels {
    pub(crate) fn load(context: &Arc<Context>) -> Result<Self, StorageError> {
        let (entered, mut module) = (context.enter()?, Raw::NULL);
        let text = CString::new(PTX).expect("PTX is text");
        // SAFETY: the text ends with a NUL, and it writes one handle.
        unsafe { call!(entered, cuModuleLoadData(&mut module, text.as_ptr().cast())) }?;
        let mut kernels = Self {
            context: context.clone(),
            module,
            wave: Raw::NULL,
            long_wave: Raw::NULL,
            slide: Raw::NULL,
            workspaces: SpareWorkspaces::new(context.clone()),
        };
        // SAFETY: the module is alive, the name ends with a NUL, and it writes one handle.
        let find = |function: &mut Raw, name: &CStr| unsafe {
            call!(entered, cuModuleGetFunction(function, module, name.as_ptr()))
        };
        find(&mut kernels.wave, c"restow_wave")?;
        find(&mut kernels.long_wave, c"restow_long_wave")?;
        find(&mut kernels.slide, c"restow_slide")?;
        Ok(kernels)
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        // SAFETY: every stream holds this value until its launches have finished.
        self.context.give_back(|entered| unsafe { call!(entered, cuModuleUnload(self.module)) });
    }
}
