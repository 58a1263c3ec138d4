//! Turns one device's history in a PyTorch memory snapshot into a trace.
//!
//! An allocation lives from `alloc` to `free_completed`, matched by address. The history is one
//! order over all streams, and a free completes only when every stream is done with the memory, so
//! streams need no more care. What is freed with no `alloc`, or is live in `segments` though no
//! entry made it, was live before the history began.
//!
//! `empty_cache` has no entry of its own. It shows as a run of segments that go back to the driver.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use restow::Bytes;

use super::frames::Frames;
use super::history::{Device, HOW_TO_RECORD, History, Reserved, choose_device};
use super::pickle::{Pickle, Value};
use super::private_pools::{PrivatePools, is_private};
use crate::builder::Builder;
use crate::labels::Label;
use crate::limits::Limit;
use crate::{Cause, FailedRequest, Format, Position, ReadError, Trace};

/// PyTorch maps an expandable segment in pieces of this size, or of 2 MiB for small allocations.
const PIECE_BYTES: u64 = 20 << 20;

pub(super) fn read(pickle: Pickle, wanted: Option<usize>) -> Result<Trace, ReadError> {
    let (history, reserved) = walk(&pickle, wanted)?;
    // The pickle is the larger part of the memory, so it goes before the trace is built.
    drop(pickle);
    history.finish(Format::Snapshot, reserved)
}

fn walk(pickle: &Pickle, wanted: Option<usize>) -> Result<(History, Reserved), ReadError> {
    let root = pickle.root.unwrap_or_default();
    let list = |key| pickle.get(root, key).and_then(|value| pickle.list(value));
    // `torch.cuda.memory_snapshot()` gives the segments alone.
    let bare_segments = || {
        let is_segment = |&first: &Value| pickle.get(first, "blocks").is_some();
        pickle.list(root).filter(|list| list.first().is_none_or(is_segment))
    };
    let (histories, segments) = (list("device_traces"), list("segments").or_else(bare_segments));
    if histories.is_none() && segments.is_none() {
        let message = "this pickle is no PyTorch memory snapshot: it has no `device_traces`";
        return Err(ReadError::new(Cause::UnknownFormat, message));
    }
    let (histories, segments) = (histories.unwrap_or_default(), segments.unwrap_or_default());
    check_length(pickle, histories, segments)?;
    let histories: Vec<_> = histories.iter().map(|&h| pickle.list(h).unwrap_or_default()).collect();

    let mut history = History::new(Builder::new(pickle.allowance));
    let devices = survey(pickle, &histories, segments)?;
    let Some(device) = choose_device(&devices, wanted, &mut history.notes)? else {
        let message = format!("the snapshot has no history and no memory. {HOW_TO_RECORD}");
        return Err(ReadError::new(Cause::NoHistory, message));
    };
    let entries = usize::try_from(device).ok().and_then(|device| histories.get(device).copied());
    let entries = entries.unwrap_or_default();
    let segments: Vec<_> =
        segments.iter().copied().filter(|&segment| device_of(pickle, segment) == device).collect();

    let has = |wanted: &[u8]| entries.iter().any(|&entry| action(pickle, entry) == Some(wanted));
    let frees_at_request = !has(b"free_completed") && !has(b"free") && has(b"free_requested");
    if frees_at_request {
        let note = "the history has no `free_completed`, so each free counts from its request";
        history.notes.push(note.into());
    }
    let pools = PrivatePools::find(pickle, &segments, entries).map_err(in_segments)?;
    if pools.bytes() > 0 {
        history.notes.push(format!(
            "{} in private pools count as live and bound to the end, since a CUDA graph uses its \
             pool each time it runs",
            Bytes(pools.bytes())
        ));
    }
    pools.add_earlier(&mut history)?;

    let time = |entry: Option<&Value>| pickle.field(*entry?, "time_us").ok();
    let length = time(entries.last())
        .zip(time(entries.first()))
        .and_then(|(end, start)| end.checked_sub(start));
    history.driver_use.duration = length.map(Duration::from_micros);

    let (addresses, labels, change) = Default::default();
    let frames = Frames::new(pickle);
    let mut reader = Reader {
        pickle,
        entries,
        history,
        pools,
        frees_at_request,
        addresses,
        labels,
        frames,
        change,
    };
    for (&entry, number) in entries.iter().zip(1..) {
        reader.enter(entry, number).map_err(|error| error.at(Position::Entry(number)))?;
    }
    reader.add_blocks(&segments)?;
    Ok(reader.finish(devices[&device].reserved_bytes))
}

