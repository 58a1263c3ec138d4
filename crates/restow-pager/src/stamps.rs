//! The last known use of some memory on each stream.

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

    pub(crate) fn len(&self) -> usize {
        self.0.len()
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
