//! Puts off the frees that would wait for the device, until the device is idle or the caller chooses to wait.
//!
//! `cuMemFree` and `cuMemFreeHost` return only once all of the device's running work has ended,
//! whatever memory that work uses. Another thread is no help, since the driver holds up every other
//! thread's calls meanwhile. Only memory that is not virtual comes here.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use crate::context::{Context, call};
use crate::lock;
use crate::side::Side;

#[derive(Debug)]
pub(crate) struct DeferredFrees {
    context: Arc<Context>,
    addresses: Mutex<Vec<(Side, u64)>>,
    /// Whether the device's user has taken over the choice of when to free.
    is_postponed: AtomicBool,
}

impl DeferredFrees {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        Self { context, addresses: Mutex::default(), is_postponed: AtomicBool::new(false) }
    }

    /// Takes an allocation that nothing uses any more.
    pub(crate) fn push(&self, side: Side, address: u64) {
        lock(&self.addresses).push((side, address));
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.addresses).is_empty()
    }

    pub(crate) fn postpone(&self) {
        self.is_postponed.store(true, Ordering::Relaxed);
    }

    pub(crate) fn run_unless_postponed(&self) {
        if !self.is_postponed.load(Ordering::Relaxed) {
            self.run();
        }
    }

    /// Frees them all, which waits for the device if there are any.
    pub(crate) fn run(&self) {
        let addresses = std::mem::take(&mut *lock(&self.addresses));
        for (side, address) in addresses {
            let pointer = std::ptr::with_exposed_provenance_mut::<c_void>(address as usize);
            // SAFETY: its owner gave the allocation up, and no mapping holds it.
            self.context.give_back(|entered| unsafe {
                match side {
                    Side::Device => call!(entered, cuMemFree_v2(address)),
                    Side::Host => call!(entered, cuMemFreeHost(pointer)),
                }
            });
        }
    }
}

impl Drop for DeferredFrees {
    fn drop(&mut self) {
        self.run();
    }
}
