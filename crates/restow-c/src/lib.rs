#![doc = include_str!("../README.md")]
//!
//! `include/restow.h` describes each function, and its rules are their safety contracts. Where it asks
//! for a pointer to write to, the function takes an optional reference.

mod device;
mod devices;
mod failure;
mod fences;
mod forks;
mod heap;
mod held;
mod journal;
mod lanes;
mod last_frees;
mod listing;
mod observer;
mod paging;
mod segments;
#[cfg(target_os = "linux")]
mod sharing;
mod spares;
mod statistics;
mod stream_name;
mod waiting;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use failure::{Result, Status, guarded};
use held::Use;
use listing::ListedRange;
use paging::{books, operations, paged, tags};
use restow_pager::{Contents, Stay, Tag};
use statistics::Statistics;
use stream_name::StreamName;

type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;
type Visitor = unsafe extern "C" fn(context: *mut c_void, range: &ListedRange);

#[inline]
fn given<T>(out: Out<'_, T>) -> Result<&mut MaybeUninit<T>> {
    out.ok_or_else(|| Status::Invalid.because("a pointer to write the answer to is null"))
}

/// # Safety
/// `text` is null or a string.
unsafe fn text<'a>(text: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller vouches for it.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str());
    text.transpose().map_err(|_| Status::Invalid.because("a path or ticket is not UTF-8"))
}

fn pointer_to(address: u64) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// A device, after the hooks are in place.
#[inline(always)]
fn opened(device: c_int) -> Result<usize> {
    let index = devices::index(device)?;
    if !devices::is_open(index) {
        restow_initialize();
        drop(devices::open(index)?);
    }
    Ok(index)
}

#[unsafe(no_mangle)]
extern "C" fn restow_initialize() {
    if !forks::is_child() {
        restow_watch::follow_captures(forget_stream);
    }
}

