//! Keeps new allocations out of the pieces that are away.
//!
//! An allocator knows nothing of paging, and offers any hole. A new allocation in a hole of a piece that is
//! on the host would have the whole piece fetched for its neighbours' sake, and saved again afterwards. So
//! such a block is *set aside*, and the allocator is asked for another. The pager is never told of a block
//! that is set aside, so the block takes only addresses.

use std::collections::VecDeque;
use std::ops::Range;

use restow_storage::paging::Paging;

use crate::pager::Pager;

/// One request sets aside at most this many blocks, which bounds its time.
const MOST_FOR_A_REQUEST: usize = 64;
/// So many of the blocks are looked at again after each request.
const CHECKED_FOR_A_REQUEST: usize = 2;

/// An allocator's blocks of type `B` that lie in pieces which are away.
#[derive(Debug)]
pub struct SetAside<B>(VecDeque<(Range<u64>, B)>);

impl<B> Default for SetAside<B> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<B> SetAside<B> {
    /// Takes blocks with their addresses from `allocate` until one needs no fetch. The answer is always the
    /// last block that `allocate` gave.
    ///
    /// # Errors
    /// That of the first call of `allocate`.
    pub fn place<P: Paging, E>(
        &mut self,
        pager: &Pager<P>,
        mut allocate: impl FnMut() -> Result<(Range<u64>, B), E>,
    ) -> Result<(Range<u64>, B), E> {
        let mut placed = allocate()?;
        for _ in 0..MOST_FOR_A_REQUEST {
            match pager.would_fetch(placed.0.clone()).then(&mut allocate) {
                Some(Ok(next)) => self.0.push_back(std::mem::replace(&mut placed, next)),
                None | Some(Err(_)) => break,
            }
        }
        Ok(placed)
    }

    /// A few blocks whose pieces are no longer away, for the caller to free. Call it for each request.
    pub fn take_returned<P: Paging>(&mut self, pager: &Pager<P>) -> Vec<B> {
        let mut returned = Vec::new();
        for _ in 0..CHECKED_FOR_A_REQUEST.min(self.0.len()) {
            match self.0.pop_front_if(|(addresses, _)| !pager.would_fetch(addresses.clone())) {
                Some((_, block)) => returned.push(block),
                None => self.0.rotate_left(1),
            }
        }
        returned
    }

    /// All the blocks, for the caller to free.
    pub fn take_all(&mut self) -> Vec<B> {
        self.0.drain(..).map(|(_, block)| block).collect()
    }
}
