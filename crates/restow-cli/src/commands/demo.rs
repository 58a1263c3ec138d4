//! `restow demo`: fills a pool, frees most of it at random, and cleans up. It is a replay with
//! `--verify` of a trace made here, the same on every run.

use restow::Bytes;
use restow::storage::Storage;
use restow::storage::packing::Contents;
use restow_trace::Trace;
use serde_json::{Value, json};

use crate::args::{self, Policy};
use crate::backend::{self, Device, Task};
use crate::failure::Failure;
use crate::output::{self, count, over};

/// About 270 MiB, which any device has, and a software one checks in a second.
const ALLOCATIONS: u64 = 1500;

pub(crate) fn run(arguments: &args::Demo) -> Result<(), Failure> {
    backend::check(&arguments.target, None, true)?;
    backend::run(&arguments.target, &Policy::default(), true, arguments)
}

/// The trace, and the count of its events at the end of each stage.
fn workload() -> (Trace, [usize; 3]) {
    let mut random = fastrand::Rng::with_seed(1);
    let mut lines = Vec::new();
    for id in 0..ALLOCATIONS {
        // From 4 KiB to 1 MiB, as many in each octave.
        let octave = 4096 << random.u32(..8);
        lines.push(format!("a {id} {}\n", random.u64(octave..2 * octave)));
    }
    let filled = lines.len();
    lines.extend((0..ALLOCATIONS).filter(|_| random.u32(..4) > 0).map(|id| format!("f {id}\n")));
    lines.push("c\n".into());
    let trace = Trace::read(lines.concat().as_bytes()).expect("the demo's trace is valid");
    (trace, [filled, lines.len() - 1, lines.len()])
}

impl Task for &args::Demo {
    fn run<S: Storage>(self, device: Device<S>) -> Result<(), Failure> {
        let description = device.description.clone();
        let layout = super::layout_on(self.layout, device.storage.limits(), &description.device)?;
        let (trace, pauses) = workload();
        let config = super::config(layout, &Policy::default(), None);
        let note = format!("the demo, with the {layout} layout");
        let journal = self.journal.as_deref().map(|path| (path, note));
        let (outcome, reports) =
            super::replay::execute(&trace, device, config, Contents::Random, journal, &pauses)?;

        let stages = [
            ("filled", format!("allocate {} buffers", count(ALLOCATIONS))),
            ("fragmented", "free three in four, at random".into()),
            ("recovered", "clean up".into()),
        ];
        let mut rows = vec![["", "live", "reserved"].map(String::from)];
        let mut staged = Vec::<Value>::new();
        for ((stage, doing), report) in stages.into_iter().zip(&reports) {
            let (live, reserved) = (report.live_bytes, report.reserved_bytes);
            rows.push([doing, Bytes(live).to_string(), over(reserved, live)]);
            staged.push(json!({ "stage": stage, "live_bytes": live, "reserved_bytes": reserved }));
        }
        let text = format!(
            "{description}; {layout} layout\n\n{}\nMoved {}, and gave {} back to the driver. Checked {}: every byte is right.",
            output::table(&rows, 1),
            Bytes(outcome.figures.moved_bytes),
            Bytes(outcome.figures.peak_reserved_bytes - outcome.figures.final_reserved_bytes),
            Bytes(outcome.verified_bytes),
        );
        let more = json!({
            "backend": description.backend,
            "device": description.device,
            "copy": description.copy,
            "layout": layout.to_string(),
            "verified_bytes": outcome.verified_bytes,
            "stages": staged,
        });
        output::report(self.json, &output::figures_json(&outcome.figures, more), &text)
    }
}
