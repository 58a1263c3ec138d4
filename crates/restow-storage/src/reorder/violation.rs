//! What the simulated device reports.

use crate::{StorageError, StorageRange};

/// A use of the device that could corrupt bytes or hang on real hardware.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Violation {
    /// A page was released, an arena shrunk or a piece removed under unfinished work.
    #[error("{range:?} was released under unfinished work")]
    ReleasedInUse {
        /// Some of the bytes at stake.
        range: StorageRange,
    },
    /// A mapping conflicts with unfinished work, or a test's work with a mapping.
    #[error("the host and unfinished work both use {range:?}")]
    MappedInUse {
        /// Some of the bytes at stake.
        range: StorageRange,
    },
    /// Two submissions touch the same bytes, one of them writes, and no wait orders them.
    #[error("no wait orders two uses of {range:?}")]
    Race {
        /// Some of the bytes at stake.
        range: StorageRange,
    },
    /// The host or a submission waited on a value that no submitted work signals.
    #[error("a wait on value {value}, of a timeline submitted up to {submitted}")]
    NeverSubmitted {
        /// The value waited on.
        value: u64,
        /// The timeline's highest submitted value.
        submitted: u64,
    },
    /// A signal is not above the timeline's last one, or not ordered after it.
    #[error("a signal of value {value} could make its timeline fall")]
    SignalOutOfOrder {
        /// The value signalled.
        value: u64,
    },
    /// A test's work names bytes that do not exist, such as those of a released page.
    #[error("work was refused: {0}")]
    Refused(StorageError),
    /// [`Commands::expect`](super::Commands::expect) found other bytes.
    #[error("byte {index} of {range:?} is {found}, not {expected}")]
    WrongByte {
        /// The bytes compared.
        range: StorageRange,
        /// The first of them that differs.
        index: u64,
        /// What it should hold.
        expected: u8,
        /// What it holds.
        found: u8,
    },
}