/// The driver gives a destroyed stream's handle to the next new stream, even while the old stream's work
/// is still running. The new stream must not take over the memory that the old one freed.
fn forget_stream(stream: *mut c_void) {
    stream_name::note_destruction();
    devices::all_open().flatten().for_each(|mut device| device.forget_stream(stream));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn restow_allocate(
    device: c_int,
    stream: *mut c_void,
    size: usize,
    pointer: Out<'_, *mut c_void>,
) -> Status {
    guarded(|| {
        let (pointer, index) = (given(pointer)?.write(ptr::null_mut()), opened(device)?);
        if size > 0 {
            // SAFETY: the caller vouches for the stream.
            *pointer = pointer_to(unsafe {
                waiting::allocate(StreamName::new(index, stream), size as u64)
            }?);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn restow_free(pointer: *mut c_void) -> Status {
    if pointer.is_null() || forks::is_child() {
        return Status::Ok;
    }
    guarded(|| devices::with_owner(pointer, |owner, address| owner.free(address))?)
}

fn note_use(
    pointer: *mut c_void,
    device: c_int,
    stream: *mut c_void,
    stream_lasts: bool,
) -> Status {
    guarded(|| {
        let stream = StreamName::new(devices::index(device)?, stream);
        if !devices::is_open(stream.device) {
            // This refuses a device that does not exist.
            restow_cuda::CudaDevice::open_if_started(stream.device)?;
        }
        devices::with_owner(pointer, |owner, address| {
            owner.note_use(address, Use { stream, stream_lasts })
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn restow_note_use(pointer: *mut c_void, device: c_int, stream: *mut c_void) -> Status {
    note_use(pointer, device, stream, false)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn restow_note_lasting_use(
    pointer: *mut c_void,
    device: c_int,
    stream: *mut c_void,
) -> Status {
    note_use(pointer, device, stream, true)
}

#[unsafe(no_mangle)]
extern "C" fn restow_forget_stream(device: c_int, stream: *mut c_void) -> Status {
    guarded(|| {
        let name = StreamName::new(devices::index(device)?, stream);
        for owner in devices::all_open() {
            if owner?.is_used_by(name) {
                return Err(Status::Invalid.because("the stream has or uses a live allocation"));
            }
        }
        devices::if_open(name.device)?.iter_mut().for_each(|owner| owner.forget_stream(stream));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn restow_find(
    pointer: *mut c_void,
    device: Out<'_, c_int>,
    size: Out<'_, usize>,
) -> Status {
    guarded(|| {
        let (index, bytes) = devices::with_owner(pointer, |owner, address| {
            Some((owner.index, owner.size_of(address)?))
        })?;
        given(device)?.write(index as c_int);
        given(size)?.write(bytes as usize);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn restow_trim(device: c_int) -> Status {
    guarded(|| {
        let index = devices::index(device)?;
        if devices::is_open(index) { waiting::trim(index) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn restow_set_budget(device: c_int, bytes: u64) -> Status {
    guarded(|| waiting::set_budget(opened(device)?, bytes))
}

#[unsafe(no_mangle)]
extern "C" fn restow_set_overflow(device: c_int, bytes: u64) -> Status {
    guarded(|| {
        let index = opened(device)?;
        waiting::set_overflow(index, bytes, bytes > 0 && restow_watch::watch(&observer::Library))
    })
}

#[unsafe(no_mangle)]
extern "C" fn restow_keep(pointer: *mut c_void) -> Status {
    guarded(|| waiting::keep(pointer.addr() as u64, Stay::Always, &[]))
}

#[unsafe(no_mangle)]
extern "C" fn restow_on_pressure(tell: Option<extern "C" fn()>) {
    books::ON_PRESSURE.lock().into_iter().for_each(|mut function| *function = tell);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn restow_begin_operation(operands: *const u64, count: usize) {
    // SAFETY: the caller gives that many addresses.
    let operands = (count > 0).then(|| unsafe { std::slice::from_raw_parts(operands, count) });
    operations::begin(operands.unwrap_or_default());
}

#[unsafe(no_mangle)]
extern "C" fn restow_end_operation() {
    if let Some(operations::Captured { operands, shown }) = operations::end() {
        guarded(|| {
            // Many operands are not restow's, or have been freed since.
            operands.into_iter().for_each(|it| _ = waiting::keep(it, Stay::ForEveryLaunch, &shown));
            Ok(())
        });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn restow_set_tag(tag: *const c_char) {
    if !forks::is_child() {
        // SAFETY: the caller gives a string, or null.
        tags::set((!tag.is_null()).then(|| unsafe { CStr::from_ptr(tag) }));
    }
}

#[unsafe(no_mangle)]
extern "C" fn restow_get_tag() -> *const c_char {
    let tag = tags::current().filter(|_| !forks::is_child());
    tag.map_or(ptr::null(), |tag| tags::name_of(tag).as_ptr())
}

/// Makes a call for one device, or for each with `RESTOW_ALL_DEVICES`. It leaves out those not in use.
///
/// # Safety
/// `tag` is null or a string.
unsafe fn for_tag_on(
    (device, tag): (c_int, *const c_char),
    call: impl Fn(usize, Option<Tag>) -> Result,
) -> Status {
    const ALL_DEVICES: c_int = -1;
    guarded(|| {
        let only = (device != ALL_DEVICES).then(|| devices::index(device)).transpose()?;
        if restow_watch::captures::unless_known(|| ()).is_none() {
            return Err(Status::Invalid.because("a stream is capturing a graph"));
        }
        // SAFETY: the caller vouches for it.
        let tag =
            (!tag.is_null()).then(|| tags::find(unsafe { CStr::from_ptr(tag) })).transpose()?;
        let indexes = only.map_or(0..stream_name::MOST_DEVICES, |index| index..index + 1);
        indexes.filter(|&index| devices::is_open(index)).try_for_each(|index| call(index, tag))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn restow_sleep(device: c_int, tag: *const c_char, discards: bool) -> Status {
    let contents = if discards { Contents::Discard } else { Contents::Keep };
    // SAFETY: the caller gives a string, or null.
    unsafe { for_tag_on((device, tag), |index, tag| waiting::sleep(index, tag, contents)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn restow_wake(device: c_int, tag: *const c_char) -> Status {
    // SAFETY: the caller gives a string, or null.
    unsafe { for_tag_on((device, tag), waiting::wake) }
}

#[unsafe(no_mangle)]
extern "C" fn restow_release_host_copies(device: c_int) -> Status {
    // SAFETY: there is no tag.
    unsafe { for_tag_on((device, ptr::null()), |index, _| waiting::release_host_copies(index)) }
}

#[unsafe(no_mangle)]
extern "C" fn restow_lend(device: c_int, size: usize, pointer: Out<'_, *mut c_void>) -> Status {
    guarded(|| {
        let (pointer, index) = (given(pointer)?.write(ptr::null_mut()), opened(device)?);
        // SAFETY: the name has no stream behind it, so none is asked about.
        let address =
            unsafe { waiting::allocate(StreamName::for_pools(index), size.max(1) as u64) };
        *pointer = pointer_to(address?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn restow_use_loan(pointer: *mut c_void) -> Status {
    // A started pager sees the launch that uses the memory.
    let mut unwatched = paged::all().filter(|paged| !paged.pager.is_started());
    guarded(|| unwatched.try_for_each(|paged| paged.make_resident(pointer as u64)))
}

#[unsafe(no_mangle)]
extern "C" fn restow_take_back(pointer: *mut c_void) -> Status {
    if forks::is_child() {
        return Status::Ok;
    }
    guarded(|| {
        devices::with_owner(pointer, |owner, address| {
            owner.free(device::key_of(StreamName::for_pools(owner.index), address))
        })?
    })
}

#[unsafe(no_mangle)]
extern "C" fn restow_read_paging(device: c_int, figures: Out<'_, paged::Figures>) -> Status {
    guarded(|| {
        let index = devices::index(device)?;
        paged::of(index).into_iter().for_each(paged::Paged::explain_any_fault);
        given(figures)?.write(paging_figures(index)?);
        Ok(())
    })
}

fn paging_figures(index: usize) -> Result<paged::Figures> {
    let Some(paged) = paged::of(index) else { return Ok(paged::Figures::default()) };
    Ok(paged.figures(devices::open(index)?.paging.last_frees()))
}

#[unsafe(no_mangle)]
extern "C" fn restow_allow_peer(device: c_int, peer: c_int) -> Status {
    guarded(|| {
        let (index, peer) = (opened(device)?, devices::index(peer)?);
        devices::open(index)?.allow_peer(peer)?;
        #[cfg(target_os = "linux")]
        sharing::allow_peer(index, peer)?;
        Ok(())
    })
}

#[cfg(target_os = "linux")]
#[unsafe(no_mangle)]
extern "C" fn restow_share(
    pointer: *mut c_void,
    ticket: Out<'_, *const c_char>,
    offset: Out<'_, usize>,
) -> Status {
    use std::cell::RefCell;
    use std::ffi::CString;
    thread_local!(static LAST_TICKET: RefCell<CString> = RefCell::default());
    guarded(|| {
        waiting::keep(pointer.addr() as u64, Stay::Always, &[])?;
        let (text, start) = devices::with_owner(pointer, |owner, it| sharing::share(owner, it))??;
        LAST_TICKET.set(CString::new(text).expect("a ticket is words and numbers"));
        given(ticket)?.write(LAST_TICKET.with_borrow(|text| text.as_ptr()));
        given(offset)?.write(start as usize);
        Ok(())
    })
}

#[cfg(target_os = "linux")]
#[unsafe(no_mangle)]
unsafe extern "C" fn restow_open_shared(
    device: c_int,
    ticket: *const c_char,
    base: Out<'_, *mut c_void>,
) -> Status {
    guarded(|| {
        // SAFETY: the caller gives a string.
        let (base, ticket) = (given(base)?.write(ptr::null_mut()), unsafe { text(ticket) }?);
        *base = pointer_to(sharing::open(opened(device)?, ticket.unwrap_or_default())?);
        Ok(())
    })
}

#[cfg(target_os = "linux")]
#[unsafe(no_mangle)]
extern "C" fn restow_close_shared(base: *mut c_void) -> Status {
    if forks::is_child() { Status::Ok } else { guarded(|| sharing::close(base.addr() as u64)) }
}

#[unsafe(no_mangle)]
extern "C" fn restow_read_statistics(device: c_int, statistics: Out<'_, Statistics>) -> Status {
    guarded(|| {
        let index = devices::index(device)?;
        let read = devices::if_open(index)?.map(|mut device| *device.statistics());
        let paged = paging_figures(index)?;
        given(statistics)?
            .write(read.unwrap_or_default().with_paged_out(paged.host_bytes, paged.spilled_bytes));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn restow_reset_peaks(device: c_int) -> Status {
    guarded(|| {
        if let Some(mut device) = devices::if_open(devices::index(device)?)? {
            device.statistics().reset_peaks();
        }
        Ok(())
    })
}

/// Hands the ranges of a list to the visitor, with no lock held.
///
/// # Safety
/// `visit` may be called with `context`.
unsafe fn visit_list(
    device: c_int,
    visit: Option<Visitor>,
    context: *mut c_void,
    list: impl FnOnce(&mut device::Device) -> Vec<ListedRange>,
) -> Status {
    guarded(|| {
        let visit = visit.ok_or_else(|| Status::Invalid.because("the visitor is null"))?;
        let ranges = devices::if_open(devices::index(device)?)?.map(|mut device| list(&mut device));
        // SAFETY: the caller vouches for the visitor.
        ranges.iter().flatten().for_each(|range| unsafe { visit(context, range) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn restow_list(
    device: c_int,
    visit: Option<Visitor>,
    context: *mut c_void,
) -> Status {
    // SAFETY: the caller vouches for the visitor.
    unsafe { visit_list(device, visit, context, |device| listing::everything(device)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn restow_list_changes(
    device: c_int,
    visit: Option<Visitor>,
    context: *mut c_void,
) -> Status {
    // SAFETY: the caller vouches for the visitor.
    unsafe { visit_list(device, visit, context, listing::changes) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn restow_record(device: c_int, path: *const c_char) -> Status {
    // SAFETY: the caller gives a string, or null.
    guarded(|| match unsafe { text(path) }? {
        None => devices::if_open(devices::index(device)?)?.map_or(Ok(()), |mut it| it.record(None)),
        Some(path) => waiting::record(opened(device)?, path),
    })
}

#[unsafe(no_mangle)]
extern "C" fn restow_last_error() -> *const c_char {
    failure::last_message()
}
