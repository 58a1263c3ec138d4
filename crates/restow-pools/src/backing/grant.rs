//! Tells a refusal of memory, which a pool works around, from a failure.

use restow_storage::StorageError;

/// The host's answer to a request for memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Grant<T> {
    Granted(T),
    Refused,
}

impl<T> Grant<T> {
    /// A refusal is an answer. Any other error ends the pool's call.
    pub(super) fn of(answer: Result<T, StorageError>) -> Result<Self, StorageError> {
        match answer {
            Err(StorageError::OutOfMemory) => Ok(Self::Refused),
            answer => answer.map(Self::Granted),
        }
    }

    pub(crate) fn ok(self) -> Option<T> {
        match self {
            Self::Granted(it) => Some(it),
            Self::Refused => None,
        }
    }
}
