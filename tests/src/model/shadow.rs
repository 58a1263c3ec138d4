//! What an allocation must hold.

use std::ops::Range;

use restow::Resolved;
use restow::storage::PageId;
use restow::storage::reorder::Commands;

use crate::{Rng, pattern};

#[derive(Clone, Debug)]
pub(super) struct Shadow {
    bytes: Vec<u8>,
    /// The bytes that may hold anything: never written, or by a write that failed.
    unsure: Range<usize>,
    /// Whether most of what is written to it looks like 16-bit floats, which pack.
    holds_floats: bool,
}

impl Shadow {
    pub(super) fn new(size: u64, holds_floats: bool) -> Self {
        Self { bytes: vec![0; size as usize], unsure: 0..size as usize, holds_floats }
    }

    pub(super) fn whole(&self) -> Range<usize> {
        0..self.bytes.len()
    }

    /// New bytes for `span`.
    pub(super) fn some_bytes(&self, span: &Range<usize>, rng: &mut Rng) -> Vec<u8> {
        let mut bytes = pattern(rng.any(), span.len() as u64);
        if self.holds_floats && !rng.one_in(8) {
            let high_bytes = bytes.iter_mut().skip(1 - span.start % 2).step_by(2);
            high_bytes.for_each(|byte| *byte = *byte & 0x81 | 0x3c);
        }
        bytes
    }

    /// Any part, or all of it while some is unsure.
    pub(super) fn some_span(&self, rng: &mut Rng) -> Range<usize> {
        if !self.unsure.is_empty() || rng.one_in(3) {
            return self.whole();
        }
        let start = rng.index(self.bytes.len() + 1);
        start..start + rng.index(self.bytes.len() - start + 1)
    }

    pub(super) fn store(&mut self, offset: usize, bytes: &[u8]) {
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
        if offset <= self.unsure.start && self.unsure.end <= offset + bytes.len() {
            self.unsure = 0..0;
        }
    }

    pub(super) fn resize(&mut self, size: usize) {
        let old = self.bytes.len();
        self.bytes.resize(size, 0);
        self.unsure = self.unsure.start.min(size)..self.unsure.end.min(size);
        if size > old {
            self.doubt(old..size);
        }
    }

    pub(super) fn doubt(&mut self, span: Range<usize>) {
        self.unsure = match self.unsure.is_empty() {
            true => span,
            false => span.start.min(self.unsure.start)..span.end.max(self.unsure.end),
        };
    }

    fn sure(&self, span: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let before = span.start..span.end.min(self.unsure.start);
        [before, span.start.max(self.unsure.end)..span.end].into_iter().filter(|p| !p.is_empty())
    }

    #[track_caller]
    pub(super) fn assert_holds(&self, offset: usize, found: &[u8]) {
        for part in self.sure(offset..offset + found.len()) {
            let found = &found[part.start - offset..part.end - offset];
            assert!(*found == self.bytes[part.clone()], "bytes {part:?} are wrong");
        }
    }

    /// Adds work that checks every byte.
    pub(super) fn expect(&self, at: &Resolved<PageId>, commands: &mut Commands) {
        for part in self.sure(self.whole()) {
            commands.expect(at.page, at.offset + part.start as u64, &self.bytes[part]);
        }
    }

    /// Adds work that writes new bytes to `span`.
    pub(super) fn write(
        &mut self,
        at: &Resolved<PageId>,
        span: Range<usize>,
        commands: &mut Commands,
        rng: &mut Rng,
    ) {
        let bytes = self.some_bytes(&span, rng);
        self.store(span.start, &bytes);
        commands.write(at.page, at.offset + span.start as u64, bytes);
    }
}
