//! Turns one device's history in a PyTorch memory snapshot into a trace.
//!
//! An allocation lives from `alloc` to `free_completed`, matched by address. The history is one
//! order over all streams, and a free completes only when every stream is done with the memory, so
//! streams need no more care. What is freed with no `alloc`, or is live in `segments` though no
//! entry made it, was live before the history began.

use std::collections::{BTreeMap, HashMap};

use super::pickle::{Pickle, Value};
use crate::line::Record;
use crate::trace::Builder;
use crate::{Cause, Format, Position, ReadError, Trace};

/// How far down a stack to look for the program's own code. With C++ frames one is 100 or so deep.
const FRAMES: usize = 256;

/// The most bytes of a function's or file's name in a label. Those of C++ run to thousands.
const NAME_BYTES: usize = 80;

/// What the history says, before the allocations have ids.
#[derive(Default)]
struct History {
    /// Each allocation's size and `frames`.
    allocations: Vec<(u64, Option<Value>)>,
    /// Those of them that were live at the start, by address.
    earlier: BTreeMap<u64, usize>,
    /// An allocation, whether this frees it, and the number of the entry.
    events: Vec<(usize, bool, u64)>,
    /// The allocation that is live at each address ever seen.
    addresses: HashMap<u64, Option<usize>>,
    /// The change in reserved bytes since the start: now, at its least and at its most.
    reserved: [i128; 3],
}

pub(super) fn read(pickle: &Pickle, device: Option<usize>) -> Result<Trace, ReadError> {
    let root = pickle.root.unwrap_or(Value::Other);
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
    let histories: Vec<_> =
        histories.unwrap_or_default().iter().map(|&h| pickle.list(h).unwrap_or_default()).collect();
    let mut notes = Vec::new();
    let device = choose_device(pickle, &histories, device, &mut notes)?;

    let mut history = History::default();
    for (&entry, number) in histories[device].iter().zip(1..) {
        history.enter(pickle, entry, number).map_err(|error| error.at(Position::Entry(number)))?;
    }
    let at_end = history.add_segments(pickle, segments.unwrap_or_default(), device)?;
    if !history.earlier.is_empty() {
        let count = history.earlier.len();
        notes.push(format!("the history starts mid-run, with {count} allocations already live"));
    }
    let [net, least, most] = history.reserved;
    let at_start = (at_end - net).max(-least);
    let mut trace = history.build(pickle)?;
    trace.notes = notes;
    trace.recorded_reserved_bytes = u64::try_from(at_start + most).ok().filter(|&peak| peak > 0);
    Ok(trace)
}

/// Each device has memory of its own, so their histories are never mixed.
fn choose_device(
    pickle: &Pickle,
    histories: &[&[Value]],
    wanted: Option<usize>,
    notes: &mut Vec<String>,
) -> Result<usize, ReadError> {
    // Taking a snapshot leaves an entry of its own, even on an idle device.
    let only_marks = |history: &[Value]| {
        let action = |&entry| pickle.get(entry, "action").and_then(|action| pickle.text(action));
        history.len() <= FRAMES && history.iter().all(|entry| action(entry) == Some(b"snapshot"))
    };
    let busy: Vec<_> = (0..histories.len()).filter(|&at| !only_marks(histories[at])).collect();
    let Some(&longest) = busy.iter().rev().max_by_key(|&&at| histories[at].len()) else {
        return Err(ReadError::new(
            Cause::NoHistory,
            "the snapshot has no history. To record one, call \
             `torch.cuda.memory._record_memory_history()` before the work, and \
             `torch.cuda.memory._dump_snapshot(\"snapshot.pickle\")` after it",
        ));
    };
    let names = busy.iter().take(64).map(usize::to_string).collect::<Vec<_>>().join(", ");
    match wanted {
        Some(device) if busy.contains(&device) => Ok(device),
        Some(device) => Err(ReadError::new(
            Cause::NoHistory,
            format!("the snapshot has no history for device {device}, only for {names}"),
        )),
        None => {
            if busy.len() > 1 {
                notes.push(format!(
                    "the snapshot has histories of devices {names}: this is device {longest}, the longest"
                ));
            }
            Ok(longest)
        }
    }
}

fn number(pickle: &Pickle, dict: Value, key: &str) -> Result<u64, ReadError> {
    let value = pickle.get(dict, key);
    value.and_then(|value| pickle.number(value)).ok_or_else(|| {
        let fault = if value.is_some() { "is negative, or no whole number" } else { "is missing" };
        ReadError::malformed(format!("`{key}` {fault}"))
    })
}

