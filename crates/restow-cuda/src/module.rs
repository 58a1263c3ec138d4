//! Loads PTX, and launches its kernels.

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use restow_storage::StorageError;

use crate::context::{Context, Entered, call};
use crate::driver::Raw;

/// Compiled kernels. Their owner keeps this until their launches have finished.
#[derive(Debug)]
pub(crate) struct Module {
    context: Arc<Context>,
    raw: Raw,
}

impl Module {
    /// `cargo xtask shaders` builds the PTX, and `cargo xtask test shaders` checks it against its source.
    pub(crate) fn load(context: &Arc<Context>, ptx: &str) -> Result<Self, StorageError> {
        let (entered, mut raw) = (context.enter()?, Raw::NULL);
        let text = CString::new(ptx).expect("PTX is text");
        // SAFETY: the text ends with a NUL, and it writes one handle.
        unsafe { call!(entered, cuModuleLoadData(&mut raw, text.as_ptr().cast())) }?;
        Ok(Self { context: context.clone(), raw })
    }

    pub(crate) fn kernel(&self, name: &CStr) -> Result<Raw, StorageError> {
        let (entered, mut kernel) = (self.context.enter()?, Raw::NULL);
        // SAFETY: the module is alive, the name ends with a NUL, and it writes one handle.
        unsafe { call!(entered, cuModuleGetFunction(&mut kernel, self.raw, name.as_ptr())) }?;
        Ok(kernel)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: nothing else names the module, and no launch of its kernels is unfinished.
        self.context.give_back(|entered| unsafe { call!(entered, cuModuleUnload(self.raw)) });
    }
}

/// Puts a kernel on a stream, as a row of `blocks` blocks with `threads` threads each.
///
/// # Safety
/// `parameters` point to the kernel's parameters, and all that the kernel touches stays valid until it ends.
pub(crate) unsafe fn launch(
    entered: &Entered<'_>,
    stream: Raw,
    kernel: Raw,
    (blocks, threads): (u32, u32),
    parameters: &mut [*mut c_void],
) -> Result<(), StorageError> {
    let (all, extra) = (parameters.as_mut_ptr(), null_mut());
    // SAFETY: the caller's promise. The driver copies the parameters before it returns.
    unsafe {
        call!(entered, cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, all, extra))
    }
}

pub(crate) fn pointer_to<T>(parameter: &mut T) -> *mut c_void {
    std::ptr::from_mut(parameter).cast()
}
