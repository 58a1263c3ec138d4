//! The compiled kernels, and the driver calls that run a plan.

use std::ffi::{CStr, CString};
use std::ptr::null_mut;
use std::sync::Arc;

use restow_storage::StorageError;

use super::plan::{Plan, Step};
use super::progress::{Progress, SpareProgress};
use super::table::{Kernel, Launch, Region, THREADS};
use crate::CudaDevice;
use crate::context::{Context, Entered, call};
use crate::driver::Raw;

/// `cargo xtask shaders` builds it, and `cargo xtask test shaders` checks it against its source.
const PTX: &str = include_str!("../../kernels/copy.ptx");

#[derive(Debug)]
pub(crate) struct Kernels {
    context: Arc<Context>,
    module: Raw,
    wave: Raw,
    slide: Raw,
    progress: SpareProgress,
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
            slide: Raw::NULL,
            progress: SpareProgress::new(context.clone()),
        };
        // SAFETY: the module is alive, the name ends with a NUL, and it writes one handle.
        let find = |function: &mut Raw, name: &CStr| unsafe {
            call!(entered, cuModuleGetFunction(function, module, name.as_ptr()))
        };
        find(&mut kernels.wave, c"restow_wave")?;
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

/// What one stream needs to run plans. It is dropped only once their launches have finished.
#[derive(Debug)]
pub(crate) struct Launcher {
    kernels: Arc<Kernels>,
    progress: Option<Progress>,
}

impl Launcher {
    pub(crate) fn new(device: &CudaDevice) -> Result<Self, StorageError> {
        let kernels = device.kernels()?;
        Ok(Self { progress: Some(kernels.progress.take()?), kernels })
    }

    /// Gives up for good what its launches use, as they may still be running.
    pub(crate) fn leak(&mut self) {
        self.progress = None;
        std::mem::forget(self.kernels.clone());
    }

    /// Puts the whole plan on its stream, or none of it, or else loses the device.
    pub(crate) fn run(
        &mut self,
        entered: &Entered<'_>,
        stream: Raw,
        plan: &mut Plan,
    ) -> Result<(), StorageError> {
        plan.steps.iter_mut().enumerate().try_for_each(|(done, step)| {
            let started = match step {
                Step::Launch(launch) => self.launch(entered, stream, launch),
                // SAFETY: the plan was made from checked ranges, which its submitter keeps alive.
                &mut Step::Transfer(Region { source, target, size }) => unsafe {
                    call!(entered, cuMemcpyAsync(target, source, size as usize, stream))
                },
            };
            started.map_err(|error| if done == 0 { error } else { entered.abandon() })
        })
    }

    fn launch(
        &mut self,
        entered: &Entered<'_>,
        stream: Raw,
        Launch { kernel, tiles, table }: &mut Launch,
    ) -> Result<(), StorageError> {
        let progress = self.progress.as_mut().expect("only a stream's drop leaks it");
        progress.launches += 1;
        (table.progress, table.launch) = (progress.address, progress.launches);
        let function = match kernel {
            Kernel::Wave => self.kernels.wave,
            Kernel::Slide => self.kernels.slide,
        };
        let parameters = &mut (&raw mut **table).cast();
        // SAFETY: the table is the kernel's one parameter, which the driver copies before it returns.
        // Its regions are checked ranges, which the plan's submitter keeps alive.
        unsafe {
            call!(
                entered,
                cuLaunchKernel(
                    function,
                    *tiles,
                    1,
                    1,
                    THREADS,
                    1,
                    1,
                    0,
                    stream,
                    parameters,
                    null_mut()
                )
            )
        }
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        if let Some(progress) = self.progress {
            self.kernels.progress.put(progress);
        }
    }
}
