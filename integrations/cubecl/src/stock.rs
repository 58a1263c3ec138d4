//! The stock runtime beneath restow's server: its server, its link to the host, and its pages.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cubecl_runtime::server::{BufferBinding, ServerError};
use restow::storage::StorageError;

use crate::link::{Claim, Link};
use crate::stock_server::{StockServer, storage_error};

#[derive(Clone)]
pub(crate) struct Stock {
    server: StockServer,
    /// Between its memory and the host's.
    pub(crate) link: Arc<dyn Link>,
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

impl Deref for Stock {
    type Target = StockServer;

    fn deref(&self) -> &StockServer {
        &self.server
    }
}

impl Stock {
    pub(crate) fn new(server: StockServer, link: Arc<dyn Link>) -> Self {
        Self { server, link, shared: Arc::default() }
    }

    /// Tells the link of the work that is handed over next.
    pub(crate) fn claim<'a>(&self, claims: impl IntoIterator<Item = Claim<'a>>) {
        self.link.claim(self, &mut claims.into_iter());
    }

    /// Blocks until the device and the link have run all that they were handed.
    pub(crate) fn drain(&self) -> Result<(), StorageError> {
        self.link.finish().and(self.finish().map_err(storage_error))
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
