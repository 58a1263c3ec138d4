//! `restow convert`: writes any workload as a restow trace.

use restow::Bytes;
use restow_trace::Format;
use serde_json::json;

use crate::failure::Failure;
use crate::{args, files, output};

pub(crate) fn run(arguments: &args::Convert) -> Result<(), Failure> {
    let args::Convert { workload, output: path, json } = arguments;
    workload.keep_from(path)?;
    let trace = workload.load()?;
    files::write_output(path, *json, |out| trace.write(out))?;
    if files::is_standard(path) {
        return Ok(());
    }
    let report = json!({
        "format": match trace.format() {
            Format::Journal => "journal",
            Format::Snapshot => "snapshot",
            Format::Profile => "profile",
            Format::Table => "table",
            _ => "trace",
        },
        "events": trace.events().len(),
        "allocations": trace.allocations(),
        "allocated_bytes": trace.allocated_bytes(),
        "peak_live_bytes": trace.peak_live_bytes(),
    });
    let (allocations, peak) =
        (output::count(trace.allocations() as u64), Bytes(trace.peak_live_bytes()));
    let text =
        format!("wrote {}: {allocations} allocations, {peak} live at the peak", path.display());
    output::report(*json, &report, &text)
}
