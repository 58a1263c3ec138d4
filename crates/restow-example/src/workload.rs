//! What training and decoding have in common.

use anyhow::Result;
use restow::Error;

use crate::{Runtime, Tensor};

/// Work whose results depend on nothing but the device.
pub trait Workload {
    /// What to call it.
    fn name(&self) -> &'static str;

    /// Records all of it, and returns the tensors that will hold its results.
    ///
    /// # Errors
    /// The runtime's.
    fn run(&self, runtime: &mut Runtime) -> Result<Vec<Tensor>, Error>;

    /// Says what the values of those tensors show.
    ///
    /// # Errors
    /// If they show that it did not do its job.
    fn judge(&self, results: &[Vec<f32>]) -> Result<String>;
}
