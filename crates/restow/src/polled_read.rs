//! A read-back that its caller polls, and does not wait for.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::{Range, RangeBounds};
use core::task::Poll;

use restow_handle::Handle;
use restow_storage::{CopyQueue, Memory, Storage};

use crate::error::{Result, span_of};
use crate::transfer::{Transfer, copy_overlap};
use crate::{Error, Manager};

/// A read-back on its way to the host. It holds its staging until it is dropped, which never blocks.
#[derive(Debug)]
#[must_use = "the bytes come from `Manager::poll_read`"]
pub struct Reading {
    span: Range<u64>,
    /// The ranges of the allocation that are being copied, each with its staging.
    staged: Vec<(Range<u64>, Handle)>,
    /// The bytes, if they were on the host already.
    arrived: Option<Vec<u8>>,
}

impl<S: Storage> Manager<S> {
    /// Begins to read some bytes of device memory, as all submitted work leaves them. Afterwards the
    /// allocation may be written, moved or dropped, and the result is the same.
    ///
    /// It blocks only while staging is at its cap, or for a [parked](Error::Parked) allocation whose
    /// bytes are still on their way to the host.
    ///
    /// # Errors
    /// [`Error::Full`] if staging has no room for all the bytes at once. [`Error::Invalid`] for other
    /// kinds of memory, which [`map`](Self::map) reads without blocking. Otherwise as [`read`](Self::read).
    pub fn begin_read(
        &self,
        handle: &Handle,
        bytes: impl RangeBounds<u64>,
        queue: &mut dyn CopyQueue<S>,
    ) -> Result<Reading> {
        let span = span_of(&bytes, self.size(handle)?)?;
        let chunks = self.chunks(&span).count() as u64;
        self.transferring(chunks, queue, |queue| self.submit_read(handle, span, queue))
    }

    fn submit_read(
        &self,
        handle: &Handle,
        span: Range<u64>,
        queue: &mut dyn CopyQueue<S>,
    ) -> Result<Reading> {
        let len = (span.end - span.start) as usize;
        let mut transfer = Transfer::open(self, handle, (span.start, len), false, queue)?;
        if transfer.record.kind.memory() != Memory::Device {
            return Err(Error::Invalid("only device memory is read back: map the other kinds"));
        }
        let mut staged = Vec::new();
        let submitted = self.chunks(&span).try_for_each(|chunk| {
            let staging = self.staging(Memory::Readback, &chunk, staged.is_empty())?;
            transfer.submit_chunk(&chunk, &staging.handle, false)?;
            staged.push((chunk, staging));
            Ok(())
        });
        if submitted == Err(Error::Parked) {
            drop(staged);
            let mut bytes = vec![0; len];
            transfer.download(&span, &mut bytes)?;
            return Ok(Reading { span, staged: Vec::new(), arrived: Some(bytes) });
        }
        let staged = staged.into_iter().map(|(chunk, it)| (chunk, it.handle)).collect();
        submitted.map(|()| Reading { span, staged, arrived: None })
    }

    /// The bytes of a read-back, once they have all arrived. It never waits for device work, and may be
    /// called again. After [`synchronize`](Self::synchronize) they have.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`] if another manager began it, or the back end's.
    pub fn poll_read(&self, reading: &Reading) -> Result<Poll<Vec<u8>>> {
        let Reading { span, staged, arrived } = reading;
        // The last chunk arrives last, so a poll that comes too early maps nothing.
        let mapped = staged.iter().rev().map(|(chunk, staging)| Ok((chunk, self.map(staging)?)));
        let mapped: Vec<_> = match mapped.collect() {
            Err(Error::Busy) => return Ok(Poll::Pending),
            mapped => mapped?,
        };
        let mut bytes =
            arrived.clone().unwrap_or_else(|| vec![0; (span.end - span.start) as usize]);
        mapped.iter().for_each(|(chunk, it)| copy_overlap(&mut bytes, span, it, chunk));
        Ok(Poll::Ready(bytes))
    }
}
