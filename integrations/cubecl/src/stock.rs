//! The stock runtime beneath restow's server: its server, the order of its work, and its pages.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cubecl_runtime::server::{BufferBinding, ServerError};

use crate::order::{Clock, Order, Queues, Source};
use crate::stock_server::StockServer;

/// Runs the closure in which the stock runtime allocates one page, on that runtime's thread.
pub(crate) type MakingPage = Arc<dyn Fn(&mut dyn FnMut()) + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Stock {
    server: StockServer,
    pub(crate) order: Arc<Order>,
    making_page: MakingPage,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    /// Whether pages were dropped that the stock runtime has yet to notice.
    has_dropped_pages: AtomicBool,
    /// Whether pages went back that the driver may still hold for unfinished work.
    has_returned_pages: AtomicBool,
}

impl Deref for Stock {
    type Target = StockServer;

    fn deref(&self) -> &StockServer {
        &self.server
    }
}

impl Stock {
    pub(crate) fn new(
        server: StockServer,
        queues: Option<Box<dyn Queues>>,
        making_page: MakingPage,
    ) -> Self {
        Self { server, order: Arc::new(Order::new(queues)), making_page, shared: Arc::default() }
    }

    pub(crate) fn clock(&self, source: Source) -> Clock {
        let Self { server, order, .. } = self.clone();
        Clock::new(&self.order, source, move |timeout| order.drain(&server, timeout))
    }

    /// Memory with a driver allocation of its own.
    pub(crate) fn allocate_page(&self, size: u64) -> Result<BufferBinding, ServerError> {
        self.wait_for_dropped_pages()?;
        self.allocate_dedicated(size, &*self.making_page)
    }

    /// Call before growing. The driver would otherwise hold the old pages too, past the budget.
    pub(crate) fn wait_for_dropped_pages(&self) -> Result<(), ServerError> {
        self.return_dropped_pages();
        if self.shared.has_returned_pages.swap(false, Relaxed) { self.finish() } else { Ok(()) }
    }

    pub(crate) fn note_dropped_page(&self) {
        self.shared.has_dropped_pages.store(true, Relaxed);
    }

    /// Makes the stock runtime notice the pages that were dropped, which it does whenever it allocates.
    /// A cleanup would too, but also frees the hundreds of uniforms that it keeps for launches.
    pub(crate) fn return_dropped_pages(&self) {
        let Shared { has_dropped_pages, has_returned_pages, .. } = &*self.shared;
        if has_dropped_pages.load(Relaxed) {
            has_dropped_pages.store(false, Relaxed);
            // It looks first, so a refusal of the byte does no harm.
            _ = self.allocate_dedicated(1, &*self.making_page);
            has_returned_pages.store(true, Relaxed);
        }
    }

    /// Returns all that the stock runtime holds idle. It refuses only while it records a graph.
    pub(crate) fn clean(&self) {
        self.return_dropped_pages();
        _ = self.call(|server, stream| server.memory_cleanup(stream));
    }
}
