//! The address of an allocation.

use core::ops::RangeBounds;

use restow_storage::PageId;

use crate::error::{Result, span_of};

/// Where an allocation lies. It holds until the allocation is moved or freed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resolved<B> {
    /// The buffer of its page.
    pub buffer: B,
    /// Its offset in the buffer.
    pub offset: u64,
    /// The size that was asked for.
    pub size: u64,
    /// The device address of its first byte, where the device has addresses.
    pub address: Option<u64>,
    /// Changes whenever it moves. With the handle's id, it is a key for caches of descriptor sets.
    pub generation: u64,
    /// The back end's name for its page.
    pub page: PageId,
}

impl<B: Clone> Resolved<B> {
    /// Where some of its bytes lie. Aligning them as a binding needs is up to the caller.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::Error::OutOfRange), or [`Invalid`](crate::Error::Invalid) for
    /// a range that ends before it starts.
    pub fn slice(&self, bytes: impl RangeBounds<u64>) -> Result<Self> {
        let span = span_of(&bytes, self.size)?;
        Ok(Self {
            offset: self.offset + span.start,
            size: span.end - span.start,
            address: self.address.map(|first| first + span.start),
            ..self.clone()
        })
    }
}
