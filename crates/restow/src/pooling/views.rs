//! The events that lend a span's memory to a view, as a stitched allocation comes and goes.

use alloc::vec::Vec;

use restow_storage::{Storage, StorageRange};

use crate::records::{Core, Record};
use crate::{Event, PoolKind};

/// Which way a stitched allocation's memory goes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Lending {
    ToView,
    BackToSpan,
}

/// The events that lend an allocation's memory. There are none unless it is stitched.
pub(crate) fn lent<S: Storage>(core: &Core<S>, of: &Record, way: Lending) -> Vec<Event<'static>> {
    let Some((pool, block)) = core.pools.get(of.pool).zip(of.block) else {
        return Vec::new();
    };
    let mut shown = core.position(pool.range(block));
    let lend = |part: StorageRange| {
        let ((from_page, from_offset), (page, offset)) = match way {
            Lending::ToView => (core.position(part), shown),
            Lending::BackToSpan => (shown, core.position(part)),
        };
        shown.1 += part.size;
        Event::Lent { from_page, from_offset, page, offset, size: part.size }
    };
    pool.stitched_from(block).into_iter().flatten().map(lend).collect()
}

/// Tells the hook of those events, if there is a hook.
#[inline]
pub(crate) fn tell_lent<S: Storage>(core: &mut Core<S>, record: &Record, way: Lending) {
    if core.events.0.is_some() {
        for event in lent(core, record, way) {
            core.events.emit(PoolKind::Device, || event);
        }
    }
}
