//! The segments of a snapshot that belong to a private pool, as that of a CUDA graph.
//!
//! A graph uses the addresses that it was captured with each time it runs, though the history shows
//! them as freed. So a pool's memory counts whole, from when PyTorch took it from the driver, and
//! what is allocated inside it does not count again. Only `segments` says which memory that is.

use std::collections::BTreeMap;

use super::history::History;
use super::pickle::{Pickle, Value};
use crate::ReadError;
use crate::limits::Limit;

const LABEL: &str = "private pool (CUDA graph or MemPool)";

struct Segment {
    end: u64,
    /// The last entry that gave any of these addresses back to the driver, or 0. Up to there, they
    /// may have served another pool.
    since: u64,
    /// The bytes that no later entry takes from the driver.
    older_bytes: u64,
}

pub(super) struct PrivatePools {
    /// By address.
    segments: BTreeMap<u64, Segment>,
    /// The entries that take memory for a pool, each with its bytes.
    growth: BTreeMap<u64, u64>,
}

/// The pool of ordinary allocations has the id `(0, 0)`.
pub(super) fn is_private(pickle: &Pickle, segment: Value) -> bool {
    let id = pickle.get(segment, "segment_pool_id").and_then(|id| pickle.list(id));
    id.unwrap_or_default().iter().take(2).any(|&part| pickle.number(part).is_some_and(|n| n > 0))
}

impl PrivatePools {
    /// Finds the pools among one device's segments, and walks its history back to their making.
    pub(super) fn find(
        pickle: &Pickle,
        segments: &[Value],
        entries: &[Value],
    ) -> Result<Self, ReadError> {
        let mut pools = Self { segments: BTreeMap::new(), growth: BTreeMap::new() };
        // The segments whose `since` is not yet known.
        let mut open = BTreeMap::new();
        for &segment in segments.iter().filter(|&&segment| is_private(pickle, segment)) {
            pickle.allowance.check(Limit::LIVE, open.len() as u64 + 1)?;
            let start = pickle.field(segment, "address")?;
            let size = pickle.field(segment, "total_size")?;
            let end = start.saturating_add(size);
            open.insert(start, Segment { end, since: 0, older_bytes: size });
        }
        for (index, &entry) in entries.iter().enumerate().rev() {
            if open.is_empty() {
                break;
            }
            let (Ok(start), Ok(size)) = (pickle.field(entry, "addr"), pickle.field(entry, "size"))
            else {
                continue;
            };
            let (end, number) = (start.saturating_add(size), index as u64 + 1);
            match pickle.get(entry, "action").and_then(|action| pickle.text(action)) {
                Some(b"segment_alloc" | b"segment_map") => {
                    let last = open.range_mut(..end).next_back();
                    if let Some((_, segment)) = last.filter(|(_, segment)| segment.end > start) {
                        let bytes = size.min(segment.older_bytes);
                        segment.older_bytes -= bytes;
                        pools.growth.insert(number, bytes);
                    }
                }
                Some(b"segment_free" | b"segment_unmap") => {
                    while let Some((&address, segment)) = open.range(..end).next_back()
                        && segment.end > start
                    {
                        let bytes = pools.growth.entry(number).or_default();
                        *bytes = bytes.saturating_add(segment.older_bytes);
                        let dated = Segment { end: segment.end, since: number, older_bytes: 0 };
                        pools.segments.insert(address, dated);
                        open.remove(&address);
                    }
                }
                _ => {}
            }
        }
        pools.segments.append(&mut open);
        Ok(pools)
    }

    /// Whether the address lay in a private pool at this entry.
    pub(super) fn holds(&self, address: u64, entry: u64) -> bool {
        let last = self.segments.range(..=address).next_back();
        last.is_some_and(|(_, segment)| address < segment.end && entry > segment.since)
    }

    /// Adds what the pools held before the history began.
    pub(super) fn add_earlier(&self, history: &mut History) -> Result<(), ReadError> {
        for (&address, segment) in self.segments.iter().filter(|(_, s)| s.older_bytes > 0) {
            let label = history.label(LABEL)?;
            let index = history.add_earlier(address, segment.older_bytes, label)?;
            history.bind(index, 0);
        }
        Ok(())
    }

    /// Adds what the pools took at this entry, if anything.
    pub(super) fn add_growth(&self, history: &mut History, entry: u64) -> Result<(), ReadError> {
        if let Some(bytes @ 1..) = self.growth.get(&entry).copied() {
            let label = history.label(LABEL)?;
            let index = history.allocate(bytes, label, entry)?;
            history.bind(index, entry);
        }
        Ok(())
    }

    pub(super) fn bytes(&self) -> u64 {
        let sizes = self.segments.iter().map(|(start, segment)| segment.end - start);
        sizes.fold(0, u64::saturating_add)
    }
}
