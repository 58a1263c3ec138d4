//! `restow map`: draws a journal. A workload that has no places, or one given flags that would
//! change them, is first replayed on the simulated back end.

use std::io::{self, Read, Seek};

use restow::Bytes;
use restow_trace::{Cause, Journal, Replay, Trace};
use serde_json::json;

use super::room::Room;
use crate::args::{self, Policy};
use crate::backend::sim;
use crate::failure::Failure;
use crate::{files, output};

pub(crate) fn run(arguments: &args::Map) -> Result<(), Failure> {
    let args::Map { workload, output: path, policy, cap, json } = arguments;
    workload.keep_from(path)?;
    let as_recorded = *policy == Policy::default()
        && cap.budget.is_none()
        && workload.scale.get() == 1
        && workload.snapshot_device.is_none();
    let name = workload.file.file_name().filter(|_| !files::is_standard(&workload.file));
    let mut title = name.map_or_else(|| workload.name(), |name| name.display().to_string());
    let journal = if as_recorded {
        // The input may be a pipe, so what is read is kept, to be read again as another format.
        let mut input = Remembering { inner: workload.open()?, seen: Vec::new() };
        match Journal::read(&mut input) {
            Err(error) if error.cause() == Cause::NotAJournal => {
                let trace = workload.load_from(input.seen.as_slice().chain(input.inner))?;
                replay(&trace, arguments, &mut title)?
            }
            read => read.map_err(|error| workload.refused(error))?,
        }
    } else {
        replay(&workload.load()?, arguments, &mut title)?
    };
    files::write_output(path, *json, |out| journal.write_map(&title, out))?;
    if files::is_standard(path) {
        return Ok(());
    }
    let figures = journal.figures();
    let text = format!(
        "wrote {}: at the peak, {} live and {} reserved",
        path.display(),
        Bytes(figures.peak_live_bytes),
        output::over(figures.peak_reserved_bytes, figures.peak_live_bytes),
    );
    output::report(*json, &output::figures_json(&figures, json!({})), &text)
}

/// Adds to the title how these places were simulated.
fn replay(trace: &Trace, arguments: &args::Map, title: &mut String) -> Result<Journal, Failure> {
    let (policy, limits) = (&arguments.policy, &sim::limits(arguments.policy.block_size));
    let layout = super::layout_on(policy.layout, limits, "sim")?;
    Room { limits, bytes: None, layout, policy }.check(trace, arguments.workload.scale)?;
    output::note(format_args!("drawing a replay on `sim` with the {layout} layout"));
    let budget = arguments.cap.budget.map(|budget| budget.bytes(trace.peak_live_bytes()));
    *title += &format!(
        ", simulated {}",
        super::settings(layout, policy, budget, arguments.workload.scale)
    );

    let spilling = |error| Failure::writing("a temporary file", &error);
    let mut file = tempfile::tempfile().map_err(spilling)?;
    let replay = Replay::new(trace).journal(file.try_clone().map_err(spilling)?);
    sim::replay(replay, limits, super::config(layout, policy, budget))??;
    file.rewind().map_err(spilling)?;
    Journal::read(file)
        .map_err(|error| Failure::run(format!("the replay's own journal is wrong: {error}")))
}

struct Remembering<R> {
    inner: R,
    seen: Vec<u8>,
}

impl<R: Read> Read for Remembering<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.seen.extend_from_slice(&buffer[..count]);
        Ok(count)
    }
}
