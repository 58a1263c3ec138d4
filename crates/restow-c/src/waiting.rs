//! The calls that may wait for the device. They take the device's lock to try, and let it go to wait, so
//! other threads go on allocating and freeing meanwhile.

use std::io::Write;

use restow::Bytes;

use crate::device::{Device, Side};
use crate::devices;
use crate::failure::{Failure, Result, Status};
use crate::heap::ALIGNMENT;
use crate::stream_name::StreamName;

/// A request waits for the frees before it, and then up to twice more for those that other threads made
/// meanwhile. Without a bound, a busy thread could keep a hopeless request waiting for ever.
const MOST_ROUNDS: usize = 3;

/// Returns the new allocation's address.
///
/// # Safety
/// If a capture may be under way, the stream exists.
#[inline]
pub(crate) unsafe fn allocate(stream: StreamName, size: u64) -> Result<u64> {
    // SAFETY: the caller vouches for the stream.
    let attempt = |device: &mut Device, side| unsafe { device.allocate(side, stream, size) };
    let placed = attempt(&mut *devices::open(stream.device)?, Side::Device);
    match placed {
        Err(failure) if is_full(&failure) => allocate_when_full(stream.device, size, attempt),
        placed => placed,
    }
}

fn is_full(failure: &Failure) -> bool {
    failure.status == Status::OutOfMemory
}

#[cold]
fn allocate_when_full(
    index: usize,
    size: u64,
    attempt: impl Fn(&mut Device, Side) -> Result<u64>,
) -> Result<u64> {
    devices::open(index)?.statistics().retries += 1;
    let full = match allocate_patiently(index, Side::Device, size, &attempt) {
        Err(full) if is_full(&full) && devices::open(index)?.overflow_cap() > 0 => full.message,
        placed => return placed,
    };
    let placed = allocate_patiently(index, Side::Host, size, &attempt);
    free_pinned_pages(index)?;
    let mut device = devices::open(index)?;
    let [used, cap] = [device.statistics().overflow_bytes.now, device.overflow_cap()];
    drop(device);
    match placed {
        Err(failure) if is_full(&failure) => Err(failure.status.because(format_args!(
            "{full}; the overflow has {} of its {}",
            Bytes(used),
            Bytes(cap)
        ))),
        Ok(_) if used == size.next_multiple_of(ALIGNMENT) => {
            // A program whose standard error is closed must go on all the same.
            _ = writeln!(
                std::io::stderr(),
                "restow: warning: device {index} is full, so some allocations now lie in host memory, which is slow ({full})",
            );
            placed
        }
        placed => placed,
    }
}

/// Tries a request again each time that freed memory becomes idle.
fn allocate_patiently(
    index: usize,
    side: Side,
    size: u64,
    attempt: impl Fn(&mut Device, Side) -> Result<u64>,
) -> Result<u64> {
    let round = || {
        let fence = devices::open(index)?.fence_all_frees()?;
        until_fence(index, fence, |device| {
            let placed = attempt(device, side);
            let may_fit = placed.as_ref().is_err_and(is_full) && device.budget_allows(side, size);
            (placed, may_fit)
        })
    };
    for _ in 1..MOST_ROUNDS {
        match round() {
            Err(failure) if is_full(&failure) => {}
            placed => return placed,
        }
    }
    round()
}

/// Returns to the driver all that holds no allocation. It waits only while such memory has work on it.
pub(crate) fn trim(index: usize) -> Result {
    let fence = devices::open(index)?.fence_all_frees()?;
    until_fence(index, fence, |device| match device.trim() {
        Ok(is_complete) => (Ok(()), !is_complete),
        Err(failure) => (Err(failure), false),
    })?;
    free_pinned_pages(index)
}

pub(crate) fn set_budget(index: usize, side: Side, bytes: u64) -> Result {
    let holds_too_much = devices::open(index)?.set_budget(side, bytes)?;
    if holds_too_much { trim(index) } else { Ok(()) }
}

/// Waits for all the work that has been launched so far.
#[cfg(target_os = "linux")]
pub(crate) fn for_all_work(index: usize) -> Result {
    let fence = devices::open(index)?.fences.request();
    until_fence(index, fence, |_| (Ok(()), true))
}

/// Calls `attempt` now and as fences pass, until it says that waiting is of no use or `fence` has passed.
/// Returns the last attempt's result.
fn until_fence<T>(
    index: usize,
    fence: u64,
    attempt: impl Fn(&mut Device) -> (Result<T>, bool),
) -> Result<T> {
    let mut device = devices::open(index)?;
    loop {
        let passed = device.catch_up()?;
        let (result, is_worth_waiting) = attempt(&mut device);
        if !is_worth_waiting || passed >= fence {
            return result;
        }
        let wait = device.fences.next_wait()?;
        drop(device);
        let waited = wait.run();
        device = devices::open(index)?;
        device.fences.finish(&wait, waited.is_ok());
        waited?;
    }
}

/// Overflow lies in plain pinned pages where the host has no virtual memory, and freeing those waits.
fn free_pinned_pages(index: usize) -> Result {
    let cuda = devices::open(index)?.cuda.clone();
    cuda.run_postponed_frees();
    Ok(())
}
