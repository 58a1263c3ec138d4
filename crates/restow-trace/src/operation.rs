//! An operation of a trace: the allocations that must be on the device at once.

use std::fmt;
use std::ops::Range;

use crate::allocation::{Allocation, Allocations};
use crate::line::Record;

/// The operands of all of a trace's operations.
#[derive(Clone, Debug, Default)]
pub(crate) struct Operands {
    pub(crate) ids: Vec<u64>,
    pub(crate) indices: Vec<u32>,
    /// For each operation, where its reads start, where its writes start, and where those end.
    pub(crate) bounds: Vec<[u32; 3]>,
}

/// Work on allocations that must all be on the device at once.
#[derive(Clone, Copy)]
pub struct Operation<'a> {
    pub(crate) allocations: &'a Allocations,
    pub(crate) operands: &'a Operands,
    pub(crate) number: u32,
}

impl<'a> Operation<'a> {
    /// What it only reads.
    pub fn reads(&self) -> impl ExactSizeIterator<Item = Allocation<'a>> + use<'a> {
        self.allocations(self.spans().0)
    }

    /// What it writes, and may also read.
    pub fn writes(&self) -> impl ExactSizeIterator<Item = Allocation<'a>> + use<'a> {
        self.allocations(self.spans().1)
    }

    pub(crate) fn record(self) -> Record<'a> {
        let ((reads, writes), ids) = (self.spans(), &self.operands.ids);
        Record::Operation { reads: &ids[reads], writes: &ids[writes] }
    }

    fn spans(&self) -> (Range<usize>, Range<usize>) {
        let [start, middle, end] = self.operands.bounds[self.number as usize].map(|at| at as usize);
        (start..middle, middle..end)
    }

    fn allocations(
        &self,
        span: Range<usize>,
    ) -> impl ExactSizeIterator<Item = Allocation<'a>> + use<'a> {
        let Self { allocations, operands, .. } = *self;
        operands.indices[span].iter().map(|&index| allocations.get(index as usize))
    }
}

impl PartialEq for Operation<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.reads().eq(other.reads()) && self.writes().eq(other.writes())
    }
}

impl Eq for Operation<'_> {}

impl fmt::Debug for Operation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", self.record())
    }
}
