//! restow-cuda beneath CubeCL's CUDA runtime.
//!
//! That runtime shows neither its stream nor a way to give it memory. restow-watch finds the one and does
//! the other. Where it cannot, there is no arena, and the host keeps the stream and the lanes in order.

use std::sync::Arc;
use std::time::Duration;

use cubecl_common::device::Device;
use cubecl_common::device_handle::{CallResultExt, DeviceHandle};
use cubecl_cuda::{CudaDevice, CudaRuntime};
use cubecl_runtime::runtime::Runtime;
use cubecl_runtime::server::{BufferBinding, ServerStorage};
use restow::Config;
use restow::storage::{CopyQueue, PageId, Storage, StorageError, Timeline, Wait};
use restow_cuda::{CudaQueue, CudaStorage, CudaStream, CudaTimeline};

use crate::back_end::{BackEnd, CopyQueues, SharedBackEnd, Sharing};
use crate::connection::Connection;
use crate::error::Error;
use crate::order::{AnyTimeline, Lane, Queues};
use crate::runtime::{Restow, RestowRuntime};
use crate::stock::Stock;
use crate::stock_server::{StockServer, storage_error};

type Result<T = ()> = std::result::Result<T, StorageError>;

/// A signal is one event, which costs about a third of a launch.
const LAUNCHES_PER_SIGNAL: u32 = 8;
/// `cuMemAlloc` takes whole large pages for anything over half of one, and packs what is smaller.
const LARGE_PAGE: u64 = 2 << 20;
const SMALL_PAGE: u64 = 64 << 10;

/// Opens CubeCL's CUDA runtime, and puts restow on it as [`RestowRuntime::open`] does.
///
/// Spilled bytes wait in pinned memory, and cross on streams of their own while kernels run. On x86-64
/// Linux the default layout is the arena. For that, three functions of the CUDA driver are hooked in this
/// process: `cuMemAlloc`, `cuMemAllocAsync` and `cuEventRecord`. The hooks pass on all other callers' calls.
///
/// `CudaRuntime::client(device)` is the stock runtime beneath, whose memory is outside the budget.
///
/// # Errors
/// [`Error::Cuda`], or as [`RestowRuntime::open`].
pub fn open_cuda(device: &CudaDevice, config: Config) -> std::result::Result<Restow, Error> {
    // First, since the stock runtime panics where there is no such device. Both use the primary context.
    let context = restow_cuda::CudaDevice::open(device.index)?;
    RestowRuntime::<CudaRuntime>::open_with(device, config, |stock| {
        connect(stock, device, &context)
    })
}

fn connect(
    stock: &StockServer,
    device: &CudaDevice,
    context: &restow_cuda::CudaDevice,
) -> Result<Connection> {
    let raw = stock.call(|server, stream| {
        let sync = || drop(server.sync(Vec::new(), stream));
        restow_watch::stream_used_by(sync).map(|raw| raw.expose_provenance())
    });
    // SAFETY: it is a stream of the primary context, and the stock runtime never destroys its streams.
    let borrow =
        |raw| unsafe { CudaStream::borrow(context, std::ptr::with_exposed_provenance_mut(raw)) };
    let in_order = raw.map(borrow).transpose()?.map(|stream| Box::new(CudaQueue::new(stream)) as _);
    let stream = raw.map_or_else(|| context.stream(), borrow)?;

    let storage = context.storage();
    let mut limits = storage.limits().clone();
    limits.round_pages(SMALL_PAGE, LARGE_PAGE);
    if raw.is_none() {
        (limits.arena, limits.prefers_arena) = (None, false);
    }
    let (lanes, signals) =
        ([context.copy_queue()?, context.copy_queue()?], stream.timeline().clone());
    let streams = Streams {
        stream,
        stock_if_unknown: raw.is_none().then(|| stock.clone()),
        lanes: lanes.each_ref().map(|lane| lane.timeline().clone()),
    };
    let lanes = lanes.map(|lane| Box::new(lane) as _);
    let back_end = BackEnd {
        storage,
        limits,
        sharing: Box::new(Addresses(DeviceHandle::new(device.to_id()))),
        queues: Some(CopyQueues { lanes, in_order, least_moves: 1, signals }),
    };
    Ok(Connection {
        back_end: SharedBackEnd::new(back_end),
        queues: Some(Box::new(streams)),
        making_page: Arc::new(|make| make()),
    })
}

struct Addresses(DeviceHandle<<CudaRuntime as Runtime>::Server>);

impl Addresses {
    /// The address of an allocation. During a dry run the stock runtime allocates only now.
    fn of(&self, allocation: &BufferBinding) -> Result<u64> {
        let found = self
            .0
            .submit_blocking(|server| server.get_resource(allocation.clone(), allocation.stream));
        Ok(found.unwrap_or_resume().map_err(storage_error)?.resource().ptr)
    }
}

impl Sharing<CudaStorage> for Addresses {
    fn allocate(
        &self,
        stock: &Stock,
        storage: &mut CudaStorage,
        size: u64,
    ) -> Result<(BufferBinding, Option<PageId>)> {
        let page = stock.allocate_page(size).map_err(storage_error)?;
        // SAFETY: the binding keeps the memory until the page has been released. The stock runtime then
        // frees it only after its stream's work, which has waited for any copy that the manager has not.
        let adopted = unsafe { storage.adopt(self.of(&page)?, size) };
        Ok((page, Some(adopted)))
    }

    fn lend(&self, stock: &Stock, arena: u64, size: u64) -> Result<BufferBinding> {
        let mut lent = Err(StorageError::Unsupported("an arena without hooks in the driver"));
        let allocate = || {
            let made = stock.allocate_dedicated(size, |make| make()).map_err(storage_error);
            lent = made.and_then(|made| Ok((self.of(&made)?, made)));
        };
        // SAFETY: `Pages` never drops an arena's binding, and hands out only bytes that have memory.
        self.0
            .exclusive(|| unsafe { restow_watch::lend(arena, size, allocate) })
            .unwrap_or_resume();
        let (address, lent) = lent?;
        assert_eq!(address, arena, "the stock runtime takes the arena");
        Ok(lent)
    }
}

struct Streams {
    /// The stock runtime's stream, or an idle one if that is unknown.
    stream: CudaStream,
    /// The host then waits in place of the streams.
    stock_if_unknown: Option<StockServer>,
    lanes: [CudaTimeline; 2],
}

impl Queues for Streams {
    fn launches_per_signal(&self) -> u32 {
        if self.stock_if_unknown.is_some() { u32::MAX } else { LAUNCHES_PER_SIGNAL }
    }

    fn signal(&mut self, value: u64) -> Result {
        if let Some(stock) = &self.stock_if_unknown {
            stock.finish().map_err(storage_error)?;
        }
        let signal = Wait { timeline: self.stream.timeline().clone(), value };
        self.stream.submit(&[], &signal, |_| Ok(()))
    }

    fn hold_back(&mut self, lane: Lane, value: u64) -> Result {
        let timeline = self.lanes[lane as usize].clone();
        match self.stock_if_unknown {
            Some(_) => timeline.wait(value, Duration::MAX),
            None => self.stream.hold_back(&[Wait { timeline, value }]),
        }
    }

    fn timeline(&self, lane: Option<Lane>) -> &dyn AnyTimeline {
        lane.map_or(self.stream.timeline(), |lane| &self.lanes[lane as usize])
    }
}
