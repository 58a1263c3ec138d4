//! The devices, their primary contexts, and each thread's stack of current ones.

use std::cell::RefCell;
use std::ffi::CStr;
use std::mem::ManuallyDrop;

use crate::status::{INVALID_CONTEXT, INVALID_DEVICE, Outcome, Status};

pub(crate) struct Device {
    pub(crate) name: &'static CStr,
    pub(crate) capacity: usize,
    /// The unit of virtual memory, if it has that.
    pub(crate) granularity: Option<usize>,
}

pub(crate) const DEVICES: [Device; 3] = [
    Device { name: c"stand-in", capacity: 2 << 30, granularity: Some(2 << 20) },
    Device { name: c"stand-in without virtual memory", capacity: 2 << 30, granularity: None },
    // Small allocations fill many pages here, so that a short test moves a great deal.
    Device { name: c"stand-in with small pieces", capacity: 1 << 30, granularity: Some(64 << 10) },
];

#[derive(Default)]
pub(crate) struct Context {
    pub(crate) retains: usize,
    /// The error of work that faulted. Every later call gives it, until the process ends.
    pub(crate) sticky: Option<Status>,
}

impl Context {
    pub(crate) fn health(&self) -> Outcome {
        self.sticky.map_or(Ok(()), Err)
    }
}

thread_local! {
    /// It is never dropped, since exit handlers call the driver after their thread's destructors have run.
    static CURRENT: RefCell<ManuallyDrop<Vec<usize>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// The device of this thread's context. A context's handle is that number plus one.
pub(crate) fn current() -> Outcome<usize> {
    CURRENT.with_borrow(|stack| stack.last().copied().ok_or(INVALID_CONTEXT))
}

pub(crate) fn push_current(device: usize) {
    CURRENT.with_borrow_mut(|stack| stack.push(device));
}

pub(crate) fn pop_current() -> Outcome<usize> {
    CURRENT.with_borrow_mut(|stack| stack.pop()).ok_or(INVALID_CONTEXT)
}

pub(crate) fn device(number: i32) -> Outcome<&'static Device> {
    DEVICES.get(number as usize).ok_or(INVALID_DEVICE)
}
