//! The last known use of some memory on each stream.

use alloc::vec::Vec;

use restow_storage::StorageError;
use restow_storage::paging::Paging;

#[derive(Clone, Debug)]
pub(crate) struct Stamp<E> {
    pub(crate) stream: u64,
    /// Rises with each launch.
    pub(crate) launch: u64,
    pub(crate) event: E,
}

#[derive(Debug)]
pub(crate) struct Stamps<E>(Vec<Stamp<E>>);

impl<E> Default for Stamps<E> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<E: Clone> Stamps<E> {
    pub(crate) fn add(&mut self, stamp: &Stamp<E>) {
        match self.0.iter_mut().find(|it| it.stream == stamp.stream) {
            Some(known) if known.launch >= stamp.launch => {}
            Some(known) => known.clone_from(stamp),
            None => self.0.push(stamp.clone()),
        }
    }

    pub(crate) fn add_all(&mut self, other: &Self) {
        other.0.iter().for_each(|stamp| self.add(stamp));
    }

    /// Whether all of the uses have finished. It forgets those that have.
    pub(crate) fn have_passed(
        &mut self,
        back_end: &mut impl Paging<Event = E>,
    ) -> Result<bool, StorageError> {
        while let Some(last) = self.0.last() {
            if !back_end.has_passed(&last.event)? {
                return Ok(false);
            }
            self.0.pop();
        }
        Ok(true)
    }
}
