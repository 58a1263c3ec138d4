//! Copies between pages, and lists of them.

use alloc::vec::Vec;

use crate::StorageRange;
use crate::touch::Touch;

/// One copy. Its ranges are the same size, not empty, aligned to
/// [`Limits::copy_alignment`](crate::Limits::copy_alignment), and do not overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StorageCopy {
    /// The bytes read.
    pub source: StorageRange,
    /// The bytes written.
    pub target: StorageRange,
}

impl Touch {
    /// The read of a copy's source, and the write of its target.
    pub fn of_copy(copy: &StorageCopy) -> [Self; 2] {
        [Self { range: copy.source, writes: false }, Self { range: copy.target, writes: true }]
    }
}

/// Copies in *waves*. The copies of one wave may run in any order, so none may write what another
/// reads or writes. Each wave sees all that the earlier ones wrote.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CopyList {
    copies: Vec<StorageCopy>,
    /// Where each wave but the first starts in `copies`; strictly rising.
    barriers: Vec<usize>,
}

impl CopyList {
    /// A list with no copies.
    pub const fn new() -> Self {
        Self { copies: Vec::new(), barriers: Vec::new() }
    }

    /// Adds a copy to the last wave.
    pub fn push(&mut self, copy: StorageCopy) {
        self.copies.push(copy);
    }

    /// Ends the last wave, unless it is empty.
    pub fn barrier(&mut self) {
        if self.copies.len() > self.barriers.last().copied().unwrap_or(0) {
            self.barriers.push(self.copies.len());
        }
    }

    /// Every copy, in order.
    pub fn copies(&self) -> &[StorageCopy] {
        &self.copies
    }

    /// The waves, in order. None is empty.
    pub fn waves(&self) -> impl Iterator<Item = &[StorageCopy]> {
        let starts = [0].into_iter().chain(self.barriers.iter().copied());
        let ends = self.barriers.iter().copied().chain([self.copies.len()]);
        starts
            .zip(ends)
            .map(|(start, end)| &self.copies[start..end])
            .filter(|wave| !wave.is_empty())
    }
}

impl FromIterator<StorageCopy> for CopyList {
    /// One wave.
    fn from_iter<I: IntoIterator<Item = StorageCopy>>(copies: I) -> Self {
        Self { copies: copies.into_iter().collect(), barriers: Vec::new() }
    }
}

/// Cuts copies into lots of at most `most` bytes and `most_copies` copies, splitting a copy where a lot ends.
///
/// # Panics
/// If either limit is 0.
pub fn in_lots(copies: &[StorageCopy], most: u64, most_copies: usize) -> Vec<Vec<StorageCopy>> {
    assert!(most > 0 && most_copies > 0, "a lot must have room");
    let (mut lots, mut room) = (Vec::<Vec<StorageCopy>>::new(), 0);
    for copy in copies {
        let mut done = 0;
        while done < copy.source.size {
            if room == 0 || lots.last().is_some_and(|lot| lot.len() == most_copies) {
                lots.push(Vec::new());
                room = most;
            }
            let size = room.min(copy.source.size - done);
            let part =
                |range: StorageRange| StorageRange::new(range.page, range.offset + done, size);
            let part = StorageCopy { source: part(copy.source), target: part(copy.target) };
            lots.last_mut().into_iter().for_each(|lot| lot.push(part));
            (done, room) = (done + size, room - size);
        }
    }
    lots
}
