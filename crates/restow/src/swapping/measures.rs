//! Finds the sizes that allocations pack to, and says whether packing may be used at all.
//!
//! A packed copy's block is reserved before the kernel runs, and the plain block is freed without a wait
//! for it. So the exact size must be known first, and the call that measures waits and starts again.

use alloc::vec::Vec;

use hashbrown::HashSet;
use restow_handle::HandleId;
use restow_residency::{Key, Packing};
use restow_storage::Storage;
use restow_storage::packing::{MOST_PLAIN, PackJob, PackedSizes};

use super::link::{Link, bytes_of};
use crate::PoolKind;
use crate::call::{Call, Step, Stop, running};
use crate::error::Result;
use crate::records::{Core, Slot, Stamps, flag};

/// A queue keeps only some thousands of sizes.
const MEASURED_AT_ONCE: usize = 1024;
/// Packing is not worth its kernels for an allocation below this fraction of the smallest page.
const SMALLEST_FRACTION: u64 = 16;
/// Packing must save this fraction of an allocation, as the policy has it too.
const LEAST_SAVED_FRACTION: u64 = 16;
/// The host's cap must have this fraction of the live bytes to spare, for padding and for scattered holes.
const HOST_MARGIN_FRACTION: u64 = 16;

/// One submission of measuring jobs.
#[derive(Debug)]
struct Running {
    allocations: Vec<(Slot, HandleId)>,
    sizes: PackedSizes,
    end: Stamps,
}

#[derive(Debug, Default)]
pub(crate) struct Measures {
    running: Option<Running>,
    /// The allocations that were measured although their addresses were given out to keep. They may be
    /// written unseen as soon as the call returns.
    exposed: Vec<Slot>,
    /// The size of the largest packed copy so far.
    largest: u64,
    /// Whether any allocation may have packed bytes.
    pub(crate) has_packed: bool,
}

impl Measures {
    /// Whether the host's cap has room for all that was ever live at once, beside a packed copy of `size`.
    ///
    /// Any packed allocation can then be turned into a plain one on the host. So packing never takes the
    /// room that a read, a write or a large operation would have had without it.
    pub(crate) fn has_room_on_host<S: Storage>(&self, core: &Core<S>, size: u64) -> bool {
        let live = core.tallies.live().peak;
        let needed = live.saturating_add(live / HOST_MARGIN_FRACTION + self.largest.max(size));
        core.pages.account(PoolKind::Host).cap.is_none_or(|cap| needed <= cap)
    }

    fn may_pack<S: Storage>(&self, core: &Core<S>) -> bool {
        core.config.packing
            && core.storage.limits().plain_readback
            && self.has_room_on_host(core, 0)
    }

    /// Whether this call can pack.
    pub(crate) fn can_pack<S: Storage>(&self, core: &mut Core<S>, call: &mut Call<S>) -> bool {
        self.may_pack(core) && has_kernels(core, call)
    }

    /// Lets the policy pack from the first call that can, for as long as the host has room.
    pub(crate) fn tell_policy<S: Storage>(&self, core: &mut Core<S>, call: &mut Call<S>) {
        let was_packing = core.policy.as_ref().is_some_and(|policy| policy.is_packing());
        let packs = if was_packing { self.may_pack(core) } else { self.can_pack(core, call) };
        let packing = Packing { smallest: smallest(core), ..Packing::default() };
        match core.policy.as_mut().filter(|_| packs != was_packing) {
            Some(policy) if packs => policy.allow_packing(packing),
            Some(policy) => policy.forbid_packing(),
            None => {}
        }
    }

    pub(super) fn note_packed(&mut self, size: u64) {
        (self.largest, self.has_packed) = (self.largest.max(size), true);
    }

    /// The size of an allocation's packed copy, if that is known and packing it pays.
    pub(crate) fn paying_size<S: Storage>(&self, core: &Core<S>, slot: Slot) -> Option<u64> {
        let record = core.table.record(slot);
        let pays =
            |&size: &u64| core.padded(size) < record.size - record.size / LEAST_SAVED_FRACTION;
        core.packed.size_of(slot, record).filter(pays).filter(|&it| self.has_room_on_host(core, it))
    }

