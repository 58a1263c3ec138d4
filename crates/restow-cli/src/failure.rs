//! Why the command stops, and the exit status that scripts see.

use std::fmt::Display;
use std::io;

use restow::storage::StorageError;
use restow_trace::ReplayError;

#[derive(Debug)]
pub(crate) enum Failure {
    /// The workload did not fit, a byte was wrong, or the device failed: status 1.
    Run(String),
    /// A bad file or flag: status 2.
    Input(String),
    /// Whoever read the output has seen enough, as `head` does: status 0, and no message.
    ClosedPipe,
}

impl Failure {
    pub(crate) fn run(cause: impl Display) -> Self {
        Self::Run(cause.to_string())
    }

    pub(crate) fn input(cause: impl Display) -> Self {
        Self::Input(cause.to_string())
    }

    pub(crate) fn writing(what: impl Display, error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::ClosedPipe,
            _ => Self::Input(format!("cannot write {what}: {error}")),
        }
    }
}

impl From<ReplayError> for Failure {
    /// A journal's closed pipe is a failure: the replay stopped early, so it proved nothing.
    fn from(error: ReplayError) -> Self {
        if matches!(error, ReplayError::Journal(_)) { Self::input(error) } else { Self::run(error) }
    }
}

impl From<StorageError> for Failure {
    fn from(error: StorageError) -> Self {
        Self::run(error)
    }
}

impl From<restow::Error> for Failure {
    fn from(error: restow::Error) -> Self {
        Self::run(error)
    }
}
