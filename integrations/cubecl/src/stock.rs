//! The stock runtime beneath restow's server.
//!
//! Both servers are registered for the same device, and so run on one thread. A call from there to
//! the stock server is an ordinary call. All work goes down one stock stream, in order.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cubecl_common::device_handle::{CallResultExt, DeviceHandle};
use cubecl_environment::future::block_on;
use cubecl_environment::stream::StreamId;
use cubecl_runtime::client::Client;
use cubecl_runtime::memory_management::MemoryAllocationMode;
use cubecl_runtime::server::{BufferBinding, Handle, IoError, Server, ServerError};
use restow::storage::StorageError;

use crate::link::{Claim, Link};

/// No device has this many bytes.
pub(crate) const IMPOSSIBLE_SIZE: u64 = 1 << 62;

#[derive(Clone)]
pub(crate) struct Stock {
    /// For launching restow's own kernels.
    pub(crate) client: Client,
    /// Between its memory and the host's.
    pub(crate) link: Arc<dyn Link>,
    server: DeviceHandle<dyn Server>,
    stream: StreamId,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    /// Whether pages were dropped that the stock runtime has yet to notice.
    has_dropped_pages: AtomicBool,
    /// Whether pages went back that the driver may still hold for unfinished work.
    has_returned_pages: AtomicBool,
    has_copied_to_host: AtomicBool,
}

impl Stock {
    pub(crate) fn new<S: Server>(
        mut client: Client,
        server: DeviceHandle<S>,
        link: Arc<dyn Link>,
    ) -> Self {
        let stream = StreamId::allocate();
        // SAFETY: the stream is new, and this client launches only on the server's thread.
        unsafe { client.set_stream(stream) };
        let server = server.seen_as::<dyn Server>(|it| it.downcast_mut::<S>().expect("it is an S"));
        Self { client, link, server, stream, shared: Arc::default() }
    }

    pub(crate) fn call<T: Send>(
        &self,
        call: impl FnOnce(&mut dyn Server, StreamId) -> T + Send,
    ) -> T {
        let stream = self.stream;
        self.server.submit_blocking(move |server| call(server, stream)).unwrap_or_resume()
    }

    /// Tells the link of the work that is handed over next.
    pub(crate) fn claim<'a>(&self, claims: impl IntoIterator<Item = Claim<'a>>) {
        self.link.claim(self, &mut claims.into_iter());
    }

    /// Whether failed work has left any of these bytes wrong. It does not wait for the device.
    pub(crate) fn check(&self, places: Vec<BufferBinding>) -> Result<(), ServerError> {
        self.call(|server, stream| server.check(places, stream))
    }

    /// Blocks until the device has run all that it was handed.
    pub(crate) fn finish(&self) -> Result<(), ServerError> {
        block_on(self.call(|server, stream| server.sync(Vec::new(), stream)))
    }

    /// The same, and until the link has carried all that it was handed.
    pub(crate) fn drain(&self) -> Result<(), StorageError> {
        self.link.finish().and(self.finish().map_err(storage_error))
    }

    /// Asks for memory. The binding of an allocation that failed carries its error.
    pub(crate) fn allocate(&self, size: u64) -> (BufferBinding, Result<(), ServerError>) {
        let handle = Handle::new(self.client.service_id(), self.stream, size);
        let memory = handle.memory.clone();
        let outcome = self.call(|server, stream| server.initialize_memory(memory, size, stream));
        (handle.binding(), outcome)
    }

    /// Memory with a driver allocation of its own.
    pub(crate) fn allocate_page(&self, size: u64) -> Result<BufferBinding, ServerError> {
        self.wait_for_dropped_pages()?;
        self.allocate_dedicated(size, |make| self.link.making_page(make))
    }

    /// Call before growing. The driver would otherwise hold the old pages too, past the budget.
    pub(crate) fn wait_for_dropped_pages(&self) -> Result<(), ServerError> {
        self.return_dropped_pages();
        if self.shared.has_returned_pages.swap(false, Relaxed) { self.finish() } else { Ok(()) }
    }

    /// `around` is called on the stock runtime's thread, and runs the allocation.
    pub(crate) fn allocate_dedicated(
        &self,
        size: u64,
        around: impl FnOnce(&mut dyn FnMut()) + Send,
    ) -> Result<BufferBinding, ServerError> {
        let page = Handle::new(self.client.service_id(), self.stream, size);
        let mut outcome = Ok(());
        self.call(|server, stream| {
            server.allocation_mode(MemoryAllocationMode::Dedicated, stream);
            around(&mut || {
                outcome = server.initialize_memory(page.memory.clone(), size, stream);
            });
            server.allocation_mode(MemoryAllocationMode::Auto, stream);
        });
        outcome.map(|()| page.binding())
    }

    pub(crate) fn note_copy_to_host(&self) {
        self.shared.has_copied_to_host.store(true, Relaxed);
    }

    pub(crate) fn has_copied_to_host(&self) -> bool {
        self.shared.has_copied_to_host.load(Relaxed)
    }

    pub(crate) fn note_dropped_page(&self) {
        self.shared.has_dropped_pages.store(true, Relaxed);
    }

    /// Makes the stock runtime notice the pages that were dropped, which it does whenever it allocates.
    /// A cleanup would too, but also frees the hundreds of uniforms that it keeps for launches.
    pub(crate) fn return_dropped_pages(&self) {
        let Shared { has_dropped_pages, has_returned_pages, .. } = &*self.shared;
        if has_dropped_pages.swap(false, Relaxed) {
            // It looks first, so a refusal of the byte does no harm.
            _ = self.allocate_dedicated(1, |make| self.link.making_page(make));
            has_returned_pages.store(true, Relaxed);
        }
    }

    /// Returns all that the stock runtime holds idle. It refuses only while it records a graph.
    pub(crate) fn clean(&self) {
        self.return_dropped_pages();
        _ = self.call(|server, stream| server.memory_cleanup(stream));
    }
}

/// Some bytes of a binding, counted from its own start.
pub(crate) fn slice(binding: &BufferBinding, bytes: Range<u64>) -> BufferBinding {
    let start = binding.range().start;
    BufferBinding {
        offset_start: Some(start + bytes.start),
        offset_end: Some(binding.size - start - bytes.end),
        ..binding.clone()
    }
}

pub(crate) fn storage_error(error: ServerError) -> StorageError {
    match error {
        _ if error.is_device_poisoned() => StorageError::DeviceLost,
        // No page is over the runtime's limit, so one that is called too big found no room.
        ServerError::Io(IoError::OutOfMemory { .. } | IoError::BufferTooBig { .. }) => {
            StorageError::OutOfMemory
        }
        other => StorageError::Driver(other.to_string()),
    }
}
