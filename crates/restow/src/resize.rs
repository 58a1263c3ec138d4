//! Changing the size of an allocation.

use restow_handle::Handle;
use restow_storage::{CopyQueue, Memory, Storage};

use crate::call::{Call, Drops, Step, Stop};
use crate::error::Result;
use crate::placing::{growth, room};
use crate::pooling::headroom;
use crate::records::{Record, Slot, flag};
use crate::state::State;
use crate::{Access, Error, Event, Layout, Manager};

impl<S: Storage> Manager<S> {
    /// Changes the size of device memory. The handle and its clones keep the bytes that both sizes cover,
    /// and new bytes are unspecified. Resolve it afresh afterwards. At size 0 it keeps a place.
    ///
    /// It grows where it lies if it can, and else it or its neighbours move, as in
    /// [`reserve_moving`](Self::reserve_moving). Only the added bytes must fit the budget: where the old and
    /// the new cannot lie side by side, it [parks](crate::Config::park) for a moment. An allocation that grows
    /// by small steps is given headroom, so that about one step in 32 copies it. Headroom goes back before
    /// any request is refused.
    ///
    /// The bytes that it loses are freed as those of a dropped handle are. Event hooks hear of a free, and
    /// of an allocation with the same id.
    ///
    /// # Errors
    /// [`Error::Unsubmitted`] if it needs more room than it has, and an open batch uses it or has
    /// [recorded](Self::record_pass) moves that are in the way. [`Error::Invalid`]
    /// in the stable layout, for other kinds of memory, and while it is bound, guarded, mapped or captured.
    /// [`Error::Empty`] unless a request for size 0 was [addressable](crate::Request::addressable).
    /// [`Error::BufferTooBig`], or as [`prepare`](Self::prepare). It then has its old size and bytes.
    pub fn resize(&self, handle: &Handle, size: u64, queue: &mut dyn CopyQueue<S>) -> Result<()> {
        let slot = self.slot(handle)?;
        check(&self.current(), slot, size)?;
        let _resident = self.prepare(&[(handle, Access::Write)], &[], queue, || Ok(()))?;
        let ((), waits) = self.retrying(Some(queue), Drops::TakeIn, |state, call| {
            // Another thread may have bound it meanwhile.
            check(state, slot, size)?;
            make_room(state, call, slot, size.max(1))?;
            set_size(state, slot, size);
            Ok(())
        })?;
        // It waits only for poison, whose failure cannot undo the resize.
        _ = self.wait_unlocked(&waits);
        Ok(())
    }
}

fn check<S: Storage>(State { core, swap, .. }: &State<S>, slot: Slot, size: u64) -> Result<()> {
    let record = core.table.record(slot);
    let pool = swap.parked.get(&slot).map_or(record.pool, |parked| parked.pool);
    let limit = core.pools.get(pool).map_or(0, |pool| pool.max_size());
    Err(match record {
        _ if core.config.layout == Layout::Stable => {
            Error::Invalid("the stable layout cannot resize")
        }
        _ if record.kind.memory() != Memory::Device => {
            Error::Invalid("only device memory is resized")
        }
        _ if record.is_fixed() => {
            Error::Invalid("a bound, guarded, mapped or captured allocation is not resized")
        }
        Record { size: 0, .. } => Error::Empty,
        _ if size > limit => Error::BufferTooBig { size, limit, is_staging_cap: false },
        _ if record.has(flag::MOVING) => Error::Unsubmitted,
        _ => return Ok(()),
    })
}

/// Makes the allocation's block hold `size` bytes.
fn make_room<S: Storage>(state: &mut State<S>, call: &mut Call<S>, slot: Slot, size: u64) -> Step {
    let (record, held) = (*state.core.table.record(slot), state.core.range(slot)?.size);
    if record.has(flag::UNFILLED) || (size > held && state.core.is_in_open_batch(slot)) {
        return Err(Error::Unsubmitted.into());
    }
    if size > held && !call.has_queue() {
        return Err(Error::Capturing.into());
    }
    let swapper = &mut state.swapper(call);
    if size > record.size && swapper.core.spills() && !room::admits(swapper, size, record.size) {
        return Err(Stop::Full(record.kind, size - record.size));
    }
    if size > held { growth::grow(swapper, slot, size) } else { Ok(()) }
}

/// Gives an allocation a size that its block holds, and tells all that must hear of it.
fn set_size<S: Storage>(State { core, swap, .. }: &mut State<S>, slot: Slot, asked: u64) {
    let (Record { id, kind, size: old, .. }, size) = (*core.table.record(slot), asked.max(1));
    swap.copies.remove(core, slot);
    core.drop_packed_copy(slot);
    core.uncount(slot);
    let record = core.table.record_mut(slot);
    record.size = size;
    record.flags = record.flags & !(flag::EMPTY | flag::TRACKED | flag::MEASURED)
        | if asked == 0 { flag::EMPTY } else { 0 };
    if size < old {
        headroom::cut(core, slot);
    }
    core.table.clear_marks(slot, &(asked..u64::MAX));
    core.count(slot);
    // Descriptors that a runtime has cached have the old size.
    core.generations.advance();
    core.note_new_place(slot);
    core.track_new(slot);
    let ((page, offset), label) = (core.position_of(slot), core.table.label(slot).map(|it| &**it));
    core.events.emit(kind, || Event::Freed { id });
    core.events.emit(kind, || Event::Allocated { id, size, page, offset, label });
}
