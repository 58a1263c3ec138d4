//! `restow map`: draws a journal. A workload that has no places, or one given flags that would
//! change them, is first replayed on the simulated back end. If that replay fails, the map
//! shows it up to the failure, and the command then fails too.

use std::io::{self, Read, Seek, Write};

use restow::Bytes;
use restow_trace::{Cause, Journal, Replay, ReplayError, Trace};
use serde_json::json;

use super::room::Room;
use crate::args::{self, Policy};
use crate::backend::sim;
use crate::failure::Failure;
use crate::{files, output};

/// The most bytes in the journal of a replay. One line of a trace can cause thousands of records, and
/// a browser opens no page that holds more than this.
const JOURNAL_BYTES: usize = 512 << 20;

pub(crate) fn run(arguments: &args::Map) -> Result<(), Failure> {
    let args::Map { workload, output: path, policy, cap, json } = arguments;
    workload.keep_from(path)?;
    let as_recorded = *policy == Policy::default()
        && cap.budget.is_none()
        && workload.scale.get() == 1
        && workload.snapshot_device.is_none();
    let name = workload.file.file_name().filter(|_| !files::is_standard(&workload.file));
    let mut title = name.map_or_else(|| workload.name(), |name| name.display().to_string());
    let (journal, failure) = if as_recorded {
        // The input may be a pipe, so what is read is kept, to be read again as another format.
        let mut input = Remembering { inner: workload.open()?, seen: Vec::new() };
        match Journal::read(&mut input) {
            Err(error) if error.cause() == Cause::NotAJournal => {
                let trace = workload.load_from(input.seen.as_slice().chain(input.inner))?;
                replay(trace, arguments, &mut title)?
            }
            read => (read.map_err(|error| workload.refused(error))?, None),
        }
    } else {
        replay(workload.load()?, arguments, &mut title)?
    };
    files::write_output(path, *json, |out| journal.write_map(&title, out))?;
    if let Some(failure) = failure {
        output::note(format_args!(
            "wrote {}, which shows the run up to its failure",
            path.display()
        ));
        return Err(failure);
    } else if files::is_standard(path) {
        return Ok(());
    }
    let figures = journal.figures();
    let text = format!(
        "wrote {}: peak live {}, peak reserved {}",
        path.display(),
        Bytes(figures.peak_live_bytes),
        output::over(figures.peak_reserved_bytes, figures.peak_live_bytes),
    );
    output::report(*json, &output::figures_json(&figures, json!({})), &text)
}

/// Adds to the title how these places were simulated. Gives the journal, and why it ends early if it does.
fn replay(
    trace: Trace,
    arguments: &args::Map,
    title: &mut String,
) -> Result<(Journal, Option<Failure>), Failure> {
    let (policy, limits) = (&arguments.policy, &sim::limits(arguments.policy.block_size));
    let layout = super::layout_on(policy.layout, limits, "sim")?;
    let room = Room { limits, bytes: None, layout, policy };
    room.check_peak(&trace, arguments.workload.scale)?;
    output::note(format_args!("drawing a replay on `sim` with the {layout} layout"));
    let budget = arguments.cap.budget.map(|budget| budget.bytes(trace.peak_live_bytes()));
    *title += &format!(
        ", simulated {}",
        super::settings(layout, policy, budget, arguments.workload.scale)
    );

    let spilling = |error| Failure::writing("a temporary file", &error);
    let mut file = tempfile::tempfile().map_err(spilling)?;
    let capped = Capped { inner: file.try_clone().map_err(spilling)?, left: JOURNAL_BYTES };
    let replay = Replay::new(&trace).journal(capped);
    let failure = match sim::replay(
        replay,
        sim::storage(limits, policy),
        super::config(layout, policy, budget),
    )? {
        Ok(_) => None,
        Err(error @ ReplayError::Journal(_)) => return Err(error.into()),
        // A workload that is too large for the device gets advice on what would fit.
        Err(error) => room.check(&trace, arguments.workload.scale).err().or(Some(error.into())),
    };
    // The journal holds the workload again.
    drop(trace);
    file.rewind().map_err(spilling)?;
    let journal = Journal::read(file)
        .map_err(|error| Failure::run(format!("the replay's own journal is wrong: {error}")))?;
    Ok((journal, failure))
}

struct Capped<W> {
    inner: W,
    left: usize,
}

impl<W: Write> Write for Capped<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.len() > self.left {
            let most = JOURNAL_BYTES >> 20;
            return Err(io::Error::other(format!("it is over the limit of {most} MiB for a map")));
        }
        self.inner.write(bytes).inspect(|written| self.left -= written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_journal_stops_at_its_limit() {
        let mut capped = Capped { inner: Vec::new(), left: 5 };
        capped.write_all(b"s\ns\n").unwrap();
        assert!(capped.write_all(b"s\n").unwrap_err().to_string().contains("over the limit"));
        assert_eq!(capped.inner, b"s\ns\n");
    }
}
