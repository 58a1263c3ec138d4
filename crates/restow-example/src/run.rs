//! One timed run of a workload, with its results.

use std::time::{Duration, Instant};

use restow::{Error, Report};

use crate::{Runtime, Workload};

pub(crate) struct Run {
    pub(crate) results: Vec<Vec<f32>>,
    pub(crate) report: Report,
    /// The bytes that this run copied to the host and back.
    pub(crate) traffic: u64,
    pub(crate) in_place: u64,
    /// From the first allocation until the device is idle. Reading the results back is left out.
    pub(crate) time: Duration,
}

impl Run {
    pub(crate) fn on(runtime: &mut Runtime, workload: &dyn Workload) -> Result<Self, Error> {
        let traffic = |report: &Report| report.spilled_bytes + report.fetched_bytes;
        let (before, start) = (traffic(&runtime.manager().report()), Instant::now());
        let tensors = workload.run(runtime)?;
        runtime.submit()?;
        runtime.manager().synchronize()?;
        let (time, report) = (start.elapsed(), runtime.manager().report());
        let results =
            tensors.iter().map(|tensor| runtime.read(tensor)).collect::<Result<_, _>>()?;
        let (traffic, in_place) = (traffic(&report) - before, runtime.in_place());
        Ok(Self { results, report, traffic, in_place, time })
    }

    pub(crate) fn bits(&self) -> impl Iterator<Item = u32> {
        self.results.iter().flatten().map(|value| value.to_bits())
    }
}
