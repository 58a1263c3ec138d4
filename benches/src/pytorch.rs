//! A model of PyTorch's default allocator on one stream, as a yardstick for the stable layout.
//!
//! It follows the documented rules. Requests are rounded to 512 bytes and take the free block that
//! fits best. When none fits, a new segment comes from the driver. If the budget refuses that, the
//! segments that are wholly free go back first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::script::MIB;
use crate::{Op, Workload};

/// What PyTorch's default allocator would do with a workload.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PyTorchDefault {
    /// The most bytes that it held.
    pub peak_reserved: u64,
    /// How many segments it asked the driver for.
    pub segments: usize,
}

impl PyTorchDefault {
    /// Plays a workload. `None` if it runs out of memory.
    pub fn play(workload: &Workload, budget: u64) -> Option<Self> {
        let (mut cache, mut outcome) = (Cache::default(), Self::default());
        let mut slots = vec![Place::default(); workload.slots];
        for &op in &workload.ops {
            match op {
                Op::Allocate { slot, size } => {
                    slots[slot as usize] = cache.allocate(size, budget)?
                }
                Op::Free(slot) => cache.free(slots[slot as usize]),
                Op::Cleanup => cache.release_free_segments(),
                Op::Step | Op::Bind(_) | Op::Unbind(_) => {}
            }
            outcome.peak_reserved = outcome.peak_reserved.max(cache.reserved);
        }
        Some(Self { segments: cache.segments.len(), ..outcome })
    }
}

/// A segment's number, and an offset in it. Places sort as addresses do, and the driver puts later
/// segments at lower ones.
type Place = (Reverse<usize>, u64);
const LOWEST: Place = (Reverse(usize::MAX), 0);

#[derive(Clone, Copy)]
struct Segment {
    size: u64,
    /// Requests of up to 1 MiB have segments of their own.
    is_small: bool,
}

#[derive(Default)]
struct Cache {
    /// Every segment that was ever made.
    segments: Vec<Segment>,
    /// The size of every block, free or not.
    blocks: BTreeMap<Place, u64>,
    /// The free blocks, by their kind of segment and their size.
    free: BTreeSet<(bool, u64, Place)>,
    reserved: u64,
}

impl Cache {
    fn segment(&self, (Reverse(number), _): Place) -> Segment {
        self.segments[number]
    }

    fn allocate(&mut self, size: u64, budget: u64) -> Option<Place> {
        let size = size.next_multiple_of(512);
        let is_small = size <= MIB;
        let best = self.free.range((is_small, size, LOWEST)..).next().filter(|it| it.0 == is_small);
        let (whole, place) = match best {
            Some(&(_, whole, place)) => (whole, place),
            None => self.add_segment(size, is_small, budget)?,
        };
        self.free.remove(&(is_small, whole, place));
        let rest = whole - size;
        let splits = rest > if is_small { 0 } else { MIB };
        self.blocks.insert(place, if splits { size } else { whole });
        if splits {
            self.add_free_block((place.0, place.1 + size), rest);
        }
        Some(place)
    }

    fn add_segment(&mut self, request: u64, is_small: bool, budget: u64) -> Option<(u64, Place)> {
        let is_medium = !is_small && request < 10 * MIB;
        let size = if is_medium { 20 * MIB } else { request.next_multiple_of(2 * MIB) };
        if self.reserved + size > budget {
            self.release_free_segments();
        }
        self.reserved = Some(self.reserved + size).filter(|&reserved| reserved <= budget)?;
        self.segments.push(Segment { size, is_small });
        Some((size, (Reverse(self.segments.len() - 1), 0)))
    }

    fn free(&mut self, mut place: Place) {
        let (segment, mut size) = (place.0, self.blocks[&place]);
        let before = self.blocks.range((segment, 0)..place).next_back();
        let after = self.blocks.get_key_value(&(segment, place.1 + size));
        for (side, bytes) in
            [after, before].map(|it| it.map(|(a, b)| (*a, *b))).into_iter().flatten()
        {
            if self.free.remove(&(self.segment(place).is_small, bytes, side)) {
                self.blocks.remove(&place.max(side));
                (place, size) = (place.min(side), size + bytes);
            }
        }
        self.add_free_block(place, size);
    }

    fn add_free_block(&mut self, place: Place, size: u64) {
        self.blocks.insert(place, size);
        self.free.insert((self.segment(place).is_small, size, place));
    }

    fn release_free_segments(&mut self) {
        let is_whole =
            |&(_, size, place): &(bool, u64, Place)| self.segments[place.0.0].size == size;
        for (_, size, place) in self.free.extract_if(.., is_whole) {
            self.blocks.remove(&place);
            self.reserved -= size;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_what_pytorch_held_on_the_recorded_traces() {
        let measured = [1.050, 1.304, 1.489, 1.239, 2.413, 1.278];
        for (trace, measured) in Workload::six().iter().zip(measured) {
            let held = PyTorchDefault::play(trace, u64::MAX).unwrap().peak_reserved;
            let modelled = held as f64 / trace.peak_live as f64;
            assert!((modelled - measured).abs() < 0.01, "{}: {modelled}", trace.name);
        }
    }
}
