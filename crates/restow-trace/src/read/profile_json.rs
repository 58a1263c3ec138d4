//! Picks the memory events and the operators out of the JSON that PyTorch's profiler writes. The
//! rest, which is most of a file, is dropped as it streams by.

use std::cell::Cell;
use std::{fmt, io};

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::json_scalar::Scalar;
use super::source::{HEAD_BYTES, Source, buffered, metered};
use crate::builder::Builder;
use crate::labels::Label;
use crate::limits::Limit;
use crate::{Cause, Position, ReadError, limits};

/// The profiler's number for the CPU, among its types of device.
const CPU: u64 = 0;

/// The most bytes of an operator's name in a label.
const NAME_BYTES: usize = 256;

/// A `[memory]` or `[OutOfMemory]` event of a device.
pub(super) struct MemoryEvent {
    /// Its place among the file's events, from 1.
    pub(super) number: u32,
    /// In microseconds.
    pub(super) time: f64,
    pub(super) thread: u64,
    pub(super) device: u64,
    pub(super) kind: Kind,
    pub(super) size: u64,
    /// PyTorch's own counts, after the event.
    pub(super) total_allocated: Option<u64>,
    pub(super) total_reserved: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Allocate { address: u64 },
    Free { address: u64 },
    Fail,
}

pub(super) struct Operator {
    pub(super) thread: u64,
    pub(super) start: f64,
    pub(super) end: f64,
    pub(super) name: Label,
}

impl Operator {
    pub(super) fn encloses(&self, other: &Self) -> bool {
        self.thread == other.thread && self.start <= other.start && other.end <= self.end
    }
}

pub(super) struct Profile {
    pub(super) memory: Vec<MemoryEvent>,
    pub(super) operators: Vec<Operator>,
    pub(super) has_cpu_memory: bool,
    /// Whether some event has no `Addr`. The addresses of all events then mean nothing.
    pub(super) lacks_addresses: bool,
    /// It holds the operators' names as labels.
    pub(super) builder: Builder,
}

/// Whether a file that starts so is JSON, with one of the keys that the profiler writes first. JSON
/// that is all on one long line counts too, since it can be no other workload.
pub(super) fn starts(head: &[u8]) -> bool {
    let is_one_line = head.len() as u64 == HEAD_BYTES && !head.contains(&b'\n');
    let head = String::from_utf8_lossy(head);
    let keys = ["\"schemaVersion\"", "\"deviceProperties\"", "\"traceEvents\"", "\"ph\""];
    head.trim_start().starts_with(['{', '['])
        && (is_one_line || keys.iter().any(|key| head.contains(key)))
}

pub(super) fn load(source: Source<'_>) -> Result<Profile, ReadError> {
    // The parser holds a whole string, and a byte for each level of nesting, even of what it drops.
    // To bound the bytes from one event to the next bounds both.
    let event_bytes = Cell::new(0);
    let most = source.allowance.lowered(limits::JSON_EVENT_BYTES);
    let bytes = metered(source.bytes, |count| {
        match event_bytes.replace(event_bytes.get() + count) > most {
            true => Err(ReadError::limit(
                limits::JSON_EVENT_BYTES >> 20,
                "MiB in one event of a profiler trace, or outside its `traceEvents`",
            )),
            false => Ok(()),
        }
    });
    let profile = Profile {
        memory: Vec::new(),
        operators: Vec::new(),
        has_cpu_memory: false,
        lacks_addresses: false,
        builder: Builder::new(source.allowance),
    };
    let mut loader = Loader { profile, event_bytes: &event_bytes, fault: None };
    let mut json = serde_json::Deserializer::from_reader(buffered(bytes));
    match json.deserialize_any(&mut loader).and_then(|()| json.end()) {
        Ok(()) => Ok(loader.profile),
        Err(error) => Err(loader.fault.unwrap_or_else(|| explain(error))),
    }
}

fn explain(error: serde_json::Error) -> ReadError {
    match error.classify() {
        serde_json::error::Category::Io => io::Error::from(error).into(),
        serde_json::error::Category::Eof => ReadError::malformed("the profiler trace is cut off"),
        serde_json::error::Category::Syntax => {
            ReadError::malformed(format!("the profiler trace is not valid JSON: {error}"))
        }
        serde_json::error::Category::Data => {
            // Serde quotes a string that it did not expect in full.
            let cause: String = error.to_string().chars().take(200).collect();
            ReadError::new(Cause::UnknownFormat, format!("this JSON is no profiler trace: {cause}"))
        }
    }
}

