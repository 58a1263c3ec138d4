//! An allocation of a trace, and the table that holds them all.

use std::sync::Arc;

/// One allocation of a [`Trace`](crate::Trace).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocation<'a> {
    /// How many allocations came before it. Unlike the id, it is never reused.
    pub index: usize,
    /// Its name in the file.
    pub id: u64,
    /// The bytes asked for.
    pub size: u64,
    /// What it is for, if the file says.
    pub label: Option<&'a str>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stored {
    pub(crate) id: u64,
    pub(crate) size: u64,
    pub(crate) label: Option<u32>,
}

/// All of a trace's allocations, by index, and the labels that they number.
#[derive(Clone, Debug, Default)]
pub(crate) struct Allocations {
    pub(crate) stored: Vec<Stored>,
    pub(crate) labels: Vec<Arc<str>>,
}

impl Allocations {
    pub(crate) fn get(&self, index: usize) -> Allocation<'_> {
        let Stored { id, size, label } = self.stored[index];
        Allocation { index, id, size, label: label.map(|label| &*self.labels[label as usize]) }
    }
}