    /// Forgets the sizes that held only during an earlier call.
    #[inline]
    pub(crate) fn begin_call<S: Storage>(&mut self, core: &mut Core<S>) {
        while let Some(slot) = self.exposed.pop() {
            if core.table.live_record(slot).is_some_and(|record| record.has(flag::EXPOSED)) {
                core.table.record_mut(slot).flags &= !flag::MEASURED;
            }
        }
    }

    /// Takes in the sizes that have arrived, and tells the policy of them.
    pub(crate) fn collect<S: Storage>(&mut self, core: &mut Core<S>) -> Result<()> {
        let Some(running) = &self.running else { return Ok(()) };
        let Some(sizes) = core.streams.note(running.sizes.get())? else { return Ok(()) };
        for (&(slot, id), size) in running.allocations.iter().zip(sizes) {
            if core.table.live_record(slot).is_some_and(|record| record.id == id) {
                core.packed.change(slot, |form| _ = form.size.get_or_insert(size));
                let padded = core.padded(size);
                core.policy.iter_mut().for_each(|it| _ = it.set_packed_size(Key(slot.0), padded));
            }
        }
        self.running = None;
        Ok(())
    }

    /// Measures those of `slots` that [need it](needs_measuring), and stops the attempt until that is done.
    pub(crate) fn measure<S: Storage>(
        &mut self,
        (core, link): (&mut Core<S>, &mut Link<S>),
        call: &mut Call<S>,
        slots: Vec<Slot>,
    ) -> Step {
        if !slots.iter().any(|&slot| needs_measuring(core, slot)) {
            return Ok(());
        }
        self.start((core, link), call, slots)?;
        let end = self.running.as_ref().map(|it| running(core, &it.end));
        Err(Stop::Wait(end.unwrap_or_default()))
    }

    /// Starts to measure the first of `slots` that need it, unless others are being measured.
    pub(crate) fn start<S: Storage>(
        &mut self,
        (core, link): (&mut Core<S>, &mut Link<S>),
        call: &mut Call<S>,
        mut slots: Vec<Slot>,
    ) -> Result<()> {
        let mut seen = HashSet::new();
        slots.retain(|&slot| needs_measuring(core, slot) && seen.insert(slot));
        slots.truncate(MEASURED_AT_ONCE);
        if slots.is_empty() || self.running.is_some() {
            return Ok(());
        }
        let (mut jobs, mut after) = (Vec::new(), Stamps::default());
        for &slot in &slots {
            link.is_fence_stale |= core.table.record(slot).has(flag::EXPOSED);
            jobs.push(PackJob::Measure { plain: bytes_of(core, slot)? });
            after.inherit_writes(core.table.stamps(slot));
        }
        let (end, sizes) = link.run(core, call, &jobs, after)?;
        for &slot in &slots {
            core.drop_packed_copy(slot);
            core.packed.change(slot, |form| form.size = None);
            core.table.stamps_mut(slot).add(end, false);
            let record = core.table.record_mut(slot);
            record.flags |= flag::MEASURED;
            self.exposed.extend(record.has(flag::EXPOSED).then_some(slot));
        }
        let allocations =
            slots.into_iter().map(|slot| (slot, core.table.record(slot).id)).collect();
        self.running = Some(Running { allocations, sizes, end: Stamps::written_at(end) });
        Ok(())
    }
}

fn smallest<S: Storage>(core: &Core<S>) -> u64 {
    (core.storage.limits().min_page_size / SMALLEST_FRACTION).max(1)
}

/// Whether an allocation on the device has bytes that could be packed, to a size that is not known.
pub(crate) fn needs_measuring<S: Storage>(core: &Core<S>, slot: Slot) -> bool {
    let record = core.table.record(slot);
    (smallest(core)..=MOST_PLAIN).contains(&record.size)
        && !(record.is_on_host() || record.has(flag::BLANK | flag::PACKED_COPY))
        && core.packed.size_of(slot, record).is_none()
}

/// Whether the call's queue can pack and unpack. If its kernels fail to load, the call does without.
pub(crate) fn has_kernels<S: Storage>(core: &mut Core<S>, call: &mut Call<S>) -> bool {
    call.has_queue() && core.streams.note(call.queue().0.start_packing()).unwrap_or(false)
}