/// The fields are loosely typed, since other kinds of event use the same keys in other ways.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    name: Scalar,
    cat: Scalar,
    tid: Scalar,
    ts: Scalar,
    dur: Scalar,
    args: Option<Arguments>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    #[serde(rename = "Device Type")]
    device_type: Scalar,
    #[serde(rename = "Device Id")]
    device: Scalar,
    #[serde(rename = "Addr")]
    address: Option<Scalar>,
    #[serde(rename = "Bytes")]
    bytes: Scalar,
    #[serde(rename = "Total Allocated")]
    total_allocated: Scalar,
    #[serde(rename = "Total Reserved")]
    total_reserved: Scalar,
}

impl Profile {
    fn add(&mut self, event: Event, number: u32) -> Result<(), ReadError> {
        self.builder.allowance.check(Limit::EVENTS, number.into())?;
        match (event.name.text(), event.cat.text()) {
            ("[memory]" | "[OutOfMemory]", _) => self.add_memory(event, number)?,
            // A step encloses every operator, so it would be every label.
            (name, "cpu_op" | "Operator") if !name.starts_with("ProfilerStep") => {
                self.add_operator(&event)?;
            }
            _ => {}
        }
        let kept = self.memory.len() + self.operators.len();
        self.builder.allowance.check(Limit::ENTRIES, kept as u64)
    }

    fn add_operator(&mut self, event: &Event) -> Result<(), ReadError> {
        let (Some(start), Some(length)) = (event.ts.real(), event.dur.real()) else {
            return Ok(());
        };
        let operator = Operator { thread: event.tid.key(), start, end: start + length, name: None };
        // Only the outermost operators are wanted, and most follow the operator that encloses them.
        if !self.operators.last().is_some_and(|last| last.encloses(&operator)) {
            let name = event.name.text();
            let name = self.builder.labels.label(&name[..name.floor_char_boundary(NAME_BYTES)])?;
            self.operators.push(Operator { name, ..operator });
        }
        Ok(())
    }

    fn add_memory(&mut self, event: Event, number: u32) -> Result<(), ReadError> {
        let wrong = |key| ReadError::malformed(format!("`{key}` is missing, or no valid number"));
        let arguments = event.args.unwrap_or_default();
        if arguments.device_type.whole::<u64>().ok_or_else(|| wrong("Device Type"))? == CPU {
            self.has_cpu_memory = true;
            return Ok(());
        }
        let mut address = || {
            self.lacks_addresses |= arguments.address.is_none();
            arguments.address.as_ref().map_or(Some(0), Scalar::whole).ok_or_else(|| wrong("Addr"))
        };
        let bytes: i64 = arguments.bytes.whole().ok_or_else(|| wrong("Bytes"))?;
        let kind = match bytes {
            _ if event.name.text() == "[OutOfMemory]" => Kind::Fail,
            0 => return Ok(()),
            1.. => Kind::Allocate { address: address()? },
            _ => Kind::Free { address: address()? },
        };
        self.memory.push(MemoryEvent {
            number,
            time: event.ts.real().ok_or_else(|| wrong("ts"))?,
            thread: event.tid.key(),
            device: arguments.device.whole().ok_or_else(|| wrong("Device Id"))?,
            kind,
            size: bytes.unsigned_abs(),
            total_allocated: arguments.total_allocated.whole(),
            total_reserved: arguments.total_reserved.whole(),
        });
        Ok(())
    }
}

/// Fills a profile from the file's object, or from the list of events alone, which the format allows.
struct Loader<'a> {
    profile: Profile,
    /// The bytes read since the last event ended.
    event_bytes: &'a Cell<u64>,
    /// Why an event could not be taken. Serde's own errors would lose the cause.
    fault: Option<ReadError>,
}

impl<'de> DeserializeSeed<'de> for &mut Loader<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, events: D) -> Result<(), D::Error> {
        events.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for &mut Loader<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut file: A) -> Result<(), A::Error> {
        const EVENTS: &str = "traceEvents";
        let mut has_events = false;
        while let Some(key) = file.next_key::<String>()? {
            if key != EVENTS {
                file.next_value::<IgnoredAny>()?;
            } else if std::mem::replace(&mut has_events, true) {
                return Err(Error::duplicate_field(EVENTS));
            } else {
                file.next_value_seed(&mut *self)?;
            }
        }
        if has_events { Ok(()) } else { Err(Error::missing_field(EVENTS)) }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        let mut number = 0;
        while let Some(event) = events.next_element()? {
            number += 1;
            self.event_bytes.set(0);
            if let Err(fault) = self.profile.add(event, number) {
                self.fault = Some(fault.at(Position::Entry(number.into())));
                return Err(Error::custom("an event is wrong"));
            }
        }
        Ok(())
    }
}
