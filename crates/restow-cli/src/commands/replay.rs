//! `restow replay`: runs a workload and reports what it cost.

use std::path::Path;
use std::time::Instant;

use restow::storage::Storage;
use restow::storage::packing::Contents;
use restow::storage::paging::standard_piece;
use restow::{Bytes, Manager, Report};
use restow_trace::{Outcome, Replay, Trace};
use serde_json::json;

use super::room::Room;
use crate::args::{Backend, ContentsChoice};
use crate::backend::pager::Setup;
use crate::backend::{self, Device, Task};
use crate::failure::Failure;
use crate::output::{self, count, over};
use crate::{args, files};

pub(crate) fn run(arguments: &args::Replay) -> Result<(), Failure> {
    let args::Replay { workload, target, policy, verify, journal, .. } = arguments;
    backend::check(target, policy.block_size, *verify)?;
    journal.iter().try_for_each(|journal| workload.keep_from(journal))?;
    let trace = workload.load()?;
    // Only the verifier fills a device's allocations.
    let needs_filling = policy.contents != ContentsChoice::Random && target.backend != Backend::Sim;
    backend::run(target, policy, *verify || needs_filling, Replaying { arguments, trace })
}

struct Replaying<'a> {
    arguments: &'a args::Replay,
    trace: Trace,
}

impl Task for Replaying<'_> {
    fn run<S: Storage>(self, device: Device<S>) -> Result<(), Failure> {
        let Self { arguments: args::Replay { workload, policy, cap, journal, json, .. }, trace } =
            self;
        let (description, limits) = (device.description.clone(), device.storage.limits());
        let layout = super::layout_on(policy.layout, limits, &description.device)?;
        // With spilling, the device need not hold the peak, unless its memory is the host's.
        let bytes = device.room().filter(|_| policy.spill.is_none() || device.in_host_memory);
        Room { limits, bytes, layout, policy }.check(&trace, workload.scale)?;
        let budget = cap.budget.map(|budget| budget.bytes(trace.peak_live_bytes()));

        let verify = device.verifier.is_some();
        let started = Instant::now();
        let config = super::config(layout, policy, budget);
        let note = format!("replayed {}", super::settings(layout, policy, budget, workload.scale));
        let journal = journal.as_deref().map(|path| (path, note));
        let (outcome, _) = execute(&trace, device, config, policy.contents.into(), journal, &[])?;
        let seconds = started.elapsed().as_secs_f64();

        let Outcome { figures, verified_bytes, peak_host_bytes, driver_mappings, .. } = outcome;
        let (live, allocated) = (figures.peak_live_bytes, figures.allocated_bytes);
        let moved_share = 100.0 * figures.moved_bytes as f64 / allocated.max(1) as f64;
        let rows = [
            Some(("workload", workload.name())),
            Some(("back end", description.to_string())),
            Some(("layout", layout.to_string())),
            budget.map(|budget| ("budget", over(budget, live))),
            Some((
                "allocations",
                format!("{} ({} in all)", count(figures.allocations), Bytes(allocated)),
            )),
            Some(("peak live", Bytes(live).to_string())),
            Some(("peak reserved", over(figures.peak_reserved_bytes, live))),
            super::verdict::recorded(&trace).map(|text| ("PyTorch reserved", text)),
            Some(("final live", Bytes(figures.final_live_bytes).to_string())),
            Some(("final reserved", Bytes(figures.final_reserved_bytes).to_string())),
            Some((
                "moved",
                format!("{} ({moved_share:.1}% of allocated)", Bytes(figures.moved_bytes)),
            )),
            Some((
                "driver allocations",
                format!(
                    "{} ({} in all)",
                    count(figures.driver_allocations),
                    Bytes(figures.driver_bytes)
                ),
            )),
            (driver_mappings > 0).then(|| ("driver mappings", count(driver_mappings))),
            policy.spill.map(|_| {
                let sizes = [figures.spilled_bytes, figures.fetched_bytes, peak_host_bytes];
                let [out, back, most] = sizes.map(Bytes);
                ("spilled", format!("{out} to the host and {back} back, in {most} of its memory"))
            }),
            outcome.paged.map(|it| it.peak_used_on_host).filter(|&bytes| bytes > 0).map(|bytes| {
                (
                    "used on the host",
                    format!("up to {} of one operation, which is slow", Bytes(bytes)),
                )
            }),
            (outcome.peak_packed_bytes > 0).then(|| {
                let [most, crossed] = [outcome.peak_packed_bytes, outcome.crossed_bytes].map(Bytes);
                ("packed", format!("{most} of the device at most, and {crossed} crossed the link"))
            }),
            (figures.spilled_bytes > 0 && policy.spill.is_none()).then(|| {
                let [parked, most] = [figures.spilled_bytes, peak_host_bytes].map(Bytes);
                (
                    "parked",
                    format!("{parked} went to the host and back to fit, {most} at most at once"),
                )
            }),
            verify.then(|| ("verified", format!("{}, every byte right", Bytes(verified_bytes)))),
            Some(("time", format!("{seconds:.2} s"))),
        ];
        let more = json!({
            "backend": description.backend,
            "device": description.device,
            "copy": description.copy,
            "layout": layout.to_string(),
            "budget_bytes": budget,
            "verified_bytes": verified_bytes,
        });
        output::report(
            *json,
            &output::outcome_json(&outcome, more),
            &output::pairs(rows.into_iter().flatten()),
        )
    }
}

/// Replays with a progress bar, and takes a report after each count of events in `pauses`. `journal`
/// is a file to write, and a note for its head.
pub(super) fn execute<S: Storage>(
    trace: &Trace,
    device: Device<S>,
    Setup { config, paging }: Setup,
    contents: Contents,
    journal: Option<(&Path, String)>,
    pauses: &[usize],
) -> Result<(Outcome, Vec<Report>), Failure> {
    /// To read the clock for the bar at every event would cost more than the event does.
    const EVENTS_A_TICK: usize = 64;

    let Device { mut storage, mut queue, mut verifier, add_spill_queues, open_pager, .. } = device;
    let mut pager = None;
    if let Some(caps) = paging {
        let open = open_pager
            .ok_or_else(|| Failure::input("only `sim` and `cuda` can page in the stable layout"))?;
        storage.limits.standard_piece = Some(standard_piece(caps.device));
        pager = Some(open(caps, storage.settle.clone())?);
    }
    let mut manager = Manager::new(storage, config).map_err(Failure::input)?;
    if manager.report().host_cap.is_some() {
        manager = add_spill_queues(manager)?;
    }
    let bar = output::progress(trace.events().len(), "replaying");
    let mut reports = Vec::new();
    let mut progress = |done: usize| {
        if done.is_multiple_of(EVENTS_A_TICK) {
            bar.set_position(done as u64);
        }
        if pauses.contains(&done) {
            reports.push(manager.report());
        }
    };
    let mut replay = Replay::new(trace).contents(contents).progress(&mut progress);
    if let Some((path, note)) = journal {
        replay = replay.journal(files::create_journal(path)?).note(note);
    }
    if let Some(verifier) = &mut verifier {
        replay = replay.verifier(verifier.as_mut());
    }
    let outcome = pager.into_iter().fold(replay, Replay::pager).run(&manager, queue.as_mut())?;
    manager.shutdown()?;
    Ok((outcome, reports))
}
