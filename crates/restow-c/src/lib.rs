#![doc = include_str!("../README.md")]
//!
//! `include/restow.h` describes each function, and its rules are their safety contracts. Where it asks
//! for a pointer to write to, the function takes an optional reference.

mod device;
mod devices;
mod failure;
mod heap;
mod spares;
mod statistics;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use failure::{Result, Status, guarded};
use heap::StreamName;
use statistics::Statistics;

type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

#[inline]
fn given<T>(out: Out<'_, T>) -> Result<&mut MaybeUninit<T>> {
    out.ok_or_else(|| Status::Invalid.because("a pointer to write the answer to is null"))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn restow_allocate(
    device: c_int,
    stream: *mut c_void,
    size: usize,
    pointer: Out<'_, *mut c_void>,
) -> Status {
    guarded(|| {
        let (pointer, mut owner) = (given(pointer)?.write(ptr::null_mut()), devices::open(device)?);
        if size > 0 {
            // SAFETY: the caller vouches for the stream.
            let stream = unsafe { StreamName::new(devices::index(device)?, stream) };
            *pointer =
                ptr::with_exposed_provenance_mut(owner.allocate(stream, size as u64)? as usize);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn restow_free(pointer: *mut c_void) -> Status {
    if pointer.is_null() {
        return Status::Ok;
    }
    guarded(|| devices::with_owner(pointer, |owner, address| owner.free(address))?)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn restow_note_use(
    pointer: *mut c_void,
    device: c_int,
    stream: *mut c_void,
) -> Status {
    guarded(|| {
        // SAFETY: the caller vouches for the stream.
        let stream = unsafe { StreamName::new(devices::index(device)?, stream) };
        devices::with_owner(pointer, |owner, address| owner.note_use(address, stream))?
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn restow_forget_stream(device: c_int, stream: *mut c_void) -> Status {
    guarded(|| {
        // SAFETY: the caller vouches for the stream.
        let stream = unsafe { StreamName::new(devices::index(device)?, stream) };
        devices::all_open().try_for_each(|device| device?.forget_stream(stream))
    })
}

#[unsafe(no_mangle)]
extern "C" fn restow_find(
    pointer: *mut c_void,
    device: Out<'_, c_int>,
    size: Out<'_, usize>,
) -> Status {
    guarded(|| {
        let (index, bytes) = devices::with_owner(pointer, |owner, address| owner.find(address))?;
        given(device)?.write(index as c_int);
        given(size)?.write(bytes as usize);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn restow_trim(device: c_int) -> Status {
    guarded(|| devices::if_open(device)?.map_or(Ok(()), |mut device| device.trim()))
}

#[unsafe(no_mangle)]
extern "C" fn restow_set_budget(device: c_int, bytes: u64) -> Status {
    guarded(|| devices::open(device)?.set_budget(bytes))
}

#[unsafe(no_mangle)]
extern "C" fn restow_set_overflow(device: c_int, bytes: u64) -> Status {
    guarded(|| devices::open(device)?.set_overflow(bytes))
}

#[unsafe(no_mangle)]
extern "C" fn restow_allow_peer(device: c_int, peer: c_int) -> Status {
    guarded(|| devices::open(device)?.allow_peer(devices::index(peer)?))
}

#[unsafe(no_mangle)]
extern "C" fn restow_read_statistics(device: c_int, statistics: Out<'_, Statistics>) -> Status {
    guarded(|| {
        let read = devices::if_open(device)?.map(|mut device| *device.statistics());
        given(statistics)?.write(read.unwrap_or_default());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn restow_reset_peaks(device: c_int) -> Status {
    guarded(|| {
        if let Some(mut device) = devices::if_open(device)? {
            device.statistics().reset_peaks();
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn restow_record(device: c_int, path: *const c_char) -> Status {
    guarded(|| {
        if path.is_null() {
            return devices::if_open(device)?.map_or(Ok(()), |mut device| device.record(None));
        }
        // SAFETY: the caller gives a string.
        let path = unsafe { CStr::from_ptr(path) }.to_str();
        let path = path.map_err(|_| Status::Invalid.because("the journal's path is not UTF-8"))?;
        devices::open(device)?.record(Some(path))
    })
}

#[unsafe(no_mangle)]
extern "C" fn restow_last_error() -> *const c_char {
    failure::last_message()
}
