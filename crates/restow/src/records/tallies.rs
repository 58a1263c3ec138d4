//! Running counts of live allocations, so that no report or error has to walk them.

use alloc::collections::BTreeSet;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::cmp::Reverse;

use hashbrown::HashMap;

use crate::Holder;
use crate::pool_kind::{Cap, PoolKind};

/// A count of live allocations and their bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) count: u64,
    pub(crate) bytes: u64,
    pub(crate) peak: u64,
}

impl Tally {
    #[inline]
    pub(crate) fn add(&mut self, bytes: u64) {
        self.count += 1;
        self.bytes += bytes;
        self.peak = self.peak.max(self.bytes);
    }

    #[inline]
    pub(crate) fn remove(&mut self, bytes: u64) {
        self.count -= 1;
        self.bytes -= bytes;
    }
}

/// Names a stream's tally: the stream's public id, which no other stream ever has.
pub(crate) type TallyId = u64;

/// The labelled allocations under one cap, by label and in order of bytes.
#[derive(Debug, Default)]
pub(crate) struct Labels {
    tallies: HashMap<Arc<str>, Tally>,
    ranked: BTreeSet<(Reverse<u64>, Arc<str>)>,
    all: Tally,
}

impl Labels {
    /// Counts an allocation, and returns the one copy of its label.
    pub(crate) fn add(&mut self, label: &str, bytes: u64) -> Arc<str> {
        let label =
            self.tallies.get_key_value(label).map_or_else(|| label.into(), |(it, _)| it.clone());
        self.all.add(bytes);
        self.update(&label, |tally| tally.add(bytes));
        label
    }

    pub(crate) fn remove(&mut self, label: &Arc<str>, bytes: u64) {
        self.all.remove(bytes);
        self.update(label, |tally| tally.remove(bytes));
    }

    fn update(&mut self, label: &Arc<str>, change: impl FnOnce(&mut Tally)) {
        let tally = self.tallies.entry(label.clone()).or_default();
        self.ranked.remove(&(Reverse(tally.bytes), label.clone()));
        change(tally);
        if tally.count > 0 {
            self.ranked.insert((Reverse(tally.bytes), label.clone()));
        } else {
            self.tallies.remove(label);
        }
    }

    /// The `count` largest holders, given the tally of all allocations. None if nothing has a label.
    pub(crate) fn largest(&self, count: usize, live: Tally) -> Vec<Holder> {
        let holder = |label: Option<&Arc<str>>, allocations, bytes| Holder {
            label: label.cloned(),
            allocations,
            bytes,
        };
        let unlabelled = (live.count > self.all.count && self.all.count > 0)
            .then(|| holder(None, live.count - self.all.count, live.bytes - self.all.bytes));
        let labelled =
            self.ranked.iter().take(count).map(|(Reverse(bytes), label)| {
                holder(Some(label), self.tallies[label].count, *bytes)
            });
        let mut holders: Vec<_> = unlabelled.into_iter().chain(labelled).collect();
        holders.sort_by_key(|holder| Reverse(holder.bytes));
        holders.truncate(count);
        holders
    }
}

#[derive(Debug, Default)]
pub(crate) struct Tallies {
    /// A parked allocation counts in its own pool, and in the host pool too.
    pub(crate) by_pool: [Tally; PoolKind::ALL.len()],
    pub(crate) by_cap: [Tally; Cap::COUNT],
    pub(crate) labels: [Labels; Cap::COUNT],
    /// The live bytes under each cap that a binding or a guard keeps in place.
    pub(crate) fixed: [u64; Cap::COUNT],
    /// Only of the streams that have not been dropped.
    pub(crate) by_stream: HashMap<TallyId, Tally>,
    /// The running totals of what is under the budget.
    pub(crate) allocations: u64,
    pub(crate) allocated_bytes: u64,
    pub(crate) moves: u64,
    pub(crate) moved_bytes: u64,
    pub(crate) spilled_bytes: u64,
    pub(crate) fetched_bytes: u64,
    pub(crate) crossed_bytes: u64,
}

impl Tallies {
    /// Changes the tally of an allocation's stream, if it has a stream that still exists.
    #[inline]
    pub(crate) fn for_stream(&mut self, stream: Option<TallyId>, change: impl FnOnce(&mut Tally)) {
        if let Some(tally) = stream.and_then(|it| self.by_stream.get_mut(&it)) {
            change(tally);
        }
    }

    /// What is live under the budget.
    #[inline]
    pub(crate) fn live(&self) -> &Tally {
        &self.by_cap[Cap::Budget as usize]
    }

    /// The live bytes that are parked: on the host, or packed on the device.
    #[inline]
    pub(crate) fn parked(&self) -> u64 {
        self.by_pool[PoolKind::Host as usize].bytes
    }

    #[inline(always)]
    pub(crate) fn add(&mut self, kind: PoolKind, size: u64) {
        self.by_pool[kind as usize].add(size);
        self.by_cap[kind.cap() as usize].add(size);
        if kind.cap() == Cap::Budget {
            self.allocations += 1;
            self.allocated_bytes = self.allocated_bytes.saturating_add(size);
        }
    }

    #[inline]
    pub(crate) fn remove(&mut self, kind: PoolKind, size: u64) {
        self.by_pool[kind as usize].remove(size);
        self.by_cap[kind.cap() as usize].remove(size);
    }

    pub(crate) fn release_spare_rows(&mut self) {
        self.labels.iter_mut().for_each(|labels| labels.tallies.shrink_to_fit());
    }
}
