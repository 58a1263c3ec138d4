//! The copy queue. On the device a copy is a kernel, and to or from the host it goes over the link.

use cubecl_runtime::server::{BufferBinding, ServerError};
use restow::storage::{CopyList, CopyQueue, InOrderTimeline, StorageCopy, StorageError, Wait};

use crate::kernels;
use crate::link::{Crossing, Direction};
use crate::pages::Pages;
use crate::stock::Stock;
use crate::stock_server::slice;

pub(crate) struct Copies {
    stock: Stock,
    timeline: InOrderTimeline,
    /// Moves then leave their bytes behind, which a test must notice.
    #[cfg(feature = "stress")]
    pub(crate) is_broken: bool,
}

impl Copies {
    pub(crate) fn new(stock: Stock) -> Self {
        let waiter = stock.clone();
        Self {
            stock,
            timeline: InOrderTimeline::new(move |_| waiter.drain()),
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

    pub(crate) fn on_device(&self, source: &BufferBinding, target: &BufferBinding) {
        #[cfg(feature = "stress")]
        if self.is_broken {
            return;
        }
        kernels::copy(&self.stock, source, target);
    }
}

impl CopyQueue<Pages> for Copies {
    fn timeline(&self) -> &InOrderTimeline {
        &self.timeline
    }

    /// There is nothing to wait for, since the stock runtime and the link keep all work in order.
    fn submit(
        &mut self,
        pages: &Pages,
        list: &CopyList,
        _: &[Wait<InOrderTimeline>],
    ) -> Result<u64, StorageError> {
        for &StorageCopy { source, target } in list.copies() {
            match (pages.place(source), pages.place(target)) {
                (Some(device), None) => {
                    self.stock.note_copy_to_host();
                    pages.carry(&Crossing {
                        device,
                        host: target,
                        direction: Direction::ToHost,
                    })?;
                }
                (None, Some(device)) => {
                    let fetch = Crossing { device, host: source, direction: Direction::ToDevice };
                    // The manager takes the range for unused again, so its next owner must find it clean.
                    let clean = |_: &_| kernels::clear_failures(&self.stock, fetch.device.clone());
                    pages.carry(&fetch).inspect_err(clean)?;
                }
                (Some(source), Some(target)) => self.on_device(&source, &target),
                (None, None) => pages.write(target)?.copy_from_slice(&pages.read(source)?),
            }
        }
        Ok(self.timeline.advance())
    }
}
