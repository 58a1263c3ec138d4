//! What restow gets from the graphics API beneath a stock runtime, and what it makes do with otherwise.

use std::sync::Arc;

use restow::storage::host::HostStorage;
use restow::storage::{Limits, StorageError};

use crate::back_end::{BackEnd, SharedBackEnd, Sharing};
use crate::order::Queues;
use crate::stock::MakingPage;
use crate::stock_server::StockServer;

pub(crate) struct Connection {
    pub(crate) back_end: SharedBackEnd,
    /// Present if the back end has copy queues.
    pub(crate) queues: Option<Box<dyn Queues>>,
    pub(crate) making_page: MakingPage,
}

impl Connection {
    /// For any runtime. Host pages are ordinary memory, and there are no arenas and no lanes.
    pub(crate) fn plain(_: &StockServer) -> Result<Self, StorageError> {
        struct Apart;
        impl Sharing<HostStorage> for Apart {}

        let limits = Limits::new(16, 1 << 62);
        let storage = HostStorage::with_limits(limits.clone());
        let back_end = BackEnd { storage, limits, sharing: Box::new(Apart), queues: None };
        Ok(Self {
            back_end: SharedBackEnd::new(back_end),
            queues: None,
            making_page: Arc::new(|make| make()),
        })
    }
}
