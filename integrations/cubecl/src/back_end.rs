//! The back end beneath [`Pages`](crate::Pages): one of restow's own, with its types hidden.
//!
//! It makes the host pages and the arenas, and runs the copies on the lanes. The stock runtime makes the
//! other device pages, which the back end adopts so that its copies can name them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cubecl_runtime::server::BufferBinding;
use restow::storage::packing::{PackJob, PackSubmission};
use restow::storage::{
    CopyList, CopyQueue, Limits, Page, PageId, PageRequest, Storage, StorageError, StorageRange,
    Wait,
};

use crate::mapped::{Mapped, MappedMut};
use crate::order::{After, Lane};
use crate::stock::Stock;
use crate::stock_server::storage_error;

type Result<T = ()> = std::result::Result<T, StorageError>;

/// How memory passes between the stock runtime and a back end's storage. By default it cannot.
pub(crate) trait Sharing<S: Storage>: Send {
    /// Has the stock runtime make a page, and `storage` adopt it.
    fn allocate(
        &self,
        stock: &Stock,
        _: &mut S,
        size: u64,
    ) -> Result<(BufferBinding, Option<PageId>)> {
        Ok((stock.allocate_page(size).map_err(storage_error)?, None))
    }

    /// Makes the stock runtime take an arena for an allocation of its own, which it must never free.
    fn lend(&self, _: &Stock, _arena: S::Buffer, _size: u64) -> Result<BufferBinding> {
        Err(StorageError::Unsupported("an arena on this runtime and device"))
    }
}

/// A back end's copy queues.
pub(crate) struct CopyQueues<S: Storage> {
    /// By [`Lane`].
    pub(crate) lanes: [Box<dyn CopyQueue<S> + Send>; 2],
    /// One whose work runs in order with the stock runtime's, if there can be one.
    pub(crate) in_order: Option<Box<dyn CopyQueue<S> + Send>>,
    /// From this many moves on, a submission there is cheaper than a kernel of the stock runtime's for each.
    pub(crate) least_moves: usize,
    /// The timeline that the stock queue signals.
    pub(crate) signals: S::Timeline,
}

pub(crate) struct BackEnd<S: Storage> {
    pub(crate) storage: S,
    /// The storage's limits, as far as they hold for the stock runtime's pages.
    pub(crate) limits: Limits,
    pub(crate) sharing: Box<dyn Sharing<S>>,
    pub(crate) queues: Option<CopyQueues<S>>,
}

/// A [`BackEnd`] of any storage. Methods with no words of their own are those of [`Storage`].
pub(crate) trait AnyBackEnd: Send {
    fn limits(&self) -> &Limits;

    fn headroom(&self) -> Option<u64>;

    fn set_timeout(&mut self, timeout: Duration);

    fn allocate_on_host(&mut self, request: &PageRequest) -> Result<Page>;

    /// A page of the stock runtime's, and its name here if it could be adopted.
    fn allocate_on_device(
        &mut self,
        stock: &Stock,
        size: u64,
    ) -> Result<(BufferBinding, Option<PageId>)>;

    fn release(&mut self, page: PageId);

    fn has(&self, page: PageId) -> bool;

    fn map(&mut self, range: StorageRange) -> Result<Mapped>;

    fn map_mut(&mut self, range: StorageRange) -> Result<MappedMut>;

    /// An arena that is lent to the stock runtime, and so must never be released.
    fn create_arena(&mut self, stock: &Stock) -> Result<(BufferBinding, PageId)>;

    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result;

    fn shrink(&mut self, arena: PageId, size: u64) -> Result;

    /// Submits copies to a lane, and returns their value.
    fn cross(&mut self, lane: Lane, list: &CopyList, after: After) -> Result<u64>;

    /// Whether it has [`run_moves`](Self::run_moves), and that pays for this many.
    fn wants_moves(&self, count: usize) -> bool;

    /// Puts copies between device pages on the stock runtime's queue.
    fn run_moves(&mut self, list: &CopyList) -> Result;

    /// Whether it has [`run_packing`](Self::run_packing), as [`CopyQueue::start_packing`] says.
    fn start_packing(&mut self) -> Result<bool>;

