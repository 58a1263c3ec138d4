//! What PyTorch's two kinds of recording have in common: the choice of a device, allocations that
//! were live before the recording began, and a request that failed.

use std::collections::BTreeMap;

use restow::Bytes;

use crate::builder::Builder;
use crate::labels::Label;
use crate::limits::Limit;
use crate::line::Record;
use crate::{Cause, DriverUse, FailedRequest, Format, ReadError, Trace};

/// A recording that begins mid-run and makes fewer allocations than this shows little but a state.
/// One training step of a model with three layers makes about 50.
const FEW_ALLOCATIONS: usize = 32;

/// How much a file says about one device. Of several, the greatest is taken.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Device {
    pub(super) failed: bool,
    pub(super) entries: usize,
    pub(super) reserved_bytes: u64,
}

/// Each device has memory of its own, so their histories are never mixed. Gives `None` if there is
/// no device at all.
pub(super) fn choose_device(
    devices: &BTreeMap<u64, Device>,
    wanted: Option<usize>,
    notes: &mut Vec<String>,
) -> Result<Option<u64>, ReadError> {
    let Some((&best, device)) = devices.iter().rev().max_by_key(|(_, device)| **device) else {
        return Ok(None);
    };
    let names = devices.keys().take(64).map(u64::to_string).collect::<Vec<_>>().join(", ");
    match wanted.map(|wanted| wanted as u64) {
        Some(wanted) if devices.contains_key(&wanted) => return Ok(Some(wanted)),
        Some(wanted) => {
            let message = format!("the file has nothing for device {wanted}, only for {names}");
            return Err(ReadError::new(Cause::NoHistory, message));
        }
        None => {}
    }
    if devices.len() > 1 {
        let reason = match device {
            Device { failed: true, .. } => "which ran out of memory",
            Device { entries: 1.., .. } => "whose history is the longest",
            _ => "which holds the most",
        };
        notes.push(format!("the file has devices {names}: this is device {best}, {reason}"));
    }
    Ok(Some(best))
}

#[derive(Clone, Copy)]
enum Action {
    Allocate,
    Bind,
    Free,
    /// Allocates what PyTorch could not.
    Fail,
    Cleanup,
}

/// One device's allocations, before they have ids. Each is known by its index.
pub(super) struct History {
    /// It holds the labels from the start, and gets the events at the end.
    pub(super) builder: Builder,
    /// Each one's size and label.
    allocations: Vec<(u64, Label)>,
    /// Those that were live at the start, each after its address.
    earlier: Vec<(u64, usize)>,
    /// What happened, to which allocation, at which entry of the file.
    events: Vec<(Action, u32, u32)>,
    /// The allocation that failed last, and what the file says of that moment.
    pub(super) failure: Option<(usize, FailedRequest)>,
    failures: usize,
    pub(super) notes: Vec<String>,
    pub(super) driver_use: DriverUse,
}

/// What PyTorch held from the driver.
pub(super) struct Reserved {
    pub(super) at_start: u64,
    pub(super) peak: u64,
}

impl History {
    pub(super) fn new(builder: Builder) -> Self {
        let (allocations, earlier, events, notes, driver_use) = Default::default();
        Self {
            builder,
            allocations,
            earlier,
            events,
            failure: None,
            failures: 0,
            notes,
            driver_use,
        }
    }

    pub(super) fn label(&mut self, text: &str) -> Result<Label, ReadError> {
        self.builder.labels.label(text)
    }

    /// The limits keep the index and the entry within a `u32`.
    fn note(&mut self, action: Action, index: usize, entry: u64) {
        self.events.push((action, index as u32, entry as u32));
    }

    fn add(&mut self, size: u64, label: Label) -> Result<usize, ReadError> {
        self.builder.allowance.check(Limit::ENTRIES, self.allocations.len() as u64 + 1)?;
        self.allocations.push((size, label));
        Ok(self.allocations.len() - 1)
    }

    /// Adds an allocation that was live before the first entry.
    pub(super) fn add_earlier(
        &mut self,
        address: u64,
        size: u64,
        label: Label,
    ) -> Result<usize, ReadError> {
        let index = self.add(size, label)?;
        self.earlier.push((address, index));
        Ok(index)
    }

    pub(super) fn allocate(
        &mut self,
        size: u64,
        label: Label,
        entry: u64,
    ) -> Result<usize, ReadError> {
        let index = self.add(size, label)?;
        self.note(Action::Allocate, index, entry);
        Ok(index)
    }

    /// Keeps an allocation in its place to the end.
    pub(super) fn bind(&mut self, index: usize, entry: u64) {
        self.note(Action::Bind, index, entry);
    }

    pub(super) fn free(&mut self, index: usize, entry: u64) {
        self.note(Action::Free, index, entry);
    }

    /// Adds a call of `empty_cache`.
    pub(super) fn clean_up(&mut self, entry: u64) {
        self.note(Action::Cleanup, 0, entry);
    }

