//! The packed forms of allocations: their packed copies on the device, and the sizes that they pack to.
//!
//! A *packed copy* has a row of the table and a block of the device pool, so it moves as an allocation
//! does. It has no handle, and counts in no tally of live bytes. Its *owner* is the allocation whose bytes
//! it holds.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use restow_residency::Standing;

use super::table::{Record, Slot, flag};
use super::tallies::Tally;

/// What there is of one allocation in packed form.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Form {
    /// The size that its bytes pack to. It holds only while the allocation is [`flag::MEASURED`].
    pub(crate) size: Option<u64>,
    /// The row of its packed copy, which is good while that flag is set too.
    pub(crate) copy: Option<Slot>,
    /// The size of its host copy, if that is packed.
    pub(crate) on_host: Option<u64>,
    /// What it adds to [`Packed::spared_bytes`].
    spared: u64,
}

impl Form {
    /// Whether it has a packed copy on either side. A parked allocation then has no plain bytes at all.
    pub(crate) fn has_bytes(self) -> bool {
        self.copy.is_some() || self.on_host.is_some()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Packed {
    forms: BTreeMap<Slot, Form>,
    /// The owner of each packed copy.
    pub(crate) owners: BTreeMap<Slot, Slot>,
    /// The packed copies' blocks.
    pub(crate) tally: Tally,
    /// How much less the parked allocations take on the host than their sizes.
    pub(crate) spared_bytes: u64,
}

impl Packed {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.forms.is_empty()
    }

    #[inline]
    pub(crate) fn form(&self, slot: Slot) -> Form {
        if self.is_empty() {
            Form::default()
        } else {
            self.forms.get(&slot).copied().unwrap_or_default()
        }
    }

    pub(crate) fn change<R>(&mut self, slot: Slot, change: impl FnOnce(&mut Form) -> R) -> R {
        let mut form = self.form(slot);
        let result = change(&mut form);
        match form == Form::default() {
            true => self.forms.remove(&slot),
            false => self.forms.insert(slot, form),
        };
        result
    }

    /// The allocations that have a packed copy on either side, in the order of their slots.
    pub(crate) fn with_bytes(&self) -> Vec<Slot> {
        self.forms.iter().filter(|(_, form)| form.has_bytes()).map(|(&slot, _)| slot).collect()
    }

    /// The size that an allocation's present bytes pack to, if that is known.
    pub(crate) fn size_of(&self, slot: Slot, record: &Record) -> Option<u64> {
        self.form(slot).size.filter(|_| record.has(flag::MEASURED))
    }

    /// The row of an allocation's packed copy, unless the allocation has been written since.
    pub(crate) fn good_copy(&self, slot: Slot, record: &Record) -> Option<Slot> {
        self.form(slot).copy.filter(|_| record.is_parked() || record.has(flag::MEASURED))
    }

    pub(crate) fn standing(&self, slot: Slot, record: &Record) -> Standing {
        match (record.is_parked(), self.good_copy(slot, record)) {
            (true, Some(_)) => Standing::Packed,
            (true, None) if self.form(slot).on_host.is_some() => Standing::PackedOnHost,
            (true, None) => Standing::OnHost,
            (false, Some(_)) => Standing::Unpacked,
            (false, None) if record.is_clean() => Standing::Clean,
            (false, None) => Standing::Dirty,
        }
    }

    /// Keeps `spared_bytes` up with an allocation whose standing has changed.
    pub(super) fn recount(&mut self, slot: Slot, size: u64, standing: Standing) {
        let spared = match standing {
            Standing::Packed => size,
            Standing::PackedOnHost => size.saturating_sub(self.form(slot).on_host.unwrap_or(size)),
            _ => 0,
        };
        let before = self.change(slot, |form| core::mem::replace(&mut form.spared, spared));
        self.spared_bytes = self.spared_bytes - before + spared;
    }

    /// Forgets an allocation whose copies have been freed.
    pub(crate) fn forget(&mut self, slot: Slot) {
        self.spared_bytes -= self.forms.remove(&slot).map_or(0, |form| form.spared);
    }
}
