//! Reaches into a runtime that shows neither its streams nor a way to give it memory.
//!
//! These hooks act only on a thread that has asked for them, and pass all other calls on.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::LazyLock;

use super::call::{Call, Handler};
use super::driver::{self, SUCCESS};
use super::patch;
use crate::observer::Status;

thread_local! {
    /// The address and size of the memory that this thread's next allocation of that size gets.
    static OFFER: Cell<Option<(u64, u64)>> = const { Cell::new(None) };
    /// The stream on which this thread last recorded an event.
    static RECORDED_ON: Cell<Option<u64>> = const { Cell::new(None) };
}

static ARE_HOOKED: LazyLock<bool> = LazyLock::new(|| {
    let handlers: [(&str, Handler); 3] = [
        ("cuMemAlloc_v2", Box::new(allocate)),
        ("cuMemAllocAsync", Box::new(allocate)),
        ("cuEventRecord", Box::new(record)),
    ];
    let find = |(name, handler)| Some((driver::address_of(name)?, handler));
    let functions = handlers.into_iter().filter_map(find).collect();
    // SAFETY: these are distinct functions of the driver, and each returns a status.
    unsafe { patch::hook_all(functions) }.is_some()
});

fn allocate(call: &Call) -> Status {
    let Some((address, _)) = OFFER.get().filter(|&(_, size)| size == call.argument(1)) else {
        return call.run();
    };
    OFFER.set(None);
    // SAFETY: the first argument of both functions is where the caller wants the address.
    unsafe { (call.argument(0) as *mut u64).write(address) };
    SUCCESS
}

fn record(call: &Call) -> Status {
    RECORDED_ON.set(Some(call.argument(1)));
    call.run()
}

pub(crate) fn stream_used_by(record_event: impl FnOnce()) -> Option<*mut c_void> {
    ARE_HOOKED.then_some(())?;
    RECORDED_ON.set(None);
    record_event();
    RECORDED_ON.take().map(|stream| stream as *mut c_void)
}

pub(crate) fn lend(address: u64, size: u64, allocate: impl FnOnce()) -> bool {
    /// Withdraws the offer, even if `allocate` panics.
    struct Offer;
    impl Drop for Offer {
        fn drop(&mut self) {
            OFFER.set(None);
        }
    }
    *ARE_HOOKED && {
        OFFER.set(Some((address, size)));
        let _offer = Offer;
        allocate();
        OFFER.get().is_none()
    }
}
