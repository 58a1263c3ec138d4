//! The journal of one device's manager.

use restow::Manager;
use restow_cuda::CudaStorage;
use restow_trace::Recorder;

use crate::failure::{Result, Status};

#[derive(Default)]
pub(crate) struct Journal(Option<Recorder>);

impl Journal {
    #[inline]
    pub(crate) fn is_kept(&self) -> bool {
        self.0.is_some()
    }

    /// Finishes the journal that is being kept, if there is one, and begins another if there is a path.
    pub(crate) fn replace(&mut self, manager: &Manager<CudaStorage>, path: Option<&str>) -> Result {
        if let Some(recorder) = self.0.take() {
            manager.clear_event_hook();
            let failed = |error| {
                Status::WriteFailed.because(format_args!("the journal is incomplete: {error}"))
            };
            recorder.finish().map_err(failed)?;
        }
        if let Some(path) = path {
            let failed =
                |error| Status::WriteFailed.because(format_args!("cannot write {path}: {error}"));
            self.0 = Some(restow_trace::record(manager, path).map_err(failed)?);
        }
        Ok(())
    }
}
