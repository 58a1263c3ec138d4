//! Device frames that back no piece. A model has few sizes, so most are used again as they are.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

#[derive(Debug)]
pub(crate) struct SpareFrames<F> {
    by_size: BTreeMap<u64, Vec<F>>,
    pub(crate) bytes: u64,
}

impl<F> SpareFrames<F> {
    pub(crate) fn new() -> Self {
        Self { by_size: BTreeMap::new(), bytes: 0 }
    }

    pub(crate) fn add(&mut self, size: u64, frame: F) {
        self.bytes += size;
        self.by_size.entry(size).or_default().push(frame);
    }

    pub(crate) fn take(&mut self, size: u64) -> Option<F> {
        let frames = self.by_size.get_mut(&size)?;
        let frame = frames.pop();
        if frames.is_empty() {
            self.by_size.remove(&size);
        }
        self.bytes -= size;
        frame
    }

    /// Gives at least `bytes` back to the driver in few calls, or else all frames.
    pub(crate) fn release(&mut self, mut bytes: u64) {
        while bytes > 0
            && let Some((&size, _)) =
                self.by_size.range(bytes..).next().or_else(|| self.by_size.last_key_value())
        {
            self.take(size);
            bytes = bytes.saturating_sub(size);
        }
    }
}
