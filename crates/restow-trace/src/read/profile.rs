//! Turns one device's memory events in a trace of PyTorch's profiler into a trace.
//!
//! The profiler misses what was allocated before it began, and what other threads do. Each event
//! has PyTorch's own total, though, so stand-in allocations make up the difference, and the live
//! bytes are PyTorch's after every event. A fall in its reserved bytes is a call of `empty_cache`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use super::history::{Device, History, Reserved, choose_device};
use super::profile_json::{Kind, MemoryEvent, Operator, Profile};
use crate::labels::Label;
use crate::{Cause, FailedRequest, Format, Position, ReadError, Trace};

const EARLIER: &str = "live before the profile began";
const UNSEEN: &str = "not seen by the profiler";
const BY_SIZE: &str = "this profiler trace has no `Addr`, as those of older PyTorch do not, so \
    each free is taken to end the latest allocation of its size. The live bytes are exact, but \
    allocations of one size may have swapped lifetimes";

/// The size of a stand-in, about that of a layer's weights. One for all the bytes could be larger
/// than any page.
const STAND_IN_BYTES: u64 = 64 << 20;

/// Past this many stand-ins for one difference, they grow instead.
const MOST_STAND_INS: u64 = 256;

/// A profile may need this many more stand-ins than it has events. One event can ask for hundreds.
const SPARE_STAND_INS: u64 = 1 << 20;

pub(super) fn read(mut profile: Profile, wanted: Option<usize>) -> Result<Trace, ReadError> {
    let mut devices = BTreeMap::<u64, Device>::new();
    for event in &profile.memory {
        let device = devices.entry(event.device).or_default();
        device.entries += 1;
        device.failed |= event.kind == Kind::Fail;
    }
    let mut history = History::new(profile.builder);
    let Some(device) = choose_device(&devices, wanted, &mut history.notes)? else {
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
    keep_outermost(&mut profile.operators);
    if profile.lacks_addresses {
        match_by_size(&mut events);
        history.notes.push(BY_SIZE.into());
    }
    let length = events.last().zip(events.first()).map(|(last, first)| last.time - first.time);
    history.driver_use.duration =
        length.and_then(|microseconds| Duration::try_from_secs_f64(microseconds / 1e6).ok());

    let mut reader = Reader {
        stand_ins_left: history.builder.allowance.lowered(SPARE_STAND_INS) + events.len() as u64,
        history,
        addresses: HashMap::new(),
        stand_ins: Vec::new(),
        live: 0,
        reserved: None,
        missed_some: false,
    };
    reader.add_earlier(&events)?;
    for event in &events {
        let entered = reader.enter(event, operator_at(&profile.operators, event));
        entered.map_err(|error| error.at(Position::Entry(event.number.into())))?;
    }
    if reader.missed_some {
        reader.history.notes.push(format!(
            "the profiler missed some events, as those of other threads: allocations labelled \
             `{UNSEEN}` make up PyTorch's own totals"
        ));
    }
    let peak = events.iter().filter_map(|event| event.total_reserved).max().unwrap_or(0);
    drop((events, profile.operators, reader.addresses));
    // What was reserved before the first event is not recorded.
    reader.history.finish(Format::Profile, Reserved { at_start: 0, peak })
}

/// Makes up an address for each event, such that a free meets the latest allocation of its size.
fn match_by_size(events: &mut [MemoryEvent]) {
    // The latest live allocation of each size, and for each allocation the latest before it.
    let (mut latest, mut before) = (HashMap::new(), vec![None; events.len()]);
    for (index, event) in (0u32..).zip(events) {
        match &mut event.kind {
            Kind::Allocate { address } => {
                before[index as usize] = latest.insert(event.size, index);
                *address = index.into();
            }
            Kind::Free { address } => {
                let made = latest.remove(&event.size).unwrap_or(index);
                latest.extend(before[made as usize].map(|older| (event.size, older)));
                *address = made.into();
            }
            Kind::Fail => {}
        }
    }
}

/// The innermost operator is nearly always `aten::empty`. The outermost is what the program called.
fn keep_outermost(operators: &mut Vec<Operator>) {
    operators.sort_by(|a, b| {
        a.thread.cmp(&b.thread).then(a.start.total_cmp(&b.start)).then(b.end.total_cmp(&a.end))
    });
    operators.dedup_by(|inner, outer| outer.encloses(inner));
}

fn operator_at(operators: &[Operator], event: &MemoryEvent) -> Label {
    let begun = operators.partition_point(|it| (it.thread, it.start) <= (event.thread, event.time));
    operators[..begun].last().filter(|it| it.thread == event.thread && event.time <= it.end)?.name
}

struct Reader {
    history: History,
    /// The live allocations whose addresses are known.
    addresses: HashMap<u64, usize>,
    stand_ins: Vec<usize>,
    stand_ins_left: u64,
    /// The bytes of the allocations and stand-ins that are live.
    live: u128,
    /// What PyTorch held after the last event that says.
    reserved: Option<u64>,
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
        let (mut seen, label) = (HashSet::new(), self.history.label(EARLIER)?);
        for event in events {
            let (Kind::Allocate { address } | Kind::Free { address }) = event.kind else {
                continue;
            };
            let freed_first = seen.insert(address) && matches!(event.kind, Kind::Free { .. });
            if freed_first && unexplained.is_none_or(|bytes| bytes >= event.size) {
                unexplained = unexplained.map(|bytes| bytes - event.size);
                let index = self.history.add_earlier(address, event.size, label)?;
                self.addresses.insert(address, index);
                self.live += u128::from(event.size);
            }
        }
        for size in stand_in_sizes(unexplained.unwrap_or(0)) {
            self.stand_ins.push(self.history.add_earlier(0, size, label)?);
            self.live += u128::from(size);
        }
        Ok(())
    }

    fn enter(&mut self, event: &MemoryEvent, label: Label) -> Result<(), ReadError> {
        let &MemoryEvent { size, total_allocated: total, .. } = event;
        let number = event.number.into();
        self.follow_reserved(event);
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

    /// Counts each rise of PyTorch's reserved bytes as a segment. A fall just before a request that
    /// failed was PyTorch's own attempt to make room, and any other fall is a cleanup.
    fn follow_reserved(&mut self, event: &MemoryEvent) {
        let Some(now) = event.total_reserved else { return };
        let before = self.reserved.replace(now).unwrap_or(now);
        if now > before {
            self.history.driver_use.segments += 1;
        } else if now < before && event.kind != Kind::Fail {
            self.history.clean_up(event.number.into());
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
            let too_many =
                || ReadError::limit(SPARE_STAND_INS, "allocations that the profiler missed");
            self.stand_ins_left = self.stand_ins_left.checked_sub(1).ok_or_else(too_many)?;
            let label = self.history.label(UNSEEN)?;
            self.stand_ins.push(self.history.allocate(size, label, number)?);
            self.live += u128::from(size);
        }
        Ok(())
    }
}

fn stand_in_sizes(bytes: u64) -> impl Iterator<Item = u64> {
    let size = STAND_IN_BYTES.max(bytes.div_ceil(MOST_STAND_INS));
    (0..bytes.div_ceil(size)).map(move |nth| size.min(bytes - nth * size))
}
