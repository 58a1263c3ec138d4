//! The manager's part in the stable layout: spans, their pieces, views, and the stamps on holes.
//!
//! Stamps follow the memory: those of a stitched allocation come from its parts in the span, and go
//! back to them. A view also gathers the stamps of all that lay in it, and is unmapped only after those.

use alloc::vec::Vec;

use restow_pools::{BlockId, Host, Pool, Reach};
use restow_storage::{PageId, Storage, StorageError, StorageRange};

use super::{Core, Mover, Order, Placed, Stamps, State};
use crate::error::Result;
use crate::{Event, PoolKind};

/// Which way a stitched allocation's memory goes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Lending {
    ToView,
    BackToSpan,
}

impl<S: Storage> Core<S> {
    pub(super) fn add_span(&mut self) -> Result<PageId, StorageError> {
        let span = self.streams.note(self.storage.create_span())?;
        self.add_addresses(span.id)
    }

    pub(super) fn add_view(&mut self, pieces: &[StorageRange]) -> Result<PageId, StorageError> {
        let pieces: Vec<_> =
            pieces.iter().map(|&piece| self.backed_range(piece)).collect::<Result<_, _>>()?;
        let view = self.streams.note(self.storage.create_view(&pieces))?;
        self.spans.mappings += pieces.len() as u64;
        self.add_addresses(view.id)
    }

    pub(super) fn add_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        if piece.size > self.pages.account(PoolKind::Device).room() {
            return Err(StorageError::OutOfMemory);
        }
        let backed = self.backed_range(piece)?;
        self.streams.note(self.storage.add_piece(backed))?;
        self.spans.mappings += 1;
        self.spans.pieces.insert(self.position(piece), piece.size);
        self.pages.charge_piece(piece, &mut self.events);
        Ok(())
    }

    /// Releases a piece that no unfinished work touches.
    pub(super) fn remove_piece(&mut self, piece: StorageRange) -> Result<(), StorageError> {
        let backed = self.backed_range(piece)?;
        self.streams.note(self.storage.remove_piece(backed))?;
        self.busy.take(piece);
        self.spans.pieces.remove(&self.position(piece));
        self.pages.refund_piece(piece, &mut self.events);
        Ok(())
    }

    /// Remembers a block that has just lost its owner, if work may still touch it.
    #[inline]
    pub(super) fn note_block_freed(&mut self, pool: &Pool, block: BlockId, stamps: Stamps) {
        let range = pool.range(block);
        let parts = pool.stitched_from(block);
        if parts.is_some() {
            self.spans.view_stamps.entry(range.page).or_default().inherit(&stamps);
        }
        match parts {
            Some(parts) => parts.into_iter().for_each(|part| self.note_freed(part, stamps.clone())),
            None => self.note_freed(range, stamps),
        }
    }

    /// The events that lend a block's memory, which are none unless it is stitched.
    pub(crate) fn lent(&self, pool: &Pool, block: BlockId, way: Lending) -> Vec<Event<'static>> {
        let mut shown = self.position(pool.range(block));
        let lend = |part: StorageRange| {
            let ((from_page, from_offset), (page, offset)) = match way {
                Lending::ToView => (self.position(part), shown),
                Lending::BackToSpan => (shown, self.position(part)),
            };
            shown.1 += part.size;
            Event::Lent { from_page, from_offset, page, offset, size: part.size }
        };
        pool.stitched_from(block).into_iter().flatten().map(lend).collect()
    }

    /// Tells the hook that a block's memory is lent, if there is a hook and the block is stitched.
    #[inline]
    pub(crate) fn tell_lent(&mut self, pool: &Pool, block: BlockId, way: Lending) {
        if self.events.0.is_some() {
            for event in self.lent(pool, block, way) {
                self.events.emit(PoolKind::Device, || event);
            }
        }
    }
}

impl<S: Storage> State<S> {
    /// Lets a stable pool try its remedies. Every range that the request may not take is held
    /// first, so that no view is made in vain.
    pub(super) fn ask_stable_pool(&mut self, order: Order) -> Result<Option<Placed>> {
        let core = &mut self.core;
        let barred =
            core.busy.all().filter(|it| it.held.is_none() && !core.may_inherit(&it.stamps, order));
        let barred: Vec<_> = barred
            .map(|it| it.range)
            .filter(|it| core.pages.get(it.page).pool == order.pool)
            .collect();
        core.busy.set_held(&barred, self.pools.of(order.pool).hold(&barred));

        let reserve =
            |pool: &mut Pool, host: &mut dyn Host| pool.reserve(order.fit, Reach::Limit, host);
        let block = self.with_host(order.pool, &mut Mover::None, order.patience(), reserve)?;
        Ok(block.flatten().map(|block| {
            let (pool, mut stamps) = (self.pools.of(order.pool), Stamps::default());
            for part in pool.stitched_from(block).unwrap_or_else(|| alloc::vec![pool.range(block)])
            {
                stamps.inherit(&self.core.busy.take(part));
            }
            Placed { pool: order.pool, block, stamps }
        }))
    }
}