/// Refuses a snapshot with too many entries, segments and blocks. Lists that share their items can
/// hold far more of them than the file has bytes, so this comes before any walk over them.
fn check_length(pickle: &Pickle, histories: &[Value], segments: &[Value]) -> Result<(), ReadError> {
    let lists = (histories.len() + segments.len()) as u64;
    pickle.allowance.check(Limit::ENTRIES, lists)?;
    let blocks = segments.iter().filter_map(|&segment| pickle.get(segment, "blocks"));
    let inner = histories.iter().copied().chain(blocks).filter_map(|list| pickle.list(list));
    let items = inner.map(|list| list.len() as u64).sum::<u64>();
    pickle.allowance.check(Limit::ENTRIES, lists + items)?;
    match items > pickle.length {
        true => Err(ReadError::malformed("the snapshot repeats its entries or its blocks")),
        false => Ok(()),
    }
}

fn is_release(action: Option<&[u8]>) -> bool {
    matches!(action, Some(b"segment_free" | b"segment_unmap"))
}

fn action(pickle: &Pickle, entry: Value) -> Option<&[u8]> {
    pickle.text(pickle.get(entry, "action")?)
}

fn device_of(pickle: &Pickle, segment: Value) -> u64 {
    pickle.field(segment, "device").unwrap_or(0)
}

fn in_segments(error: ReadError) -> ReadError {
    ReadError::new(error.cause(), format!("in `segments`, {error}"))
}

/// The devices that have a history or hold memory.
fn survey(
    pickle: &Pickle,
    histories: &[&[Value]],
    segments: &[Value],
) -> Result<BTreeMap<u64, Device>, ReadError> {
    let mut devices = BTreeMap::<u64, Device>::new();
    for (history, number) in histories.iter().zip(0..) {
        // Taking a snapshot leaves an entry of its own, even on an idle device.
        let actions = history.iter().map(|&entry| action(pickle, entry));
        for action in actions.filter(|&action| action != Some(b"snapshot")) {
            let device = devices.entry(number).or_default();
            device.entries += 1;
            device.failed |= action == Some(b"oom");
        }
    }
    for &segment in segments {
        let size = pickle.field(segment, "total_size").map_err(in_segments)?;
        let device = devices.entry(device_of(pickle, segment)).or_default();
        device.reserved_bytes = device.reserved_bytes.saturating_add(size);
    }
    Ok(devices)
}

/// The change in PyTorch's reserved bytes since the history began.
#[derive(Default)]
struct Change {
    now: i128,
    least: i128,
    most: i128,
    at_failure: i128,
}

impl Change {
    fn add(&mut self, bytes: i128) {
        self.now += bytes;
        (self.least, self.most) = (self.least.min(self.now), self.most.max(self.now));
    }
}

struct Reader<'a> {
    pickle: &'a Pickle,
    entries: &'a [Value],
    history: History,
    pools: PrivatePools,
    /// PyTorch can be told to leave `free_completed` out of its history.
    frees_at_request: bool,
    /// The allocation that is live at each address ever seen.
    addresses: HashMap<u64, Option<usize>>,
    /// By `frames`, which many entries share.
    labels: HashMap<Value, Label>,
    frames: Frames<'a>,
    change: Change,
}

