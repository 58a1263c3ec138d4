//! Turns one device's memory events in a trace of PyTorch's profiler into a trace.
//!
//! The profiler misses what was allocated before it began, and what other threads do. Each event
//! has PyTorch's own total, though, so stand-in allocations make up the difference, and the live
//! bytes are PyTorch's after every event.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::history::{Device, History, Label, Reserved, choose_device};
use super::profile_json::{Kind, MemoryEvent, Operator, Profile};
use crate::{Cause, FailedRequest, Format, ReadError, Trace};

const EARLIER: &str = "live before the profile began";
const UNSEEN: &str = "not seen by the profiler";

/// The size of a stand-in, about that of a layer's weights. One for all the bytes could be larger
/// than any page.
const STAND_IN_BYTES: u64 = 64 << 20;

/// Past this many stand-ins for one difference, they grow instead.
const MOST_STAND_INS: u64 = 256;

pub(super) fn read(mut profile: Profile, wanted: Option<usize>) -> Result<Trace, ReadError> {
    let mut devices = BTreeMap::<u64, Device>::new();
    for event in &profile.memory {
        let device = devices.entry(event.device).or_default();
        device.entries += 1;
        device.failed |= event.kind == Kind::Fail;
    }
    let mut reader = Reader::default();
    let Some(device) = choose_device(&devices, wanted, &mut reader.history.notes)? else {
        let message = match profile.has_cpu_memory {
            true => "the profiler trace has `[memory]` events only for the CPU, and none for a GPU",
            false => {
                "the profiler trace has no `[memory]` events. To record them, give \
                 `torch.profiler.profile` the argument `profile_memory=True`"
            }
        };
        return Err(ReadError::new(Cause::NoHistory, message));
    };
    let mut events = profile.memory;
    events.retain(|event| event.device == device);
    // The file has one thread after another.
    events.sort_by(|a, b| a.time.total_cmp(&b.time));
    profile.operators.values_mut().for_each(keep_outermost);

    reader.add_earlier(&events)?;
    for event in &events {
        let operators = profile.operators.get(&event.thread);
        reader.enter(event, operators.and_then(|operators| operator_at(operators, event.time)))?;
    }
    if reader.missed_some {
        reader.history.notes.push(format!(
            "the profiler missed some events, as those of other threads: allocations labelled \
             `{UNSEEN}` make up PyTorch's own totals"
        ));
    }
    let peak = events.iter().filter_map(|event| event.total_reserved).max().unwrap_or(0);
    // What was reserved before the first event is not recorded.
    reader.history.finish(Format::Profile, Reserved { at_start: 0, peak })
}

/// The innermost operator is nearly always `aten::empty`. The outermost is what the program called.
fn keep_outermost(operators: &mut Vec<Operator>) {
    operators.sort_by(|a, b| a.start.total_cmp(&b.start).then(b.end.total_cmp(&a.end)));
    operators.dedup_by(|inner, outer| inner.end <= outer.end);
}

fn operator_at(operators: &[Operator], time: f64) -> Label {
    let begun = &operators[..operators.partition_point(|operator| operator.start <= time)];
    begun.last().filter(|operator| time <= operator.end).map(|operator| operator.name.clone())
}

#[derive(Default)]
struct Reader {
    history: History,
    /// The live allocations whose addresses are known.
    addresses: HashMap<u64, usize>,
    stand_ins: Vec<usize>,
    /// The bytes of both.
    live: u128,
    missed_some: bool,
}

impl Reader {
    /// Of the bytes that were live at the start, those that are freed later have known sizes.
    fn add_earlier(&mut self, events: &[MemoryEvent]) -> Result<(), ReadError> {
        let mut unexplained = events.first().and_then(|first| {
            first.total_allocated.map(|total| match first.kind {
                Kind::Allocate { .. } => total.saturating_sub(first.size),
                Kind::Free { .. } => total.saturating_add(first.size),
                Kind::Fail => total,
            })
        });
        let mut seen = HashSet::new();
        for event in events {
            let (Kind::Allocate { address } | Kind::Free { address }) = event.kind else {
                continue;
            };
            let freed_first = seen.insert(address) && matches!(event.kind, Kind::Free { .. });
            if freed_first && unexplained.is_none_or(|bytes| bytes >= event.size) {
                unexplained = unexplained.map(|bytes| bytes - event.size);
                let index = self.history.add_earlier(address, event.size, Some(EARLIER.into()))?;
                self.addresses.insert(address, index);
                self.live += u128::from(event.size);
            }
        }
        for size in stand_in_sizes(unexplained.unwrap_or(0)) {
            self.stand_ins.push(self.history.add_earlier(0, size, Some(EARLIER.into()))?);
            self.live += u128::from(size);
        }
        Ok(())
    }

    fn enter(&mut self, event: &MemoryEvent, label: Label) -> Result<(), ReadError> {
        let &MemoryEvent { number, size, total_allocated: total, .. } = event;
        // An allocation at a live address means that a free was missed.
        if let Kind::Allocate { address } | Kind::Free { address } = event.kind
            && let Some(index) = self.addresses.remove(&address)
        {
            self.free(index, number);
        }
        match event.kind {
            Kind::Allocate { address } => {
                self.make_up(total.map(|total| total.saturating_sub(size)), number)?;
                self.addresses.insert(address, self.history.allocate(size, label, number)?);
                self.live += u128::from(size);
                Ok(())
            }
            Kind::Free { .. } => self.make_up(total, number),
            Kind::Fail => {
                self.make_up(total, number)?;
                let reserved_bytes = event.total_reserved.unwrap_or(0);
                let request = FailedRequest {
                    size,
                    needed_bytes: 0,
                    reserved_bytes,
                    device_free_bytes: None,
                };
                self.history.fail(request, label, number)
            }
        }
    }

    fn free(&mut self, index: usize, number: u64) {
        self.history.free(index, number);
        self.live -= u128::from(self.history.size(index));
    }

    /// Frees or adds stand-ins until `total` bytes are live, as far as stand-ins can do that.
    fn make_up(&mut self, total: Option<u64>, number: u64) -> Result<(), ReadError> {
        let Some(total) = total.map(u128::from) else { return Ok(()) };
        self.missed_some |= self.live != total;
        while let Some(index) = self.stand_ins.pop_if(|_| self.live > total) {
            self.free(index, number);
        }
        for size in stand_in_sizes(total.saturating_sub(self.live) as u64) {
            self.stand_ins.push(self.history.allocate(size, Some(UNSEEN.into()), number)?);
            self.live += u128::from(size);
        }
        Ok(())
    }
}

fn stand_in_sizes(bytes: u64) -> impl Iterator<Item = u64> {
    let size = STAND_IN_BYTES.max(bytes.div_ceil(MOST_STAND_INS));
    (0..bytes.div_ceil(size)).map(move |nth| size.min(bytes - nth * size))
}
