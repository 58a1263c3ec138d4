//! Calls to the stock runtime's server.
//!
//! It and restow's are registered for the same device, and so run on one thread. A call from there is an
//! ordinary call. All work goes down one stock stream, in order.

use std::ops::Range;

use cubecl_common::device_handle::{CallResultExt, DeviceHandle};
use cubecl_environment::future::block_on;
use cubecl_environment::stream::StreamId;
use cubecl_runtime::client::Client;
use cubecl_runtime::memory_management::MemoryAllocationMode;
use cubecl_runtime::server::{BufferBinding, Handle, IoError, Server, ServerError};
use restow::storage::StorageError;

/// No device has this many bytes.
pub(crate) const IMPOSSIBLE_SIZE: u64 = 1 << 62;

#[derive(Clone)]
pub(crate) struct StockServer {
    /// For launching restow's own kernels.
    pub(crate) client: Client,
    server: DeviceHandle<dyn Server>,
    stream: StreamId,
}

impl StockServer {
    pub(crate) fn new<S: Server>(mut client: Client, server: DeviceHandle<S>) -> Self {
        let stream = StreamId::allocate();
        // SAFETY: the stream is new, and this client launches only on the server's thread.
        unsafe { client.set_stream(stream) };
        let server = server.seen_as::<dyn Server>(|it| it.downcast_mut::<S>().expect("it is an S"));
        Self { client, server, stream }
    }

    pub(crate) fn call<T: Send>(
        &self,
        call: impl FnOnce(&mut dyn Server, StreamId) -> T + Send,
    ) -> T {
        let stream = self.stream;
        self.server.submit_blocking(move |server| call(server, stream)).unwrap_or_resume()
    }

    /// Whether failed work has left any of these bytes wrong. It does not wait for the device.
    pub(crate) fn check(&self, places: Vec<BufferBinding>) -> Result<(), ServerError> {
        self.call(|server, stream| server.check(places, stream))
    }

    /// Blocks until the device has run all that it was handed.
    pub(crate) fn finish(&self) -> Result<(), ServerError> {
        block_on(self.call(|server, stream| server.sync(Vec::new(), stream)))
    }

    /// Asks for memory. The binding of an allocation that failed carries its error.
    pub(crate) fn allocate(&self, size: u64) -> (BufferBinding, Result<(), ServerError>) {
        let handle = Handle::new(self.client.service_id(), self.stream, size);
        let memory = handle.memory.clone();
        let outcome = self.call(|server, stream| server.initialize_memory(memory, size, stream));
        (handle.binding(), outcome)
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
}

/// Some bytes of a binding, counted from its own start.
pub(crate) fn slice(binding: &BufferBinding, bytes: Range<u64>) -> BufferBinding {
    narrowed(binding.clone(), bytes)
}

/// As [`slice()`], but it takes the binding.
pub(crate) fn narrowed(mut binding: BufferBinding, bytes: Range<u64>) -> BufferBinding {
    let start = binding.offset_start.unwrap_or(0);
    binding.offset_start = Some(start + bytes.start);
    binding.offset_end = Some(binding.size - start - bytes.end);
    binding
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
