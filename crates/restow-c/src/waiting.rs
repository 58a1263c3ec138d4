//! The calls that may wait for the device. They take the device's lock to try, and let it go to wait, so
//! other threads go on allocating and freeing meanwhile.

use std::time::{Duration, Instant};

use restow::Bytes;
use restow_pager::{Contents, Stay, Tag};

use crate::device::{Device, Side, key_of};
use crate::failure::{Failure, Result, Status, say};
use crate::heap::ALIGNMENT;
use crate::paging::books;
use crate::paging::paged::{self, Paged};
use crate::stream_name::StreamName;
use crate::{devices, journal};

/// A request waits for the frees before it, and then up to twice more for those that other threads made
/// meanwhile. Without a bound, a busy thread could keep a hopeless request waiting for ever.
const MOST_ROUNDS: usize = 3;
/// A weight waits this long for pieces of its own, and then takes any. PyTorch's allocator might not wait
/// at all, so the work ahead may be a kernel that is waiting for this very thread.
const LONGEST_WAIT_FOR_BETTER_PIECES: Duration = Duration::from_secs(3);
/// Another library whose request has failed is given at least this much more than it asked for.
const ROOM_FOR_OTHERS: u64 = 32 << 20;

/// Returns the new allocation's address.
///
/// # Safety
/// If a capture may be under way, the stream exists.
#[inline]
pub(crate) unsafe fn allocate(stream: StreamName, size: u64) -> Result<u64> {
    // SAFETY: the caller vouches for the stream.
    let attempt =
        |it: &mut Device, side, is_snug| unsafe { it.allocate(side, stream, size, is_snug) };
    let placed = attempt(&mut *devices::open(stream.device)?, Side::Device, true);
    match placed.and_then(|address| with_memory(stream, address)) {
        Err(failure) if is_full(&failure) => allocate_when_full(stream, size, attempt),
        placed => placed,
    }
}

fn is_full(failure: &Failure) -> bool {
    failure.status == Status::OutOfMemory
}

/// Waits until a new allocation has memory behind it, if the device is paged. A failure frees it again.
#[inline]
fn with_memory(stream: StreamName, address: u64) -> Result<u64> {
    let index = stream.device;
    match paged::of(index).map_or(Ok(()), |paged| paged.make_resident(address)) {
        Ok(()) => Ok(address),
        Err(failure) => {
            let key = key_of(stream, address);
            devices::open(index)?.free(key).transpose().and(Err(failure))
        }
    }
}

#[cold]
fn allocate_when_full(
    stream: StreamName,
    size: u64,
    attempt: impl Fn(&mut Device, Side, bool) -> Result<u64>,
) -> Result<u64> {
    let index = stream.device;
    devices::open(index)?.statistics().retries += 1;
    match allocate_snugly(index, size, |device| attempt(device, Side::Device, true)) {
        Err(failure) if is_full(&failure) => {}
        placed => return placed.and_then(|address| with_memory(stream, address)),
    }
    let attempt = |device: &mut Device, side| attempt(device, side, false);
    let on_device = || {
        allocate_patiently(index, Side::Device, size, attempt)
            .and_then(|it| with_memory(stream, it))
    };
    let was_paged = devices::open(index)?.paging.paged().is_some();
    let mut placed = on_device();
    // Paging is no help to a request that is larger than the device.
    if placed.as_ref().is_err_and(is_full)
        && size <= devices::open(index)?.room()
        && !was_paged
        && start_paging(index)?.is_some()
    {
        placed = on_device();
    }
    match placed {
        Err(full) if is_full(&full) && devices::open(index)?.paging.cap > 0 => {
            allocate_on_host(index, size, attempt, &full.message)
        }
        placed => placed,
    }
}

