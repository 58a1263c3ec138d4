//! Makes a [`Trace`] record by record. It refuses a record that would make the trace inconsistent, or
//! take it past a limit.

use std::collections::HashMap;

use crate::allocation::Stored;
use crate::allowance::Allowance;
use crate::labels::{Label, Labels};
use crate::limits::Limit;
use crate::line::Record;
use crate::trace::Op;
use crate::{Format, ReadError, Trace};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Live {
    pub(crate) index: u32,
    pub(crate) bindings: u32,
}

#[derive(Debug)]
pub(crate) struct Builder {
    trace: Trace,
    live: HashMap<u64, Live>,
    pub(crate) labels: Labels,
    pub(crate) allowance: Allowance,
    allocated_bytes: u64,
    /// The lengths of all allocations' labels, summed.
    label_bytes: u64,
}

impl Builder {
    pub(crate) fn new(allowance: Allowance) -> Self {
        let (trace, live, labels) = (Trace::default(), HashMap::new(), Labels::new(allowance));
        Self { trace, live, labels, allowance, allocated_bytes: 0, label_bytes: 0 }
    }

    /// Adds the record from line or history entry `number`. Only journals heed `m`, `+` and `-`.
    pub(crate) fn push(&mut self, record: Record<'_>, number: u64) -> Result<(), ReadError> {
        let op = match record {
            Record::Allocate { id, size, label, .. } => {
                let label = self.labels.label(label.unwrap_or_default())?;
                return self.allocate(id, size, label, number);
            }
            Record::Free(id) => match self.live.remove(&id) {
                Some(Live { index, bindings: 0 }) => Op::Free(index),
                Some(_) => {
                    return Err(ReadError::inconsistent(format!(
                        "id {id} is freed while it is bound: `u {id}` must come first"
                    )));
                }
                None => return Err(self.not_live(id, "double free")),
            },
            Record::Bind(id) | Record::Unbind(id) => {
                let Some(live) = self.live.get_mut(&id) else {
                    return Err(self.not_live(id, "use after free"));
                };
                if let Record::Bind(_) = record {
                    live.bindings += 1;
                    Op::Bind(live.index)
                } else {
                    let unbound = || ReadError::inconsistent(format!("id {id} is not bound"));
                    live.bindings = live.bindings.checked_sub(1).ok_or_else(unbound)?;
                    Op::Unbind(live.index)
                }
            }
            Record::Step => Op::Step,
            Record::Cleanup => Op::Cleanup,
            Record::Operation { reads, writes } => self.operate(reads, writes)?,
            Record::Move(..)
            | Record::Back(..)
            | Record::Unback(..)
            | Record::Lend(..)
            | Record::CopyToHost(_)
            | Record::Evict(_)
            | Record::Fetch(..)
            | Record::Keep(..)
            | Record::Discard(_) => return Ok(()),
        };
        self.add(op, number)
    }

    fn add(&mut self, op: Op, number: u64) -> Result<(), ReadError> {
        self.allowance.check(Limit::EVENTS, self.trace.ops.len() as u64 + 1)?;
        self.trace.ops.push((op, u32::try_from(number).unwrap_or(0)));
        Ok(())
    }

    /// Adds an allocation whose label is already among [`Self::labels`].
    pub(crate) fn allocate(
        &mut self,
        id: u64,
        size: u64,
        label: Label,
        number: u64,
    ) -> Result<(), ReadError> {
        self.allowance.check(Limit::LIVE, self.live.len() as u64 + 1)?;
        let index = self.trace.allocations.stored.len() as u32;
        if self.live.insert(id, Live { index, bindings: 0 }).is_some() {
            return Err(ReadError::inconsistent(format!(
                "id {id} is allocated again while it is still live"
            )));
        }
        let overflow = || ReadError::limit(u64::MAX, "bytes allocated in all");
        self.allocated_bytes = self.allocated_bytes.checked_add(size).ok_or_else(overflow)?;
        self.label_bytes += label.map_or(0, |label| self.labels.text(label).len() as u64);
        self.allowance.check(Limit::ALL_LABEL_BYTES, self.label_bytes)?;
        self.trace.allocations.stored.push(Stored { id, size, label });
        self.add(Op::Allocate(index), number)
    }

    fn operate(&mut self, reads: &[u64], writes: &[u64]) -> Result<Op, ReadError> {
        let start = self.trace.operands.ids.len();
        let (middle, end) = (start + reads.len(), start + reads.len() + writes.len());
        self.allowance.check(Limit::OPERANDS, end as u64)?;
        for &id in reads.iter().chain(writes) {
            let index = self.live(id)?.index;
            self.trace.operands.ids.push(id);
            self.trace.operands.indices.push(index);
        }
        self.trace.operands.bounds.push([start, middle, end].map(|at| at as u32));
        Ok(Op::Operation(self.trace.operations() as u32 - 1))
    }

    pub(crate) fn live(&self, id: u64) -> Result<Live, ReadError> {
        self.live.get(&id).copied().ok_or_else(|| self.not_live(id, "use after free"))
    }

    /// Searches the past, which is dear but happens once: reading stops at the first error.
    fn not_live(&self, id: u64, fault: &str) -> ReadError {
        let stored = &self.trace.allocations.stored;
        let freed = self
            .trace
            .ops
            .iter()
            .rev()
            .find(|(op, _)| matches!(op, Op::Free(index) if stored[*index as usize].id == id));
        ReadError::inconsistent(match freed {
            Some((_, line)) => format!("{fault}: id {id} was already freed on line {line}"),
            None => format!("unknown id {id}: it was never allocated"),
        })
    }

    pub(crate) fn finish(mut self, format: Format) -> Trace {
        self.trace.format = format;
        self.trace.allocations.labels = self.labels.texts;
        self.trace.measure();
        self.trace
    }
}
