//! Picks the memory events and the operators out of the JSON that PyTorch's profiler writes. The
//! rest, which is most of a file, is dropped as it streams by.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::{fmt, io};

use serde::Deserialize;
use serde::de::{Deserializer, SeqAccess, Visitor};
use serde_json::Value;

use super::source::Source;
use crate::{Cause, Position, ReadError, limits};

/// The profiler's number for the CPU, among its types of device.
const CPU: u64 = 0;

/// A `[memory]` or `[OutOfMemory]` event of a device.
pub(super) struct MemoryEvent {
    /// Its place among the file's events, from 1.
    pub(super) number: u64,
    pub(super) time: f64,
    pub(super) thread: Value,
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
    pub(super) start: f64,
    pub(super) end: f64,
    pub(super) name: Rc<str>,
}

#[derive(Default)]
pub(super) struct Profile {
    pub(super) memory: Vec<MemoryEvent>,
    /// By thread.
    pub(super) operators: HashMap<Value, Vec<Operator>>,
    pub(super) has_cpu_memory: bool,
    names: HashSet<Rc<str>>,
    /// The first event that could not be taken. Serde's own errors would lose its cause.
    fault: Option<ReadError>,
}

/// Whether a file that starts so is JSON, with one of the keys that the profiler writes first.
pub(super) fn starts(head: &[u8]) -> bool {
    let head = String::from_utf8_lossy(head);
    let keys = ["\"schemaVersion\"", "\"deviceProperties\"", "\"traceEvents\"", "\"ph\""];
    head.trim_start().starts_with(['{', '[']) && keys.iter().any(|key| head.contains(key))
}

pub(super) fn load(source: Source<'_>) -> Result<Profile, ReadError> {
    #[derive(Deserialize)]
    struct File {
        #[serde(rename = "traceEvents")]
        events: Profile,
    }
    // The format also allows the list of events alone.
    let read = match source.head().trim_ascii_start().first() {
        Some(b'[') => serde_json::from_reader(source.into_reader()),
        _ => serde_json::from_reader(source.into_reader()).map(|file: File| file.events),
    };
    let mut profile = read.map_err(|error| match error.classify() {
        serde_json::error::Category::Io => io::Error::from(error).into(),
        serde_json::error::Category::Eof => ReadError::malformed("the profiler trace is cut off"),
        serde_json::error::Category::Syntax => {
            ReadError::malformed(format!("the profiler trace is not valid JSON: {error}"))
        }
        serde_json::error::Category::Data => {
            ReadError::new(Cause::UnknownFormat, format!("this JSON is no profiler trace: {error}"))
        }
    })?;
    profile.fault.take().map_or(Ok(profile), Err)
}

/// The fields are loosely typed, since other kinds of event use the same keys in other ways.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    name: Value,
    cat: Value,
    tid: Value,
    ts: Value,
    dur: Value,
    args: Option<Arguments>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    #[serde(rename = "Device Type")]
    device_type: Value,
    #[serde(rename = "Device Id")]
    device: Value,
    #[serde(rename = "Addr")]
    address: Value,
    #[serde(rename = "Bytes")]
    bytes: Value,
    #[serde(rename = "Total Allocated")]
    total_allocated: Value,
    #[serde(rename = "Total Reserved")]
    total_reserved: Value,
}

impl Profile {
    fn add(&mut self, event: Event, number: u64) -> Result<(), ReadError> {
        if number > limits::EVENTS as u64 {
            return Err(ReadError::limit(limits::EVENTS, "events"));
        }
        match event.name.as_str().unwrap_or_default() {
            "[memory]" | "[OutOfMemory]" => self.add_memory(event, number)?,
            // A step encloses every operator, so it would be every label.
            name if event.cat == "cpu_op" && !name.starts_with("ProfilerStep") => {
                if let (Some(start), Some(length)) = (event.ts.as_f64(), event.dur.as_f64()) {
                    let name = self.names.get(name).cloned().unwrap_or_else(|| name.into());
                    self.names.insert(name.clone());
                    let operator = Operator { start, end: start + length, name };
                    self.operators.entry(event.tid).or_default().push(operator);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn add_memory(&mut self, event: Event, number: u64) -> Result<(), ReadError> {
        let wrong = |key| ReadError::malformed(format!("`{key}` is missing, or no valid number"));
        let arguments = event.args.unwrap_or_default();
        if arguments.device_type.as_u64().ok_or_else(|| wrong("Device Type"))? == CPU {
            self.has_cpu_memory = true;
            return Ok(());
        }
        let address = || arguments.address.as_u64().ok_or_else(|| wrong("Addr"));
        let bytes = arguments.bytes.as_i64().ok_or_else(|| wrong("Bytes"))?;
        let kind = match bytes {
            _ if event.name == "[OutOfMemory]" => Kind::Fail,
            0 => return Ok(()),
            1.. => Kind::Allocate { address: address()? },
            _ => Kind::Free { address: address()? },
        };
        self.memory.push(MemoryEvent {
            number,
            time: event.ts.as_f64().ok_or_else(|| wrong("ts"))?,
            thread: event.tid,
            device: arguments.device.as_u64().ok_or_else(|| wrong("Device Id"))?,
            kind,
            size: bytes.unsigned_abs(),
            total_allocated: arguments.total_allocated.as_u64(),
            total_reserved: arguments.total_reserved.as_u64(),
        });
        Ok(())
    }
}

impl<'de> Deserialize<'de> for Profile {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Profile {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut events: A) -> Result<Self, A::Error> {
        let mut number = 0;
        while let Some(event) = events.next_element()? {
            number += 1;
            if self.fault.is_none() {
                self.fault = self.add(event, number).err().map(|e| e.at(Position::Entry(number)));
            }
        }
        Ok(self)
    }
}