/// Tries a [snug](restow::Request::snug) request again as the work on freed memory finishes.
fn allocate_snugly(
    index: usize,
    size: u64,
    attempt: impl Fn(&mut Device) -> Result<u64>,
) -> Result<u64> {
    let mut device = devices::open(index)?;
    if !device.can_grow_by(size)? {
        device.give_up_last_frees();
    }
    let (fence, start) = (device.fence_all_frees()?, Instant::now());
    drop(device);
    until_fence(index, fence, |device| {
        if start.elapsed() > LONGEST_WAIT_FOR_BETTER_PIECES {
            device.fences.give_up(fence);
        }
        let placed = attempt(device);
        let may_fit =
            placed.as_ref().is_err_and(is_full) && device.budget_allows(Side::Device, size);
        (placed, may_fit)
    })
}

/// Places a request in host memory for good. `why` says why the device has no room for it.
fn allocate_on_host(
    index: usize,
    size: u64,
    attempt: impl Fn(&mut Device, Side) -> Result<u64>,
    why: &str,
) -> Result<u64> {
    let placed = allocate_patiently(index, Side::Host, size, attempt);
    free_pinned_pages(index)?;
    let mut device = devices::open(index)?;
    let (used, cap) = (device.statistics().overflow_bytes.now, device.paging.cap);
    let remedy = match device.paging.may_page() {
        true => "Tensors that each fit the device would be paged, which is far faster",
        false => "Paging is far faster, and needs x86-64 Linux and a driver for CUDA 12.4",
    };
    drop(device);
    match &placed {
        Err(failure) if is_full(failure) => {
            let cap = Bytes(cap);
            return Err(failure
                .status
                .because(format_args!("{why}; the overflow of {cap} has no room for it")));
        }
        Ok(_) if used == size.next_multiple_of(ALIGNMENT) => say(format_args!(
            "warning: device {index} is full, so some allocations now lie in host memory, which is slow ({why}). {remedy}."
        )),
        _ => {}
    }
    placed
}

/// The device's pager, once it evicts to meet a limit. `None` if overflow is not allowed.
fn start_paging(index: usize) -> Result<Option<&'static Paged>> {
    let mut device = devices::open(index)?;
    if device.paging.may_start() {
        device.pager()?;
        drop(device);
        books::tell_of_pressure();
        restow_watch::report_work(true);
        for_all_work(index)?;
        device = devices::open(index)?;
        device.start_paging()?;
    }
    Ok(device.paging.paged())
}

/// Evicts the allocations with a tag, or all of them, and gives their memory back to the driver.
pub(crate) fn sleep(index: usize, tag: Option<Tag>, contents: Contents) -> Result {
    trim(index)?;
    start_paging(index)?;
    let paged = devices::open(index)?.pager()?;
    let frees = paged.pager.frees();
    for_all_work(index)?;
    paged.sleep(tag, contents, frees)
}

pub(crate) fn wake(index: usize, tag: Option<Tag>) -> Result {
    let Some(paged) = paged::of(index) else { return Ok(()) };
    match paged.wake(tag) {
        Err(failure) if is_full(&failure) => trim(index).and_then(|()| paged.wake(tag)),
        woken => woken,
    }
}

pub(crate) fn release_host_copies(index: usize) -> Result {
    let Some(paged) = paged::of(index) else { return Ok(()) };
    devices::open(index)?.give_up_last_frees();
    paged.pager.drop_host_copies();
    paged.trim()?;
    free_pinned_pages(index)
}

/// Gives memory back to the driver for a request of another library's. True if any went back.
pub(crate) fn make_room_for_others(index: usize, bytes: Option<u64>) -> Result<bool> {
    let held = || Ok::<_, Failure>(devices::open(index)?.statistics().reserved_bytes.now);
    let (before, bytes) = (held()?, bytes.unwrap_or(0).saturating_add(ROOM_FOR_OTHERS));
    trim(index)?;
    let cuda = devices::open(index)?.cuda.clone();
    let lacking = bytes.saturating_sub(cuda.free_bytes()?).max(ROOM_FOR_OTHERS);
    if held()? < before || lacking > before {
        return Ok(held()? < before);
    }
    Ok(start_paging(index)?.is_some_and(|paged| paged.give_back(lacking)) || held()? < before)
}

