//! The copy queue. On the device a copy is a kernel. To and from the host it is the stock runtime's
//! read or write, which is over for the host when it returns.

use cubecl_common::bytes::Bytes;
use cubecl_environment::future::block_on;
use cubecl_runtime::server::{BufferBinding, CopyDescriptor, ServerError};
use restow::storage::{
    CopyList, CopyQueue, InOrderTimeline, Storage, StorageCopy, StorageError, StorageRange, Wait,
};

use crate::kernels;
use crate::pages::{Pages, storage_error};
use crate::stock::{Stock, slice};

/// The most that crosses to or from the host at once. The stock runtime stages that much, and keeps it.
const TRANSFER_BYTES: u64 = 32 << 20;

pub(crate) struct Copies {
    stock: Stock,
    timeline: InOrderTimeline,
    pub(crate) has_copied_to_host: bool,
    /// Moves then leave their bytes behind, which a test must notice.
    #[cfg(feature = "stress")]
    pub(crate) is_broken: bool,
}

impl Copies {
    /// Makes a first copy, so that no later one fails for want of its kernel.
    pub(crate) fn new(stock: Stock, alignment: u64) -> Result<Self, ServerError> {
        let page = stock.allocate_page(2 * alignment)?;
        let [source, target] = [0, alignment].map(|at| slice(&page, at..at + alignment));
        kernels::clear_failures(&stock, source.clone());
        kernels::copy(&stock, &source, &target);
        stock.check(vec![page])?;
        stock.note_dropped_page();

        let waiter = stock.clone();
        Ok(Self {
            stock,
            timeline: InOrderTimeline::new(move |_| waiter.finish().map_err(storage_error)),
            has_copied_to_host: false,
            #[cfg(feature = "stress")]
            is_broken: false,
        })
    }

    pub(crate) fn on_device(&self, source: &BufferBinding, target: &BufferBinding) {
        #[cfg(feature = "stress")]
        if self.is_broken {
            return;
        }
        kernels::copy(&self.stock, source, target);
    }

    fn run(&mut self, pages: &Pages, copy: StorageCopy) -> Result<(), StorageError> {
        if let (Some(source), Some(target)) = (pages.place(copy.source), pages.place(copy.target)) {
            self.on_device(&source, &target);
            return Ok(());
        }
        (0..copy.source.size).step_by(TRANSFER_BYTES as usize).try_for_each(|start| {
            let size = TRANSFER_BYTES.min(copy.source.size - start);
            let [source, target] = [copy.source, copy.target]
                .map(|range| StorageRange::new(range.page, range.offset + start, size));
            let bytes = self.read(pages, source)?;
            self.write(pages, target, bytes)
        })
    }

    fn read(&mut self, pages: &Pages, range: StorageRange) -> Result<Bytes, StorageError> {
        let Some(place) = pages.place(range) else {
            return Ok(Bytes::from_bytes_vec(pages.host().map(range)?.to_vec()));
        };
        self.has_copied_to_host = true;
        let read = self.stock.call(|server, stream| server.read(vec![as_bytes(place)], stream));
        Ok(block_on(read).map_err(storage_error)?.remove(0))
    }

    fn write(&self, pages: &Pages, range: StorageRange, bytes: Bytes) -> Result<(), StorageError> {
        let Some(place) = pages.place(range) else {
            pages.host().map_mut(range)?.copy_from_slice(&bytes);
            return Ok(());
        };
        let upload = vec![(as_bytes(place.clone()), bytes)];
        self.stock.call(|server, stream| server.write(upload, stream));
        self.stock.check(vec![place.clone()]).map_err(|error| {
            // The manager takes the range for unused again, so its next owner must find it clean.
            kernels::clear_failures(&self.stock, place);
            storage_error(error)
        })
    }
}

impl CopyQueue<Pages> for Copies {
    fn timeline(&self) -> &InOrderTimeline {
        &self.timeline
    }

    /// There is nothing to wait for, since all earlier work, and each earlier wave, is ahead in the same queue.
    fn submit(
        &mut self,
        pages: &Pages,
        list: &CopyList,
        _: &[Wait<InOrderTimeline>],
    ) -> Result<u64, StorageError> {
        list.copies().iter().try_for_each(|&copy| self.run(pages, copy))?;
        Ok(self.timeline.advance())
    }
}

fn as_bytes(place: BufferBinding) -> CopyDescriptor {
    let len = place.size_in_used() as usize;
    CopyDescriptor::new(place, [len].into(), [1].into(), 1)
}
