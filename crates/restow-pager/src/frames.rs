//! Frames: memory that backs no piece. A model has few sizes, so most are used again as they are.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use restow_storage::paging::FrameSide;

#[derive(Debug)]
pub(crate) struct Frame<F> {
    pub(crate) memory: F,
    pub(crate) size: u64,
    pub(crate) side: FrameSide,
}

/// Device frames that hold nothing.
#[derive(Debug)]
pub(crate) struct SpareFrames<F> {
    by_size: BTreeMap<u64, Vec<Frame<F>>>,
    pub(crate) bytes: u64,
}

impl<F> SpareFrames<F> {
    pub(crate) fn new() -> Self {
        Self { by_size: BTreeMap::new(), bytes: 0 }
    }

    /// A frame on the host goes back to the driver instead.
    pub(crate) fn add(&mut self, frame: Frame<F>) {
        if frame.side == FrameSide::Device {
            self.bytes += frame.size;
            self.by_size.entry(frame.size).or_default().push(frame);
        }
    }

    /// The smallest frame of one of these sizes.
    pub(crate) fn take(&mut self, sizes: RangeInclusive<u64>) -> Option<Frame<F>> {
        let (&size, frames) = self.by_size.range_mut(sizes).next()?;
        let frame = frames.pop();
        if frames.is_empty() {
            self.by_size.remove(&size);
        }
        self.bytes -= size;
        frame
    }

    /// The frame to give back first, so that `bytes` go back to the driver in few calls.
    pub(crate) fn take_to_release(&mut self, bytes: u64) -> Option<Frame<F>> {
        let largest = *self.by_size.last_key_value()?.0;
        self.take(bytes.min(largest)..=largest)
    }
}
