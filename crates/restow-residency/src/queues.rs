//! The allocations in the order in which they would leave, and in which they would come back.

use alloc::collections::BTreeSet;

use crate::allocation::{Key, Standing};
use crate::ranking::Ranking;
use crate::rules::Rules;
use crate::track::{Early, Override, Track};

/// Allocations in the order of some time.
pub(crate) type Queue = BTreeSet<(u64, Key)>;

/// A packed allocation on the device is in two queues, since it can both leave and be unpacked.
#[derive(Debug, Default)]
pub(crate) struct Queues {
    pub(crate) rules: Rules,
    pub(crate) on_device: Ranking,
    /// By predicted time. An allocation is never fetched or unpacked ahead on a guess.
    pub(crate) to_fetch: Queue,
    pub(crate) to_unpack: Queue,
    /// The urgent allocations are apart, since they are never overdue.
    pub(crate) urgent_on_device: Queue,
    pub(crate) urgent_to_fetch: Queue,
    pub(crate) early: Early<u128>,
    /// The sizes of the allocations that last and never change.
    pub(crate) constant_bytes: u128,
}

impl Queues {
    pub(crate) fn insert(&mut self, key: Key, track: &Track) {
        self.constant_bytes += if track.never_changes() { track.size.into() } else { 0 };
        self.early.fetched += u128::from(track.early.fetched);
        self.early.unpacked += u128::from(track.early.unpacked);
        if let Some((queue, time)) = self.way_back(track) {
            queue.insert((time, key));
        }
        match track.overridden {
            _ if track.is_taken || track.standing.is_on_host() => {}
            Some(Override::Urgent(time)) => _ = self.urgent_on_device.insert((time, key)),
            _ => self.on_device.insert(key, track.entry(self.rules)),
        }
    }

    pub(crate) fn remove(&mut self, key: Key, track: &Track) {
        self.constant_bytes -= if track.never_changes() { track.size.into() } else { 0 };
        self.early.fetched -= u128::from(track.early.fetched);
        self.early.unpacked -= u128::from(track.early.unpacked);
        if let Some((queue, time)) = self.way_back(track) {
            queue.remove(&(time, key));
        }
        match track.overridden {
            Some(Override::Urgent(time)) => _ = self.urgent_on_device.remove(&(time, key)),
            _ => _ = self.on_device.remove(key),
        }
    }

    /// The queue in which an allocation waits to be fetched or unpacked, and its time there.
    fn way_back(&mut self, track: &Track) -> Option<(&mut Queue, u64)> {
        let (is_on_host, is_packed) =
            (track.standing.is_on_host(), track.standing == Standing::Packed);
        let queue = match track.overridden {
            Some(Override::Urgent(time)) if is_on_host => {
                return Some((&mut self.urgent_to_fetch, time));
            }
            None if is_on_host => &mut self.to_fetch,
            None if is_packed => &mut self.to_unpack,
            Some(Override::Due(_)) if is_packed && track.early.fetched > 0 => &mut self.to_unpack,
            _ => return None,
        };
        track.prediction.gap.is_foreseen.then(|| (queue, track.predicted_time()))
    }
}
