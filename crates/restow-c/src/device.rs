//! One device's allocations by address, its two heaps, its figures and its journal.

use std::io::Write;

use hashbrown::HashMap;
use restow::Bytes;
use restow_cuda::CudaDevice;
use restow_trace::Recorder;

use crate::failure::{Failure, Result, Status};
use crate::heap::{Block, Heap, StreamName, Waiting};
use crate::spares::Spares;
use crate::statistics::Statistics;

/// What PyTorch's allocator gives, so that libraries choose the same kernels. Every size is a multiple
/// of it, and so every address is.
const ALIGNMENT: u64 = 512;

/// A row of [`Device::heaps`].
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Device,
    Host,
}

struct Allocation {
    block: Block,
    side: Side,
    requested: u64,
}

pub(crate) struct Device {
    index: usize,
    /// The device's own memory and then, where the driver can back addresses with it, the host's.
    heaps: Vec<Heap>,
    overflow_cap: u64,
    allocations: HashMap<u64, Allocation>,
    /// Of the device's own heap. There are none while a journal is kept, which must show every free.
    spares: Spares,
    statistics: Statistics,
    journal: Option<Recorder>,
}

impl Device {
    pub(crate) fn open(index: usize) -> Result<Self> {
        let cuda = CudaDevice::open(index)?;
        let own = Heap::new(cuda.storage())?.ok_or_else(|| {
            Status::Unsupported.because(format_args!(
                "device {index} ({}) has no virtual memory, which stable addresses need: run without restow there",
                cuda.name()
            ))
        })?;
        let heaps = [own].into_iter().chain(Heap::new(cuda.storage_on_host())?).collect();
        let (overflow_cap, allocations, spares, statistics, journal) = Default::default();
        Ok(Self { index, heaps, overflow_cap, allocations, spares, statistics, journal })
    }