    /// Puts packing jobs on the stock runtime's queue.
    fn run_packing(&mut self, jobs: &[PackJob]) -> Result<PackSubmission>;
}

/// The storage and its copy queues all reach the back end. Only the device's own thread takes the lock.
#[derive(Clone)]
pub(crate) struct SharedBackEnd(Arc<Mutex<dyn AnyBackEnd>>);

impl SharedBackEnd {
    pub(crate) fn new(back_end: impl AnyBackEnd + 'static) -> Self {
        Self(Arc::new(Mutex::new(back_end)))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, dyn AnyBackEnd + 'static> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

const NO_QUEUE: StorageError = StorageError::Unsupported("a copy queue on this runtime");

impl<S: Storage<Mapping: Send + Sync, MappingMut: Send + Sync>> AnyBackEnd for BackEnd<S> {
    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn headroom(&self) -> Option<u64> {
        self.storage.headroom()
    }

    fn set_timeout(&mut self, timeout: Duration) {
        self.storage.set_timeout(timeout);
    }

    fn allocate_on_host(&mut self, request: &PageRequest) -> Result<Page> {
        self.storage.allocate(request)
    }

    fn allocate_on_device(
        &mut self,
        stock: &Stock,
        size: u64,
    ) -> Result<(BufferBinding, Option<PageId>)> {
        self.sharing.allocate(stock, &mut self.storage, size)
    }

    fn release(&mut self, page: PageId) {
        self.storage.release(page);
    }

    fn has(&self, page: PageId) -> bool {
        self.storage.buffer(page).is_some()
    }

    fn map(&mut self, range: StorageRange) -> Result<Mapped> {
        self.storage.map(range).map(Mapped::new)
    }

    fn map_mut(&mut self, range: StorageRange) -> Result<MappedMut> {
        self.storage.map_mut(range).map(MappedMut::new)
    }

    fn create_arena(&mut self, stock: &Stock) -> Result<(BufferBinding, PageId)> {
        let size = self.limits.arena.map_or(0, |arena| arena.max_size);
        let arena = self.storage.create_arena()?.id;
        let buffer = self.storage.buffer(arena).expect("it was just made");
        let lent = self.sharing.lend(stock, buffer, size);
        Ok((lent.inspect_err(|_| self.storage.release(arena))?, arena))
    }

    fn grow(&mut self, arena: PageId, pieces: &[u64]) -> Result {
        self.storage.grow(arena, pieces)
    }

    fn shrink(&mut self, arena: PageId, size: u64) -> Result {
        self.storage.shrink(arena, size)
    }

    fn cross(&mut self, lane: Lane, list: &CopyList, after: After) -> Result<u64> {
        let CopyQueues { lanes, signals, .. } = self.queues.as_mut().ok_or(NO_QUEUE)?;
        let other = 1 - lane as usize;
        let points = [(&*signals, after.signal), (lanes[other].timeline(), after.lanes[other])];
        let waits: Vec<_> = (points.into_iter().filter(|&(_, value)| value > 0))
            .map(|(timeline, value)| Wait { timeline: timeline.clone(), value })
            .collect();
        lanes[lane as usize].submit(&self.storage, list, &waits)
    }

    fn wants_moves(&self, count: usize) -> bool {
        self.queues.as_ref().is_some_and(|it| it.in_order.is_some() && count >= it.least_moves)
    }

    fn run_moves(&mut self, list: &CopyList) -> Result {
        in_order(&mut self.queues)?.submit(&self.storage, list, &[]).map(drop)
    }

    fn start_packing(&mut self) -> Result<bool> {
        in_order(&mut self.queues).map_or(Ok(false), |queue| queue.start_packing())
    }

    fn run_packing(&mut self, jobs: &[PackJob]) -> Result<PackSubmission> {
        in_order(&mut self.queues)?.submit_packing(&self.storage, jobs, &[])
    }
}

fn in_order<S: Storage>(
    queues: &mut Option<CopyQueues<S>>,
) -> Result<&mut Box<dyn CopyQueue<S> + Send>> {
    queues.as_mut().and_then(|queues| queues.in_order.as_mut()).ok_or(NO_QUEUE)
}
