//! The record of which bytes of an allocation were left wrong by work that failed, and why.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::error::Error;
use core::ops::Range;
use core::panic::{RefUnwindSafe, UnwindSafe};

/// Every byte of any allocation.
pub(crate) const WHOLE: Range<u64> = 0..u64::MAX;

/// Bytes of an allocation that [are marked](crate::Manager::mark_failed_with). Its
/// [`source`](Error::source) is their cause. Two are equal if they have the same range and the very same cause.
#[derive(Clone, Debug)]
pub struct Failure {
    pub(crate) range: Range<u64>,
    pub(crate) cause: Arc<dyn Error + Send + Sync>,
}

// The cause is only ever read, so a panic cannot leave it half changed.
impl UnwindSafe for Failure {}
impl RefUnwindSafe for Failure {}

impl Failure {
    /// The bytes that are still marked.
    pub fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    /// The error that they were marked with, to downcast or to pass on to other allocations.
    pub fn cause(&self) -> &Arc<dyn Error + Send + Sync> {
        &self.cause
    }

    fn within(&self, span: Range<u64>) -> Option<Self> {
        let range = self.range.start.max(span.start)..self.range.end.min(span.end);
        (!range.is_empty()).then(|| Self { range, cause: self.cause.clone() })
    }
}

impl PartialEq for Failure {
    fn eq(&self, other: &Self) -> bool {
        self.range == other.range && Arc::ptr_eq(&self.cause, &other.cause)
    }
}

impl Eq for Failure {}

impl core::fmt::Display for Failure {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "the work that was to fill bytes {:?} failed: {}", self.range, self.cause)
    }
}

impl Error for Failure {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.cause)
    }
}

/// One allocation's marks.
#[derive(Debug, Default)]
pub(crate) struct Marks {
    /// In order of their ranges, which are not empty and do not overlap.
    pub(crate) parts: Vec<Failure>,
}

impl Marks {
    pub(crate) fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// It takes the place of older parts where it overlaps them.
    pub(crate) fn add(&mut self, failure: Failure) {
        self.clear(&failure.range);
        let at = self.parts.partition_point(|part| part.range.start < failure.range.start);
        self.parts.splice(at..at, failure.within(WHOLE));
    }

    pub(crate) fn clear(&mut self, span: &Range<u64>) {
        if !span.is_empty() {
            let rest =
                |part: &Failure| [0..span.start, span.end..u64::MAX].map(|it| part.within(it));
            self.parts = self.parts.iter().flat_map(rest).flatten().collect();
        }
    }

    /// The first part that has a byte in `span`.
    pub(crate) fn part_in(&self, span: &Range<u64>) -> Option<&Failure> {
        self.parts.iter().find(|part| part.within(span.clone()).is_some())
    }
}
