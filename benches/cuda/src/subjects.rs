//! The two allocators, each as a CUDA program would use it: in the order of one stream.

use std::ptr::null_mut;

use restow::{Binding, Config, Error, Handle, Layout, Manager, Request, Stream};
use restow_bench::{Subject, Usage};
use restow_cuda::{CudaDevice, CudaQueue, CudaStorage, CudaStream};

use crate::driver::{DEVICE_POOL, PoolProperties, Raw, check, function, synchronizer};
use crate::measure::Result;

const OUT_OF_MEMORY: u32 = 2;
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_NOW: u32 = 5;
const RESERVED_AT_MOST: u32 = 6;

pub(crate) struct Restow {
    stream: Stream,
    manager: Manager<CudaStorage>,
    queue: CudaQueue,
    synchronize: Box<dyn Fn()>,
    _cuda: CudaStream,
}

impl Restow {
    pub(crate) fn new(device: &CudaDevice, layout: Layout) -> Result<Self> {
        let manager = Manager::new(device.storage(), Config::new().layout(layout))?;
        let cuda = device.stream()?;
        // SAFETY: the queue is dropped before the stream.
        let queue = CudaQueue::new(unsafe { CudaStream::borrow(device, cuda.raw()) }?);
        let synchronize = Box::new(synchronizer(device, cuda.raw()));
        Ok(Self {
            stream: manager.stream(cuda.timeline().clone())?,
            manager,
            queue,
            synchronize,
            _cuda: cuda,
        })
    }
}

impl Subject for Restow {
    type Allocation = Handle;
    type Binding = Binding;

    fn allocate(&mut self, size: u64) -> Option<Handle> {
        match self.manager.reserve_moving(Request::new(size).stream(&self.stream), &mut self.queue)
        {
            Err(Error::Full(_) | Error::BufferTooBig { .. }) => None,
            other => Some(other.expect("restow allocates")),
        }
    }

    fn free(&mut self, _: Handle) {}

    fn bind(&mut self, handle: &mut Handle) -> Binding {
        self.manager.bind(handle).expect("a live handle binds")
    }

    fn step(&mut self) {
        self.manager.mark_step();
    }

    fn settle(&mut self) {
        (self.synchronize)();
        self.manager.poll().expect("the device is not lost");
    }

    fn usage(&mut self) -> Usage {
        let report = self.manager.report();
        Usage {
            reserved: report.reserved_bytes,
            peak_reserved: report.peak_reserved_bytes,
            from_driver: report.driver_bytes,
            driver_calls: report.driver_allocations,
            moved: report.moved_bytes,
        }
    }
}

/// `cudaMallocAsync`, through the driver's calls beneath it, on a new pool that keeps its memory.
pub(crate) struct MallocAsync {
    pool: Raw,
    allocate: unsafe extern "system" fn(*mut u64, usize, Raw, Raw) -> u32,
    free: unsafe extern "system" fn(u64, Raw) -> u32,
    synchronize: Box<dyn Fn()>,
    stream: CudaStream,
    device: CudaDevice,
}

impl MallocAsync {
    pub(crate) fn new(device: &CudaDevice) -> Result<Self> {
        let (stream, mut pool) = (device.stream()?, null_mut());
        // SAFETY: the types are those of cuda.h, and the context is current.
        unsafe {
            let create = function!(device, cuMemPoolCreate(*mut Raw, *const PoolProperties))?;
            check(create(&mut pool, &DEVICE_POOL));
            let set = function!(device, cuMemPoolSetAttribute(Raw, u32, *const u64))?;
            check(set(pool, RELEASE_THRESHOLD, &u64::MAX));
            Ok(Self {
                pool,
                allocate: device.function("cuMemAllocFromPoolAsync")?,
                free: device.function("cuMemFreeAsync")?,
                synchronize: Box::new(synchronizer(device, stream.raw())),
                stream,
                device: device.clone(),
            })
        }
    }

    fn attribute(&self, attribute: u32) -> u64 {
        let mut bytes = 0;
        // SAFETY: the type is that of cuda.h, and these attributes have 64 bits.
        unsafe {
            let get = function!(self.device, cuMemPoolGetAttribute(Raw, u32, *mut u64)).unwrap();
            check(get(self.pool, attribute, &mut bytes));
        }
        bytes
    }
}

impl Subject for MallocAsync {
    type Allocation = u64;
    type Binding = ();

    fn allocate(&mut self, size: u64) -> Option<u64> {
        let mut address = 0;
        // SAFETY: the pool and the stream are alive.
        match unsafe { (self.allocate)(&mut address, size as usize, self.pool, self.stream.raw()) }
        {
            OUT_OF_MEMORY => return None,
            status => check(status),
        }
        Some(address)
    }

    fn free(&mut self, address: u64) {
        // SAFETY: it came from `allocate`, and is freed once.
        check(unsafe { (self.free)(address, self.stream.raw()) });
    }

    fn bind(&mut self, _: &mut u64) {}

    fn settle(&mut self) {
        (self.synchronize)();
    }

    fn usage(&mut self) -> Usage {
        let [reserved, peak_reserved] =
            [RESERVED_NOW, RESERVED_AT_MOST].map(|it| self.attribute(it));
        Usage { reserved, peak_reserved, ..Usage::default() }
    }
}

impl Drop for MallocAsync {
    fn drop(&mut self) {
        (self.synchronize)();
        // SAFETY: the type is that of cuda.h, and the player has freed every allocation.
        check(unsafe { function!(self.device, cuMemPoolDestroy(Raw)).unwrap()(self.pool) });
    }
}
