//! The manager's copy queues: one in order with the stock runtime's work, and one for each lane.

use cubecl_common::bytes::Bytes;
use cubecl_environment::future::block_on;
use cubecl_runtime::server::{BufferBinding, CopyDescriptor, ServerError};
use restow::storage::packing::{PackJob, PackSubmission};
use restow::storage::{CopyList, CopyQueue, MappingMut, StorageCopy, StorageError, Wait, in_lots};

use crate::back_end::SharedBackEnd;
use crate::kernels;
use crate::order::{Clock, Kind, Lane, Source};
use crate::pages::Pages;
use crate::stock::Stock;
use crate::stock_server::{slice, storage_error};

/// The most that the stock runtime reads or writes at once. It stages that much, and keeps the staging.
const TRANSFER_BYTES: u64 = 32 << 20;

pub(crate) struct Copies {
    stock: Stock,
    clock: Clock,
    back_end: SharedBackEnd,
    /// Moves then leave their bytes behind, which a test must notice.
    #[cfg(feature = "stress")]
    pub(crate) is_broken: bool,
}

impl Copies {
    /// The queue of a lane, or with `None` the one that is in order with the stock runtime's work.
    pub(crate) fn new(stock: &Stock, back_end: &SharedBackEnd, lane: Option<Lane>) -> Self {
        Self {
            clock: stock.clock(lane.map_or(Source::Stock(Kind::Move), Source::Lane)),
            stock: stock.clone(),
            back_end: back_end.clone(),
            #[cfg(feature = "stress")]
            is_broken: false,
        }
    }

    /// Makes a first copy, so that no later one fails for want of its kernel.
    pub(crate) fn try_out(&self, alignment: u64) -> Result<(), ServerError> {
        let page = self.stock.allocate_page(2 * alignment)?;
        let [source, target] = [0, alignment].map(|at| slice(&page, at..at + alignment));
        kernels::clear_failures(&self.stock, source.clone());
        kernels::copy(&self.stock, &source, &target);
        self.stock.note_dropped_page();
        self.stock.check(vec![page])
    }

    /// Whether moves take their bytes along, as they do outside one test.
    pub(crate) fn are_real(&self) -> bool {
        #[cfg(feature = "stress")]
        return !self.is_broken;
        #[cfg(not(feature = "stress"))]
        true
    }

    /// Runs a list after all earlier work of the stock runtime's, and before all later work.
    fn in_order(&self, pages: &Pages, list: &CopyList) -> Result<(), StorageError> {
        let is_move =
            |it: &StorageCopy| [it.source, it.target].into_iter().all(Pages::is_on_device);
        if list.copies().iter().all(is_move) {
            if list.copies().is_empty() || !self.are_real() {
                return Ok(());
            }
            if let Some(outcome) = pages.run_moves(list) {
                return outcome;
            }
        } else if self.stock.order.has_lanes() {
            let lane = if leaves_the_device(list) { Lane::ToHost } else { Lane::ToDevice };
            return self.stock.order.cross_and_wait(lane, |after| pages.cross(lane, list, after));
        }
        list.copies().iter().try_for_each(|copy| self.through_stock(pages, copy))
    }

    /// Runs a copy with what every stock runtime has. The host copies each byte that crosses.
    fn through_stock(&self, pages: &Pages, copy: &StorageCopy) -> Result<(), StorageError> {
        if let (Some(source), Some(target)) = (pages.place(copy.source), pages.place(copy.target)) {
            kernels::copy(&self.stock, &source, &target);
            return Ok(());
        }
        let mut parts = in_lots(&[*copy], TRANSFER_BYTES, 1).into_iter().flatten();
        parts.try_for_each(|StorageCopy { source, target }| {
            if let Some(target) = pages.place(target) {
                return self.write(target, &pages.read(source)?);
            }
            let mut mapping = pages.write(target)?;
            match pages.place(source) {
                Some(source) => mapping.copy_from_slice(&self.read(source)?),
                None => mapping.copy_from_slice(&pages.read(source)?),
            }
            mapping.finish()
        })
    }

    fn read(&self, place: BufferBinding) -> Result<Bytes, StorageError> {
        let read = self.stock.call(|server, stream| server.read(vec![as_bytes(place)], stream));
        Ok(block_on(read).map_err(storage_error)?.remove(0))
    }

    fn write(&self, place: BufferBinding, bytes: &[u8]) -> Result<(), StorageError> {
        let upload = vec![(as_bytes(place.clone()), Bytes::from_bytes_vec(bytes.to_vec()))];
        self.stock.call(|server, stream| server.write(upload, stream));
        // After a failure the manager takes the range for unused, so its next owner must find it clean.
        let checked = self.stock.check(vec![place.clone()]);
        checked.inspect_err(|_| kernels::clear_failures(&self.stock, place)).map_err(storage_error)
    }
}

impl CopyQueue<Pages> for Copies {
    fn timeline(&self) -> &Clock {
        &self.clock
    }

    fn submit(
        &mut self,
        pages: &Pages,
        list: &CopyList,
        waits: &[Wait<Clock>],
    ) -> Result<u64, StorageError> {
        let order = &self.stock.order;
        if let Source::Lane(lane) = self.clock.source {
            return order.cross(lane, waits, |after| pages.cross(lane, list, after));
        }
        order.hold_back(waits)?;
        self.in_order(pages, list)?;
        Ok(order.count(Kind::Move))
    }

    fn start_packing(&mut self) -> Result<bool, StorageError> {
        Ok(self.clock.source == Source::Stock(Kind::Move)
            && self.back_end.lock().start_packing()?)
    }

    fn submit_packing(
        &mut self,
        pages: &Pages,
        jobs: &[PackJob],
        waits: &[Wait<Clock>],
    ) -> Result<PackSubmission, StorageError> {
        self.stock.order.hold_back(waits)?;
        let PackSubmission { sizes, .. } = pages.run_packing(jobs)?;
        let order = &self.stock.order;
        let finds_sizes = jobs.iter().any(PackJob::finds_size);
        let value = if finds_sizes { order.count_move_for_host() } else { order.count(Kind::Move) };
        Ok(PackSubmission { value, sizes })
    }
}

fn leaves_the_device(list: &CopyList) -> bool {
    list.copies().iter().any(|it| Pages::is_on_device(it.source) && !Pages::is_on_device(it.target))
}

fn as_bytes(place: BufferBinding) -> CopyDescriptor {
    let len = place.size_in_used() as usize;
    CopyDescriptor::new(place, [len].into(), [1].into(), 1)
}