impl Reader<'_> {
    fn label(&mut self, holder: Value) -> Result<Label, ReadError> {
        let Some(stack) = self.pickle.get(holder, "frames") else { return Ok(None) };
        if let Some(&known) = self.labels.get(&stack) {
            return Ok(known);
        }
        let label = self.history.label(&self.frames.label(stack).unwrap_or_default())?;
        self.labels.insert(stack, label);
        Ok(label)
    }

    /// Whether the release at this entry ends a call of `empty_cache`. PyTorch also releases segments
    /// to make room for a request. The request then comes next, and has the same stack or fails.
    fn ends_cleanup(&self, release: Value, at: u64) -> bool {
        let pickle = self.pickle;
        let Some(&next) = self.entries.get(at as usize) else { return true };
        let stack = |entry| {
            let stack = pickle.get(entry, "frames");
            stack.filter(|&stack| pickle.list(stack).is_some_and(|frames| !frames.is_empty()))
        };
        match action(pickle, next) {
            Some(b"oom") => false,
            Some(b"segment_alloc" | b"segment_map") => {
                stack(release).is_none() || stack(release) != stack(next)
            }
            other => !is_release(other),
        }
    }

    fn enter(&mut self, entry: Value, at: u64) -> Result<(), ReadError> {
        let pickle = self.pickle;
        let field = |key| pickle.field(entry, key);
        match action(pickle, entry).ok_or_else(|| ReadError::malformed("`action` is missing"))? {
            b"alloc" => self.allocate(entry, at)?,
            // Early versions of PyTorch have the one action `free`.
            b"free_completed" | b"free" => self.free(entry, at)?,
            b"free_requested" if self.frees_at_request => self.free(entry, at)?,
            b"segment_alloc" => {
                self.change.add(field("size")?.into());
                self.history.driver_use.segments += 1;
            }
            b"segment_map" => {
                self.change.add(field("size")?.into());
                let pieces = &mut self.history.driver_use.pieces;
                *pieces = pieces.saturating_add(field("size")?.div_ceil(PIECE_BYTES));
            }
            other if is_release(Some(other)) => {
                self.change.add(-i128::from(field("size")?));
                if self.ends_cleanup(entry, at) {
                    self.history.clean_up(at);
                }
            }
            b"oom" => {
                let (size, device_free_bytes) = (field("size")?, field("device_free").ok());
                let request =
                    FailedRequest { size, needed_bytes: 0, reserved_bytes: 0, device_free_bytes };
                let label = self.label(entry)?;
                self.history.fail(request, label, at)?;
                self.change.at_failure = self.change.now;
            }
            _ => {}
        }
        self.pools.add_growth(&mut self.history, at)
    }

    fn allocate(&mut self, entry: Value, at: u64) -> Result<(), ReadError> {
        let address = self.pickle.field(entry, "addr")?;
        if self.pools.holds(address, at) {
            return Ok(());
        }
        let label = self.label(entry)?;
        let index = self.history.allocate(self.pickle.field(entry, "size")?, label, at)?;
        match self.addresses.insert(address, Some(index)).flatten() {
            None => Ok(()),
            Some(_) => Err(ReadError::inconsistent(format!(
                "address {address:#x} is allocated again while it is still live"
            ))),
        }
    }

    fn free(&mut self, entry: Value, at: u64) -> Result<(), ReadError> {
        let address = self.pickle.field(entry, "addr")?;
        let index = match self.addresses.insert(address, None) {
            Some(Some(index)) => index,
            _ if self.pools.holds(address, at) => return Ok(()),
            None => self.history.add_earlier(address, self.pickle.field(entry, "size")?, None)?,
            Some(None) => {
                return Err(ReadError::inconsistent(format!(
                    "double free: address {address:#x} was already freed"
                )));
            }
        };
        self.history.free(index, at);
        Ok(())
    }

    /// Adds the live blocks that no entry made.
    fn add_blocks(&mut self, segments: &[Value]) -> Result<(), ReadError> {
        let pickle = self.pickle;
        for &segment in segments.iter().filter(|&&segment| !is_private(pickle, segment)) {
            let blocks = pickle.get(segment, "blocks").and_then(|blocks| pickle.list(blocks));
            let mut next = pickle.field(segment, "address").unwrap_or(0);
            for &block in blocks.unwrap_or_default() {
                // Before PyTorch 2.1 a block has no address: it follows the one before it.
                let address = pickle.field(block, "address").unwrap_or(next);
                let size = pickle.field(block, "size").map_err(in_segments)?;
                next = address.saturating_add(size);
                let state = pickle.get(block, "state").and_then(|state| pickle.text(state));
                if state.is_some_and(|state| state.starts_with(b"active"))
                    && !self.addresses.contains_key(&address)
                {
                    let asked = pickle.field(block, "requested_size").unwrap_or(size);
                    let label = self.label(block)?;
                    let index = self.history.add_earlier(address, asked, label)?;
                    self.addresses.insert(address, Some(index));
                }
            }
        }
        Ok(())
    }

    /// Works PyTorch's reserved bytes back from those at the end.
    fn finish(mut self, reserved_at_end: u64) -> (History, Reserved) {
        let Change { now, least, most, at_failure } = self.change;
        let at_start = (i128::from(reserved_at_end) - now).max(-least);
        let after = |change: i128| u64::try_from(at_start + change).unwrap_or(u64::MAX);
        if let Some((_, request)) = &mut self.history.failure {
            request.reserved_bytes = after(at_failure);
        }
        (self.history, Reserved { at_start: after(0), peak: after(most) })
    }
}