    pub(super) fn size(&self, index: usize) -> u64 {
        self.allocations[index].0
    }

    /// Adds a request that PyTorch refused. Only the last reaches the trace, since the program got
    /// by without the others: cuDNN, for one, asks for huge workspaces and then for smaller ones.
    pub(super) fn fail(
        &mut self,
        request: FailedRequest,
        label: Label,
        entry: u64,
    ) -> Result<(), ReadError> {
        let origin = label.map(|label| format!(": {}", self.builder.labels.text(label)));
        let label = self.label(&format!("failed request{}", origin.unwrap_or_default()))?;
        let index = self.add(request.size, label)?;
        self.note(Action::Fail, index, entry);
        self.failure = Some((index, request));
        self.failures += 1;
        Ok(())
    }

    pub(super) fn finish(mut self, format: Format, reserved: Reserved) -> Result<Trace, ReadError> {
        self.earlier.sort_unstable();
        let live = self.build()?;
        let failure_note = self.failure_note();
        let mut trace = self.builder.finish(format);
        trace.recorded_driver_use = Some(self.driver_use);
        trace.recorded_reserved_bytes = Some(reserved.peak).filter(|&peak| peak > 0);
        trace.failed_request = self.failure.map(|(_, request)| request);
        trace.notes.extend(failure_note);

        let made = self.events.iter().filter(|(action, ..)| matches!(action, Action::Allocate));
        let (made, earlier) = (made.count(), self.earlier.len());
        let mid_run = earlier > 0 || reserved.at_start > 0;
        trace.lacks_history = mid_run && made < FEW_ALLOCATIONS.max(earlier);
        if earlier > 0 && self.events.iter().any(|&(_, _, entry)| entry > 0) {
            let bytes =
                Bytes(self.earlier.iter().map(|&(_, index)| self.allocations[index].0).sum());
            self.notes.push(format!(
                "the history starts mid-run, with {bytes} in {earlier} allocations already live"
            ));
        }
        if trace.lacks_history {
            self.notes.push(caution(format, made, live, reserved.peak));
        }
        trace.notes.append(&mut self.notes);
        Ok(trace)
    }

    /// Gives each allocation an id, and the builder its events. Returns the bytes live at the end.
    fn build(&mut self) -> Result<u64, ReadError> {
        let earlier = self.earlier.iter().map(|&(_, index)| (Action::Allocate, index as u32, 0));
        let (mut ids, mut last_id, mut live) = (vec![0; self.allocations.len()], 0, 0);
        let builder = &mut self.builder;
        for (action, index, entry) in earlier.chain(self.events.iter().copied()) {
            let (index, entry) = (index as usize, u64::from(entry));
            let (size, label) = self.allocations.get(index).copied().unwrap_or_default();
            match (action, &mut self.failure) {
                (Action::Allocate, _) => {
                    last_id += 1;
                    ids[index] = last_id;
                    builder.allocate(last_id, size, label, entry)?;
                    live += size;
                }
                (Action::Bind, _) => builder.push(Record::Bind(ids[index]), entry)?,
                (Action::Free, _) => {
                    builder.push(Record::Free(ids[index]), entry)?;
                    live -= size;
                }
                (Action::Cleanup, _) => builder.push(Record::Cleanup, entry)?,
                // What follows in the file happened without it, so it is freed at once.
                (Action::Fail, Some((last, request))) if *last == index => {
                    last_id += 1;
                    builder.allocate(last_id, size, label, entry)?;
                    builder.push(Record::Free(last_id), entry)?;
                    request.needed_bytes = live + size;
                }
                (Action::Fail, _) => {}
            }
        }
        Ok(live)
    }

    fn failure_note(&self) -> Option<String> {
        let (_, FailedRequest { size, needed_bytes, .. }) = self.failure?;
        let mut note = format!(
            "PyTorch ran out of memory: a request for {} failed. With it {} are live, and the workload includes it",
            Bytes(size),
            Bytes(needed_bytes)
        );
        if self.failures > 1 {
            note += &format!(". It is the last of {}; the others are left out", self.failures);
        }
        Some(note)
    }
}

fn caution(format: Format, made: usize, live: u64, reserved: u64) -> String {
    let what = match made {
        0 => "this is one moment, and no history".into(),
        _ => format!("with only {made} of the allocations recorded, this is next to no history"),
    };
    let remedy = match format {
        Format::Snapshot => HOW_TO_RECORD,
        _ => "Profile at least one whole step",
    };
    format!("{what}: it ends with {} live in {} reserved. {remedy}", Bytes(live), Bytes(reserved))
}

pub(super) const HOW_TO_RECORD: &str = "To record a history, call \
    `torch.cuda.memory._record_memory_history()` before the work, and \
    `torch.cuda.memory._dump_snapshot(\"snapshot.pickle\")` after it";
