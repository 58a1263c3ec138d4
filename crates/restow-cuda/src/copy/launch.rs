//! The driver calls that run a plan.

use std::ffi::c_void;
use std::sync::Arc;

use restow_storage::StorageError;

use super::kernels::Kernels;
use super::plan::{Plan, Step};
use super::table::{Kernel, Launch, Region, THREADS, Table};
use super::workspace::Workspace;
use crate::CudaDevice;
use crate::context::{Entered, call};
use crate::driver::Raw;
use crate::module::{launch, pointer_to};

/// What one stream needs to run plans. It is dropped only once their launches have finished.
#[derive(Debug)]
pub(crate) struct Launcher {
    kernels: Arc<Kernels>,
    workspace: Option<Workspace>,
}

impl Launcher {
    pub(crate) fn new(device: &CudaDevice) -> Result<Self, StorageError> {
        let kernels = device.kernels()?;
        Ok(Self { workspace: Some(kernels.workspaces.take()?), kernels })
    }

    /// Gives up for good what its launches use, as they may still be running.
    pub(crate) fn leak(&mut self) {
        self.workspace = None;
        std::mem::forget(self.kernels.clone());
    }

    /// Puts the whole plan on its stream, or none of it, or else loses the device.
    pub(crate) fn run(
        &mut self,
        entered: &Entered<'_>,
        stream: Raw,
        plan: &Plan,
    ) -> Result<(), StorageError> {
        plan.steps.iter().enumerate().try_for_each(|(done, step)| {
            let started = match step {
                Step::Launch(launch) => self.launch(entered, stream, launch),
                // SAFETY: the plan was made from checked ranges, which its submitter keeps alive.
                &Step::Transfer(Region { source, target, size }) => unsafe {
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
        Launch { kernel, tiles, rows }: &Launch,
    ) -> Result<(), StorageError> {
        let workspace = self.workspace.as_mut().expect("only a stream's drop leaks it");
        workspace.launches += 1;
        // SAFETY: these are the kernel's parameters. The rows are checked ranges, which the plan's
        // submitter keeps alive.
        let start = |function, parameters: &mut [*mut c_void]| unsafe {
            launch(entered, stream, function, (*tiles, THREADS), parameters)
        };
        match (kernel, &mut Table::new(rows, workspace.address, workspace.launches)) {
            (Kernel::Wave, Some(table)) => start(self.kernels.wave, &mut [pointer_to(table)]),
            (Kernel::Slide, Some(table)) => start(self.kernels.slide, &mut [pointer_to(table)]),
            (Kernel::Wave, None) => {
                let mut words = [workspace.upload(entered, stream, rows)?, rows.len() as u64];
                start(self.kernels.long_wave, &mut words.each_mut().map(pointer_to))
            }
            (Kernel::Slide, None) => unreachable!("a slide is cut into short launches"),
        }
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        if let Some(workspace) = self.workspace {
            self.kernels.workspaces.put(workspace);
        }
    }
}
