//! Statuses and messages, and the wall that no panic crosses.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use restow::Error;
use restow::storage::StorageError;
use restow_cuda::OpenError;

/// `enum restow_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) enum Status {
    Ok,
    OutOfMemory,
    BadPointer,
    Invalid,
    Unsupported,
    DriverFailed,
    WriteFailed,
    Internal,
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) status: Status,
    pub(crate) message: String,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

impl Status {
    pub(crate) fn because(self, message: impl Display) -> Failure {
        Failure { status: self, message: message.to_string() }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Full(_) | Error::BufferTooBig { .. } => Status::OutOfMemory,
            Error::Storage(StorageError::Unsupported(_)) => Status::Unsupported,
            Error::Storage(StorageError::Invalid(_)) | Error::Invalid(_) => Status::Invalid,
            _ => Status::DriverFailed,
        };
        status.because(error)
    }
}

impl From<StorageError> for Failure {
    fn from(error: StorageError) -> Self {
        Error::from(error).into()
    }
}

impl From<OpenError> for Failure {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::NoDevice { .. } => Status::Invalid.because(error),
            OpenError::Storage(error) => error.into(),
            _ => Status::Unsupported.because(error),
        }
    }
}

/// Writes a line to standard error. A program that has closed that must go on all the same.
pub(crate) fn say(message: impl Display) {
    _ = writeln!(std::io::stderr(), "restow: {message}");
}

thread_local!(static LAST_MESSAGE: RefCell<CString> = RefCell::default());

/// Runs the body of an exported function. The watcher does not see its calls of the driver.
#[inline]
pub(crate) fn guarded(body: impl FnOnce() -> Result) -> Status {
    match catch_unwind(AssertUnwindSafe(|| restow_watch::unwatched(body))) {
        Ok(Ok(())) => Status::Ok,
        Ok(Err(failure)) => keep(failure),
        Err(_) => keep(Status::Internal.because("an internal check failed: see standard error")),
    }
}

#[cold]
fn keep(Failure { status, message }: Failure) -> Status {
    let message = CString::new(format!("restow: {message}")).unwrap_or_default();
    // A thread that is ending has nowhere to keep it.
    _ = LAST_MESSAGE.try_with(|last| last.replace(message));
    status
}

pub(crate) fn last_message() -> *const c_char {
    LAST_MESSAGE.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