impl History {
    fn enter(&mut self, pickle: &Pickle, entry: Value, at: u64) -> Result<(), ReadError> {
        let action = pickle.get(entry, "action").and_then(|action| pickle.text(action));
        let field = |key| number(pickle, entry, key);
        match action.ok_or_else(|| ReadError::malformed("`action` is missing"))? {
            b"alloc" => {
                let (address, index) = (field("addr")?, self.allocations.len());
                if self.addresses.insert(address, Some(index)).flatten().is_some() {
                    return Err(ReadError::inconsistent(format!(
                        "address {address:#x} is allocated again while it is still live"
                    )));
                }
                self.allocations.push((field("size")?, pickle.get(entry, "frames")));
                self.events.push((index, false, at));
            }
            // Early versions of PyTorch have the one action `free`.
            b"free_completed" | b"free" => {
                let address = field("addr")?;
                let index = match self.addresses.insert(address, None) {
                    Some(Some(index)) => index,
                    None => self.add_earlier(address, field("size")?, None),
                    Some(None) => {
                        return Err(ReadError::inconsistent(format!(
                            "double free: address {address:#x} was already freed"
                        )));
                    }
                };
                self.events.push((index, true, at));
            }
            b"segment_alloc" | b"segment_map" => self.reserve(field("size")?.into()),
            b"segment_free" | b"segment_unmap" => self.reserve(-i128::from(field("size")?)),
            _ => {}
        }
        Ok(())
    }

    fn reserve(&mut self, change: i128) {
        let [net, least, most] = self.reserved;
        self.reserved = [net + change, least.min(net + change), most.max(net + change)];
    }

    fn add_earlier(&mut self, address: u64, size: u64, frames: Option<Value>) -> usize {
        self.earlier.insert(address, self.allocations.len());
        self.allocations.push((size, frames));
        self.allocations.len() - 1
    }

    /// Adds the live blocks that no entry made, and gives the bytes reserved at the end.
    fn add_segments(
        &mut self,
        pickle: &Pickle,
        segments: &[Value],
        device: usize,
    ) -> Result<i128, ReadError> {
        let in_segment = |error| ReadError::malformed(format!("in `segments`, {error}"));
        let (mut reserved, mut blocks_seen) = (0, 0);
        for &segment in segments {
            if number(pickle, segment, "device").unwrap_or(0) != device as u64 {
                continue;
            }
            reserved += i128::from(number(pickle, segment, "total_size").map_err(in_segment)?);
            let blocks = pickle.get(segment, "blocks").and_then(|blocks| pickle.list(blocks));
            let mut next = number(pickle, segment, "address").unwrap_or(0);
            for &block in blocks.unwrap_or_default() {
                // Only segments that share their blocks can have more of them than the file has bytes.
                blocks_seen += 1;
                if blocks_seen > pickle.length {
                    return Err(ReadError::malformed("`segments` repeats its blocks"));
                }
                // Before PyTorch 2.1 a block has no address: it follows the one before it.
                let address = number(pickle, block, "address").unwrap_or(next);
                let size = number(pickle, block, "size").map_err(in_segment)?;
                next = address.saturating_add(size);
                let state = pickle.get(block, "state").and_then(|state| pickle.text(state));
                if state.is_some_and(|state| state.starts_with(b"active"))
                    && !self.addresses.contains_key(&address)
                {
                    let asked = number(pickle, block, "requested_size").unwrap_or(size);
                    let index = self.add_earlier(address, asked, pickle.get(block, "frames"));
                    self.addresses.insert(address, Some(index));
                }
            }
        }
        Ok(reserved)
    }

    fn build(&self, pickle: &Pickle) -> Result<Trace, ReadError> {
        let mut builder = Builder::default();
        let (mut ids, mut last_id) = (vec![0; self.allocations.len()], 0);
        let mut labels = HashMap::new();
        let earlier = self.earlier.values().map(|&index| (index, false, 0));
        for (index, frees, entry) in earlier.chain(self.events.iter().copied()) {
            let (size, frames) = self.allocations[index];
            let record = if frees {
                Record::Free(ids[index])
            } else {
                last_id += 1;
                ids[index] = last_id;
                let label = labels.entry(frames).or_insert_with(|| label(pickle, frames?));
                Record::Allocate { id: last_id, size, place: None, label: label.as_deref() }
            };
            builder.push(record, entry)?;
        }
        Ok(builder.finish(Format::Snapshot))
    }
}

/// Names the innermost Python function, and the line of the program's own code that led to it.
fn label(pickle: &Pickle, frames: Value) -> Option<String> {
    let mut python = pickle.list(frames)?.iter().take(FRAMES).filter_map(|&frame| {
        let text = |key| pickle.text(pickle.get(frame, key)?);
        let path =
            text("filename").filter(|path| path.ends_with(b".py") || path.starts_with(b"<"))?;
        let path = &path[path.len().saturating_sub(4 * NAME_BYTES)..];
        Some((text("name")?, path, number(pickle, frame, "line").unwrap_or(0)))
    });
    let parts = |path| <[u8]>::rsplit(path, |byte| matches!(byte, b'/' | b'\\'));
    let in_library = |path| {
        parts(path).any(|part| matches!(part, b"torch" | b"site-packages" | b"dist-packages"))
    };
    let short =
        |name: &[u8]| String::from_utf8_lossy(&name[..name.len().min(NAME_BYTES)]).into_owned();
    let place = |path, line| format!("{}:{line}", short(parts(path).next().unwrap_or_default()));

    let (name, path, line) = python.next()?;
    let inner = format!("{} ({})", short(name), place(path, line));
    Some(match python.find(|(_, outer, _)| !in_library(outer)).filter(|_| in_library(path)) {
        Some((_, path, line)) => format!("{inner} from {}", place(path, line)),
        None => inner,
    })
}
