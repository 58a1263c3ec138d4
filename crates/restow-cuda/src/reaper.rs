//! A thread for the frees that wait.
//!
//! `cuMemFree` and `cuMemFreeHost` return only once all of the device's running work has ended,
//! whatever memory that work uses. A release must not wait so, and leaves them to this thread.

use std::ffi::c_void;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use restow_storage::StorageError;

use crate::context::{Context, call};

#[derive(Debug)]
pub(crate) enum Chore {
    /// An address from `cuMemAlloc`, which nothing uses any more.
    FreeDevice(u64),
    /// The same, from `cuMemHostAlloc`.
    FreeHost(u64),
    /// Says that the chores before it are done.
    Report(mpsc::Sender<()>),
}

#[derive(Debug)]
pub(crate) struct Reaper(Option<(mpsc::Sender<Chore>, JoinHandle<()>)>);

impl Reaper {
    pub(crate) fn new(context: Arc<Context>) -> Result<Self, StorageError> {
        let (sender, chores) = mpsc::channel();
        let work = move || chores.into_iter().for_each(|chore| run(&context, chore));
        match std::thread::Builder::new().name("restow-cuda".into()).spawn(work) {
            Ok(thread) => Ok(Self(Some((sender, thread)))),
            Err(error) => Err(StorageError::Driver(format!("cannot start a thread: {error}"))),
        }
    }

    pub(crate) fn send(&self, chore: Chore) {
        if let Some((sender, _)) = &self.0 {
            // The thread outlives the sender, so this succeeds.
            _ = sender.send(chore);
        }
    }

    /// Waits for the frees sent so far, or until `timeout` has passed.
    pub(crate) fn catch_up(&self, timeout: Duration) {
        let (done, report) = mpsc::channel();
        self.send(Chore::Report(done));
        _ = report.recv_timeout(timeout);
    }
}

fn run(context: &Context, chore: Chore) {
    match chore {
        Chore::FreeDevice(address) => {
            // SAFETY: the sender gave the allocation up.
            context.give_back(|entered| unsafe { call!(entered, cuMemFree_v2(address)) });
        }
        Chore::FreeHost(address) => {
            let pointer = std::ptr::with_exposed_provenance_mut::<c_void>(address as usize);
            // SAFETY: the sender gave the allocation up, and no mapping holds it.
            context.give_back(|entered| unsafe { call!(entered, cuMemFreeHost(pointer)) });
        }
        Chore::Report(done) => _ = done.send(()),
    }
}

impl Drop for Reaper {
    /// A borrowed context may be destroyed as soon as the device is gone, so the thread ends first.
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            _ = thread.join();
        }
    }
}