/// Tries a request again each time that freed memory becomes idle.
fn allocate_patiently(
    index: usize,
    side: Side,
    size: u64,
    attempt: impl Fn(&mut Device, Side) -> Result<u64>,
) -> Result<u64> {
    let round = || {
        until_fence(index, claim_all_frees(index)?, |device| {
            let placed = attempt(device, side);
            let may_fit = placed.as_ref().is_err_and(is_full) && device.budget_allows(side, size);
            (placed, may_fit)
        })
    };
    let mut placed = attempt(&mut *devices::open(index)?, side);
    for _ in 0..MOST_ROUNDS {
        if placed.as_ref().is_err_and(is_full) {
            placed = round();
        }
    }
    placed
}

/// Returns the fence after which all that has been freed is idle, last frees too.
fn claim_all_frees(index: usize) -> Result<u64> {
    let mut device = devices::open(index)?;
    device.give_up_last_frees();
    device.fence_all_frees()
}

/// Returns to the driver all that holds no allocation. It waits only while such memory has work on it.
pub(crate) fn trim(index: usize) -> Result {
    until_fence(index, claim_all_frees(index)?, |device| match device.trim() {
        Ok(is_complete) => (Ok(()), !is_complete),
        Err(failure) => (Err(failure), false),
    })?;
    paged::of(index).map_or(Ok(()), Paged::trim)?;
    free_pinned_pages(index)
}

pub(crate) fn set_budget(index: usize, bytes: u64) -> Result {
    let is_over_budget = || Ok::<_, Failure>(devices::open(index)?.is_over_budget(Side::Device));
    let paged = || Ok::<_, Failure>(devices::open(index)?.paging.paged());
    devices::open(index)?.give_up_last_frees();
    devices::open(index)?.set_budget(bytes)?;
    devices::open(index)?.prepare_to_page()?;
    if paged()?.is_none() && is_over_budget()? {
        trim(index)?;
        if is_over_budget()? {
            start_paging(index)?;
        }
    }
    paged()?.map_or(Ok(()), |paged| paged.set_budget(bytes))
}

/// Begins a journal in a file, after finishing any other.
pub(crate) fn record(index: usize, path: &str) -> Result {
    devices::open(index)?.record(Some(path))?;
    show_launches_to_the_journal(index)
}

/// Has launches watched as they are under paging, if a journal is kept and overflow is allowed.
fn show_launches_to_the_journal(index: usize) -> Result {
    let device = devices::open(index)?;
    if device.journal.is_kept() && (device.paging.may_start() || device.paging.paged().is_some()) {
        drop(device);
        journal::want_launches();
        books::tell_of_pressure();
        restow_watch::report_work(true);
    }
    Ok(())
}

/// `is_watched` says whether the driver's launches can be seen, which paging needs.
pub(crate) fn set_overflow(index: usize, bytes: u64, is_watched: bool) -> Result {
    let mut device = devices::open(index)?;
    device.set_overflow(bytes, is_watched)?;
    let (must_start, is_over_budget) =
        (device.paging.must_start(), device.is_over_budget(Side::Host));
    drop(device);
    show_launches_to_the_journal(index)?;
    if must_start {
        start_paging(index)?;
    }
    if is_over_budget { trim(index) } else { Ok(()) }
}

/// Keeps the allocation that an address lies in on the device, and brings it there. It does nothing if one
/// of the addresses `unless` lies in the allocation too.
pub(crate) fn keep(address: u64, stay: Stay, unless: &[u64]) -> Result {
    let pointer = std::ptr::without_provenance_mut(address as usize);
    let kept = devices::with_owner(pointer, |device, address| {
        let (addresses, _) = device.around(address)?;
        let is_kept = !unless.iter().any(|word| addresses.contains(word));
        Some(is_kept.then(|| {
            device.paging.keep(addresses.start, stay);
            (device.index, addresses.start)
        }))
    })?;
    let Some((index, start)) = kept else { return Ok(()) };
    paged::of(index).map_or(Ok(()), |paged| paged.make_resident(start))
}

/// Waits for all the work that has been launched so far.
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
