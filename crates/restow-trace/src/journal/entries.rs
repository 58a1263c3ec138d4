//! The records of a journal, beside its trace. What the trace holds is not repeated here. Each record
//! takes eight bytes, and eight more for each of its numbers.

use crate::line::Place;

/// An allocation is named by its index in the trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    /// The trace's next event, with the place of an allocation.
    Event(Option<Place>),
    Move(u32, Place),
    Back(Place, u64),
    Unback(Place, u64),
    Lend(Place, Place, u64),
    CopyToHost(u32),
    Evict(u32),
    Fetch(u32, Place),
    Keep(u32, u64, Place),
    Discard(u32),
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Event,
    Allocate,
    Move,
    Back,
    Unback,
    Lend,
    CopyToHost,
    Evict,
    Fetch,
    Keep,
    Discard,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Entries {
    /// Each with its line.
    kinds: Vec<(Kind, u32)>,
    numbers: Vec<u64>,
}

impl Entries {
    pub(super) fn len(&self) -> usize {
        self.kinds.len()
    }

    /// The limit on lines keeps `line` within a `u32`.
    pub(super) fn push(&mut self, entry: Entry, line: u64) {
        let (kind, numbers): (_, &[u64]) = match entry {
            Entry::Event(None) => (Kind::Event, &[]),
            Entry::Event(Some(at)) => (Kind::Allocate, &[at.page, at.offset]),
            Entry::Move(index, to) => (Kind::Move, &[index.into(), to.page, to.offset]),
            Entry::Back(at, size) => (Kind::Back, &[at.page, at.offset, size]),
            Entry::Unback(at, size) => (Kind::Unback, &[at.page, at.offset, size]),
            Entry::Lend(from, to, size) => {
                (Kind::Lend, &[from.page, from.offset, to.page, to.offset, size])
            }
            Entry::CopyToHost(index) => (Kind::CopyToHost, &[index.into()]),
            Entry::Evict(index) => (Kind::Evict, &[index.into()]),
            Entry::Fetch(index, to) => (Kind::Fetch, &[index.into(), to.page, to.offset]),
            Entry::Keep(index, size, at) => (Kind::Keep, &[index.into(), size, at.page, at.offset]),
            Entry::Discard(index) => (Kind::Discard, &[index.into()]),
        };
        self.kinds.push((kind, line as u32));
        self.numbers.extend_from_slice(numbers);
    }

    /// Each entry with its line.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (Entry, u64)> {
        let mut numbers = self.numbers.iter().copied();
        self.kinds.iter().map(move |&(kind, line)| {
            let mut next = || numbers.next().expect("each entry has its numbers");
            let place = |page, offset| Place { page, offset };
            let entry = match kind {
                Kind::Event => Entry::Event(None),
                Kind::Allocate => Entry::Event(Some(place(next(), next()))),
                Kind::Move => Entry::Move(next() as u32, place(next(), next())),
                Kind::Back => Entry::Back(place(next(), next()), next()),
                Kind::Unback => Entry::Unback(place(next(), next()), next()),
                Kind::Lend => Entry::Lend(place(next(), next()), place(next(), next()), next()),
                Kind::CopyToHost => Entry::CopyToHost(next() as u32),
                Kind::Evict => Entry::Evict(next() as u32),
                Kind::Fetch => Entry::Fetch(next() as u32, place(next(), next())),
                Kind::Keep => Entry::Keep(next() as u32, next(), place(next(), next())),
                Kind::Discard => Entry::Discard(next() as u32),
            };
            (entry, line.into())
        })
    }
}
