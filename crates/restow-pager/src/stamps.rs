//! The last known use of some memory on each stream.

/// With the stamps of more streams than this, it is worth asking which have passed.
const MOST_STAMPS: usize = 16;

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

    /// Forgets the uses that have finished, if there are many.
    pub(crate) fn prune(&mut self, has_passed: impl Fn(&E) -> bool) {
        if self.is_long() {
            self.forget(|stamp| has_passed(&stamp.event));
        }
    }

    pub(crate) fn is_long(&self) -> bool {
        self.0.len() > MOST_STAMPS
    }

    /// One of the uses that are not known to have finished.
    pub(crate) fn first(&self) -> Option<&Stamp<E>> {
        self.0.first()
    }

    /// Forgets the uses that are known to have finished.
    pub(crate) fn forget(&mut self, mut has_finished: impl FnMut(&Stamp<E>) -> bool) {
        self.0.retain(|stamp| !has_finished(stamp));
    }
}