    #[inline]
    pub(crate) fn allocate(&mut self, stream: StreamName, requested: u64) -> Result<u64> {
        let size = requested.checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX);
        let (side, (block, address)) = match self.spares.take(stream, size) {
            Some(spare) => (Side::Device, spare),
            None => self.allocate_anew(stream, size)?,
        };
        self.allocations.insert(address, Allocation { block, side, requested });
        self.statistics.allocations.add(1);
        self.statistics.requested_bytes.add(requested);
        self.statistics.allocated_bytes.add(size);
        Ok(address)
    }

    #[inline(never)]
    fn allocate_anew(&mut self, stream: StreamName, size: u64) -> Result<(Side, (Block, u64))> {
        match self.heap(Side::Device).allocate(stream, size, Waiting::Never) {
            Err(Failure { status: Status::OutOfMemory, .. }) => self.allocate_somehow(stream, size),
            placed => Ok((Side::Device, placed?)),
        }
    }

    #[cold]
    fn allocate_somehow(&mut self, stream: StreamName, size: u64) -> Result<(Side, (Block, u64))> {
        self.statistics.retries += 1;
        self.free_spares_while(|_| true)?;
        let full = match self.heap(Side::Device).allocate(stream, size, Waiting::IfNeeded) {
            Err(full) if full.status == Status::OutOfMemory && self.overflow_cap > 0 => {
                full.message
            }
            placed => return Ok((Side::Device, placed?)),
        };
        let placed =
            self.heap(Side::Host).allocate(stream, size, Waiting::IfNeeded).map_err(|failure| {
                if failure.status != Status::OutOfMemory {
                    return failure;
                }
                let [used, cap] =
                    [self.statistics.overflow_bytes.now, self.overflow_cap].map(Bytes);
                failure.status.because(format_args!("{full}; the overflow has {used} of its {cap}"))
            })?;
        if self.heap(Side::Host).manager.report().allocations == 1 {
            // A program whose standard error is closed must go on all the same.
            _ = writeln!(
                std::io::stderr(),
                "restow: warning: device {} is full, so some allocations now lie in host memory, which is slow ({full})",
                self.index
            );
        }
        self.statistics.overflow_bytes.add(size);
        Ok((Side::Host, placed))
    }

    /// `None`, here and below, if the address is not one of this device's allocations.
    #[inline]
    pub(crate) fn free(&mut self, address: u64) -> Option<Result> {
        let Allocation { block, side, requested } = self.allocations.remove(&address)?;
        self.statistics.allocations.now -= 1;
        self.statistics.requested_bytes.now -= requested;
        self.statistics.allocated_bytes.now -= block.size;
        self.statistics.overflow_bytes.now -= if side == Side::Host { block.size } else { 0 };
        if side == Side::Device && self.journal.is_none() && Spares::suits(&block) {
            self.spares.add(block, address);
            return Some(self.free_spares_while(Spares::are_too_many));
        }
        Some(self.heap(side).free(block))
    }

    #[inline]
    fn free_spares_while(&mut self, is_due: impl Fn(&Spares) -> bool) -> Result {
        while is_due(&self.spares)
            && let Some(block) = self.spares.take_oldest()
        {
            self.heap(Side::Device).free(block)?;
        }
        Ok(())
    }

    pub(crate) fn note_use(&mut self, address: u64, stream: StreamName) -> Option<Result> {
        let Allocation { block, side, .. } = self.allocations.get_mut(&address)?;
        Some(self.heaps[*side as usize].note_use(block, stream))
    }

    /// The device's number and the allocation's size.
    pub(crate) fn find(&self, address: u64) -> Option<(usize, u64)> {
        Some((self.index, self.allocations.get(&address)?.block.size))
    }

    pub(crate) fn forget_stream(&mut self, stream: StreamName) -> Result {
        self.free_spares_while(|_| true)?;
        self.heaps.iter_mut().try_for_each(|heap| heap.forget(stream))
    }

    pub(crate) fn trim(&mut self) -> Result {
        self.statistics();
        self.free_spares_while(|_| true)?;
        self.heaps.iter_mut().try_for_each(Heap::trim)
    }

    pub(crate) fn set_budget(&mut self, bytes: u64) -> Result {
        self.statistics();
        self.free_spares_while(|_| true)?;
        self.cap(Side::Device, bytes)
    }

    pub(crate) fn set_overflow(&mut self, bytes: u64) -> Result {
        if self.heaps.len() > Side::Host as usize {
            self.overflow_cap = bytes;
            self.cap(Side::Host, bytes)
        } else if bytes > 0 {
            Err(Status::Unsupported.because(
                "this driver cannot put host memory behind device addresses: set no overflow",
            ))
        } else {
            Ok(())
        }
    }

    fn cap(&mut self, side: Side, bytes: u64) -> Result {
        let heap = self.heap(side);
        heap.manager.set_budget(Some(bytes).filter(|&bytes| bytes < u64::MAX))?;
        if heap.manager.report().reserved_bytes > bytes { heap.trim() } else { Ok(()) }
    }

    pub(crate) fn allow_peer(&mut self, peer: usize) -> Result {
        let peer = CudaDevice::open(peer)?;
        Ok(self.heaps.iter().try_for_each(|heap| heap.peers.allow(&peer))?)
    }

    pub(crate) fn statistics(&mut self) -> &mut Statistics {
        let report = self.heap(Side::Device).manager.report();
        self.statistics.update(&report);
        &mut self.statistics
    }

    pub(crate) fn record(&mut self, path: Option<&str>) -> Result {
        self.free_spares_while(|_| true)?;
        let manager = &self.heaps[Side::Device as usize].manager;
        if let Some(journal) = self.journal.take() {
            manager.clear_event_hook();
            let failed = |error| {
                Status::WriteFailed.because(format_args!("the journal is incomplete: {error}"))
            };
            journal.finish().map_err(failed)?;
        }
        if let Some(path) = path {
            let failed =
                |error| Status::WriteFailed.because(format_args!("cannot write {path}: {error}"));
            self.journal = Some(restow_trace::record(manager, path).map_err(failed)?);
        }
        Ok(())
    }

    #[inline]
    fn heap(&mut self, side: Side) -> &mut Heap {
        &mut self.heaps[side as usize]
    }
}
