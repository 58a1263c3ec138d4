//! A workload in memory.
//!
//! Every `Trace` is consistent: no two live allocations share an id, only live allocations are
//! freed, bound or used, a bound one is not freed, and the sum of all sizes fits a `u64`.

use std::io::{self, BufWriter, Write};
use std::num::NonZeroU64;
use std::time::Duration;

use crate::allocation::Allocations;
use crate::line::{Escaped, Record, VERSION};
use crate::operation::Operands;
use crate::{Allocation, Operation, Position};

/// The kind of file that a [`Trace`] was read from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A restow trace.
    #[default]
    Trace,
    /// A restow journal.
    Journal,
    /// A PyTorch memory snapshot.
    Snapshot,
    /// A table of `id,lower,upper,size`.
    Table,
    /// A trace of PyTorch's profiler.
    Profile,
}

/// A request that PyTorch could not meet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FailedRequest {
    /// The bytes asked for.
    pub size: u64,
    /// Those and the bytes that were live.
    pub needed_bytes: u64,
    /// What PyTorch held from the driver at that moment.
    pub reserved_bytes: u64,
    /// What the device had free besides, if the file says.
    pub device_free_bytes: Option<u64>,
}

/// How often PyTorch's own allocator asked the driver for memory during a recording.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DriverUse {
    /// The segments that it took whole, with `cudaMalloc`.
    pub segments: u64,
    /// The pieces that it created and mapped into expandable segments.
    pub pieces: u64,
    /// The time from the first entry to the last, if the file says.
    pub duration: Option<Duration>,
}

