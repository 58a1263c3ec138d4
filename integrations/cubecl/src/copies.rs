//! The copy queue. On the device a copy is a kernel, and to or from the host it goes over the link.

use cubecl_runtime::server::{BufferBinding, ServerError};
use restow::storage::{CopyList, CopyQueue, InOrderTimeline, StorageCopy, StorageError, Wait};

use crate::kernels;
use crate::link::{Crossing, Direction};
use crate::pages::Pages;
use crate::stock::{Stock, slice, storage_error};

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
        // Those that follow each other cross together.
        let mut crossings = Vec::new();
        for &StorageCopy { source, target } in list.copies() {
            match (pages.place(source), pages.place(target)) {
                (Some(device), None) => {
                    self.has_copied_to_host = true;
                    crossings.push(Crossing { device, host: target, direction: Direction::ToHost });
                }
                (None, Some(device)) => {
                    crossings.push(Crossing {
                        device,
                        host: source,
                        direction: Direction::ToDevice,
                    });
                }
                (Some(source), Some(target)) => {
                    pages.carry(&std::mem::take(&mut crossings))?;
                    self.on_device(&source, &target);
                }
                (None, None) => {
                    pages.carry(&std::mem::take(&mut crossings))?;
                    pages.write(target)?.copy_from_slice(&pages.read(source)?);
                }
            }
        }
        pages.carry(&crossings)?;
        Ok(self.timeline.advance())
    }
}
