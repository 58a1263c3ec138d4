//! The process's devices, each behind a lock of its own. None is ever closed: the driver may be gone
//! by the time that a process runs its destructors.
//!
//! In the [child of a fork](forks), the parent's devices count as not open.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, OnceLock};

use crate::device::Device;
use crate::failure::{Result, Status};
use crate::forks;
use crate::stream_name::MOST_DEVICES;

static DEVICES: [OnceLock<Mutex<Device>>; MOST_DEVICES] = [const { OnceLock::new() }; MOST_DEVICES];

thread_local! {
    /// The device that last had a pointer of this thread's, which is asked first about the next.
    static LAST_OWNER: Cell<usize> = const { Cell::new(0) };
}

type Locked = MutexGuard<'static, Device>;

#[inline]
pub(crate) fn index(device: c_int) -> Result<usize> {
    let index = usize::try_from(device).ok().filter(|&index| index < MOST_DEVICES);
    index.ok_or_else(|| Status::Invalid.because(format_args!("there is no CUDA device {device}")))
}

#[inline]
fn opened(index: usize) -> Option<&'static Mutex<Device>> {
    DEVICES[index].get().filter(|_| !forks::is_child())
}

#[inline]
fn lock(device: &'static Mutex<Device>) -> Result<Locked> {
    device
        .lock()
        .map_err(|_| Status::Internal.because("an internal check failed in an earlier call"))
}

/// A device, which is opened if need be.
#[inline(always)]
pub(crate) fn open(index: usize) -> Result<Locked> {
    lock(opened(index).map_or_else(|| open_first(index), Ok)?)
}

#[cold]
fn open_first(index: usize) -> Result<&'static Mutex<Device>> {
    if forks::is_child() {
        return Err(Status::Unsupported.because(
            "CUDA cannot be used after a fork of a process that has used it: start a new program instead",
        ));
    }
    forks::watch();
    // A new device holds no memory, so the loser of a race is simply dropped.
    let new = Device::open(index)?;
    Ok(DEVICES[index].get_or_init(|| Mutex::new(new)))
}

pub(crate) fn if_open(index: usize) -> Result<Option<Locked>> {
    opened(index).map(lock).transpose()
}

#[inline]
pub(crate) fn is_open(index: usize) -> bool {
    opened(index).is_some()
}

pub(crate) fn all_open() -> impl Iterator<Item = Result<Locked>> {
    (0..MOST_DEVICES).filter_map(opened).map(lock)
}

/// Offers a pointer's address to each device, until one knows it.
#[inline]
pub(crate) fn with_owner<R>(
    pointer: *mut c_void,
    mut call: impl FnMut(&mut Device, u64) -> Option<R>,
) -> Result<R> {
    let first = LAST_OWNER.get();
    for index in (first..MOST_DEVICES).chain(0..first) {
        if let Some(device) = opened(index)
            && let Some(answer) = call(&mut *lock(device)?, pointer.addr() as u64)
        {
            if index != first {
                LAST_OWNER.set(index);
            }
            return Ok(answer);
        }
    }
    Err(Status::BadPointer
        .because(format_args!("{pointer:p} is not the start of a live allocation")))
}
