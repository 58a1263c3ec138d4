//! The kinds of use that order one piece of work after another.

/// What device work does with an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// It only reads. This is refused while the allocation is marked as failed.
    Read,
    /// It may read and write. A failure mark neither refuses this nor is cleared by it.
    Write,
    /// It writes every byte, which clears a failure mark once its batch is submitted.
    Overwrite,
}