/// One thing that a workload does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event<'a> {
    /// It is allocated.
    Allocate(Allocation<'a>),
    /// It is freed.
    Free(Allocation<'a>),
    /// A binding is taken on it. Bindings nest.
    Bind(Allocation<'a>),
    /// A binding on it is dropped.
    Unbind(Allocation<'a>),
    /// A step ends.
    Step,
    /// The program asks for a cleanup.
    Cleanup,
    /// Work uses some allocations together.
    Operation(Operation<'a>),
}

impl<'a> Event<'a> {
    pub(crate) fn record(self) -> Record<'a> {
        match self {
            Self::Allocate(Allocation { id, size, label, .. }) => {
                Record::Allocate { id, size, place: None, label }
            }
            Self::Free(allocation) => Record::Free(allocation.id),
            Self::Bind(allocation) => Record::Bind(allocation.id),
            Self::Unbind(allocation) => Record::Unbind(allocation.id),
            Self::Step => Record::Step,
            Self::Cleanup => Record::Cleanup,
            Self::Operation(operation) => operation.record(),
        }
    }
}

/// An event, with the index of its allocation or operation. [`crate::limits::EVENTS`] keeps that within a `u32`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Op {
    Allocate(u32),
    Free(u32),
    Bind(u32),
    Unbind(u32),
    Step,
    Cleanup,
    Operation(u32),
}

/// A workload: allocations, frees, bindings, operations, steps and cleanups, in order and known to be consistent.
///
/// It takes 12 bytes an event or operand and 24 an allocation, and each distinct label once.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// Each with the line or history entry that it came from, or 0.
    pub(crate) ops: Vec<(Op, u32)>,
    pub(crate) allocations: Allocations,
    pub(crate) operands: Operands,
    peak_live_bytes: u64,
    pub(crate) format: Format,
    pub(crate) notes: Vec<String>,
    pub(crate) recorded_reserved_bytes: Option<u64>,
    pub(crate) recorded_driver_use: Option<DriverUse>,
    pub(crate) failed_request: Option<FailedRequest>,
    pub(crate) lacks_history: bool,
    pub(crate) has_stable_addresses: bool,
}

impl Trace {
    /// Whether it is the recording of a program in the stable layout, such as one under PyTorch.
    pub fn has_stable_addresses(&self) -> bool {
        self.has_stable_addresses
    }

    /// The events, in order.
    pub fn events(&self) -> impl ExactSizeIterator<Item = Event<'_>> {
        self.ops.iter().map(|&(op, _)| match op {
            Op::Allocate(index) => Event::Allocate(self.allocation(index as usize)),
            Op::Free(index) => Event::Free(self.allocation(index as usize)),
            Op::Bind(index) => Event::Bind(self.allocation(index as usize)),
            Op::Unbind(index) => Event::Unbind(self.allocation(index as usize)),
            Op::Step => Event::Step,
            Op::Cleanup => Event::Cleanup,
            Op::Operation(number) => Event::Operation(Operation {
                allocations: &self.allocations,
                operands: &self.operands,
                number,
            }),
        })
    }

    pub(crate) fn allocation(&self, index: usize) -> Allocation<'_> {
        self.allocations.get(index)
    }

    /// Where the event of this number, from 0, stood in the file.
    pub(crate) fn position(&self, event: usize) -> Option<Position> {
        let number = u64::from(self.ops.get(event)?.1);
        let position = match self.format {
            Format::Snapshot | Format::Profile => Position::Entry,
            _ => Position::Line,
        };
        (number > 0).then(|| position(number))
    }

    /// How many allocations it makes.
    pub fn allocations(&self) -> usize {
        self.allocations.stored.len()
    }

    /// How many operations it has. With none, it does not say when its allocations are used.
    pub fn operations(&self) -> usize {
        self.operands.bounds.len()
    }

    /// The sum of their sizes. Takes linear time.
    pub fn allocated_bytes(&self) -> u64 {
        self.allocations.stored.iter().map(|stored| stored.size).sum()
    }

    /// The largest of their sizes. Takes linear time.
    pub fn largest_bytes(&self) -> u64 {
        self.allocations.stored.iter().map(|stored| stored.size).max().unwrap_or(0)
    }

    /// The most bytes that are live at once.
    pub fn peak_live_bytes(&self) -> u64 {
        self.peak_live_bytes
    }

    /// For a snapshot or a profiler trace, the most that PyTorch itself held from the driver.
    pub fn recorded_reserved_bytes(&self) -> Option<u64> {
        self.recorded_reserved_bytes
    }

    /// For a snapshot or a profiler trace, how often PyTorch itself called the driver.
    pub fn recorded_driver_use(&self) -> Option<DriverUse> {
        self.recorded_driver_use
    }

    /// The last request for which PyTorch ran out of memory. The events include it, as an
    /// allocation that is freed at once.
    pub fn failed_request(&self) -> Option<FailedRequest> {
        self.failed_request
    }

    /// Whether the file shows a state and little or nothing of what led to it. A replay then starts
    /// afresh where PyTorch could not, so their reserved bytes are not to be compared.
    pub fn lacks_history(&self) -> bool {
        self.lacks_history
    }

    /// The kind of file that it came from.
    pub fn format(&self) -> Format {
        self.format
    }

    /// What the reader chose or inferred, as sentences for the user: which device of a snapshot it
    /// took, how much was live when the recording began, and what it left out.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Divides every size by `divisor`, rounding up. Takes linear time.
    #[must_use]
    pub fn scaled(mut self, divisor: NonZeroU64) -> Self {
        let scale = |size: u64| size.div_ceil(divisor.get());
        self.allocations.stored.iter_mut().for_each(|stored| stored.size = scale(stored.size));
        self.recorded_reserved_bytes = self.recorded_reserved_bytes.map(scale);
        self.failed_request = self.failed_request.map(|request| FailedRequest {
            size: scale(request.size),
            needed_bytes: scale(request.needed_bytes),
            reserved_bytes: scale(request.reserved_bytes),
            device_free_bytes: request.device_free_bytes.map(scale),
        });
        self.measure();
        self
    }

    /// The same workload with no cleanups. Takes linear time.
    #[must_use]
    pub fn without_cleanups(mut self) -> Self {
        self.ops.retain(|(op, _)| !matches!(op, Op::Cleanup));
        self
    }

    pub(crate) fn measure(&mut self) {
        let mut live = 0;
        self.peak_live_bytes = 0;
        for &(op, _) in &self.ops {
            match op {
                Op::Allocate(index) => live += self.allocations.stored[index as usize].size,
                Op::Free(index) => live -= self.allocations.stored[index as usize].size,
                _ => {}
            }
            self.peak_live_bytes = self.peak_live_bytes.max(live);
        }
    }

    /// Writes it as a restow trace, with its labels and notes. Buffers and flushes `out`.
    ///
    /// # Errors
    /// Those of `out`.
    pub fn write(&self, out: impl Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        writeln!(out, "# restow trace {VERSION}")?;
        self.notes.iter().try_for_each(|note| writeln!(out, "# {}", Escaped(note)))?;
        self.events().try_for_each(|event| writeln!(out, "{}", event.record()))?;
        out.flush()
    }
}
