//! The driver's errors.

use std::ffi::{CStr, c_char};

pub(crate) type Status = u32;
pub(crate) type Outcome<T = ()> = Result<T, Status>;

macro_rules! errors {
    ($($name:ident = $code:literal,)+) => {
        $(pub(crate) const $name: Status = $code;)+
        const NAMES: &[(Status, &str)] = &[$(($code, concat!("CUDA_ERROR_", stringify!($name), "\0")),)+];
    };
}

errors! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    LAUNCH_FAILED = 719,
    NOT_SUPPORTED = 801,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_INVALIDATED = 901,
}

pub(crate) fn status(outcome: Outcome) -> Status {
    outcome.err().unwrap_or(0)
}

pub(crate) fn require(holds: bool, error: Status) -> Outcome {
    if holds { Ok(()) } else { Err(error) }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(error: Status, name: &mut *const c_char) -> Status {
    let found = NAMES.iter().find(|(code, _)| *code == error);
    let found = found.and_then(|(_, text)| CStr::from_bytes_with_nul(text.as_bytes()).ok());
    status(found.map(|text| *name = text.as_ptr()).ok_or(INVALID_VALUE))
}
