//! Scores the forecast against least-recently-used, on the uses as they come.
//!
//! Each *guide* runs an imaginary device of the real one's size, and its score is the bytes that would
//! have crossed that device's link. The real device follows the *leader*. So a program with no period
//! costs about what least-recently-used would, however wrong the forecast is.

use crate::allocation::{Key, Standing};
use crate::ranking::{Due, Entry, Ranking};
use crate::rules::Guide;

/// A guide takes over once it is ahead by this fraction of the device. Two guides miss at different
/// points of a step, so a smaller lead is noise, and each change of guide costs traffic. A larger
/// one is a tenth of all the traffic of a program that nearly fits.
const DECISIVE_FRACTION: i128 = 16;
/// One use evicts at most this many allocations from an imaginary device. The next uses evict the rest.
const MOST_EVICTED: usize = 512;

/// One use of an allocation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Use {
    pub(crate) key: Key,
    pub(crate) size: u64,
    pub(crate) time: u64,
    /// The time of its previous use.
    pub(crate) previous: u64,
    /// When the forecast expects its next use.
    pub(crate) due: Due,
    pub(crate) is_written: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Contest {
    /// The imaginary devices, by guide.
    devices: [Ranking; 2],
    /// The size of each. `None` until the first decision tells it.
    pub(crate) capacity: Option<u64>,
    /// How many fewer bytes the forecast has moved. It stays within the capacity either way, so that a
    /// long phase of the program is soon forgotten in the next.
    lead: i128,
    pub(crate) leader: Guide,
}

impl Contest {
    /// Puts a new allocation on both devices, unless it starts on the host.
    pub(crate) fn add(&mut self, first: Use, standing: Standing) {
        if !standing.is_on_host() {
            let is_dirty = standing == Standing::Dirty;
            let [forecast, recency] =
                [Guide::Forecast, Guide::Recency].map(|guide| self.admit(guide, first, is_dirty));
            self.score(forecast, recency);
        }
    }

    pub(crate) fn remove(&mut self, key: Key) {
        self.devices.iter_mut().for_each(|device| _ = device.remove(key));
    }

    /// Plays a use on both devices. Says whether the leader's device had to fetch the allocation.
    pub(crate) fn note_use(&mut self, used: Use) -> bool {
        let mut leader_missed = false;
        let [forecast, recency] = [Guide::Forecast, Guide::Recency].map(|guide| {
            let before = self.devices[guide as usize].remove(used.key);
            let is_dirty = used.is_written || before.is_some_and(|entry| entry.is_dirty);
            let saved = self.admit(guide, used, is_dirty);
            if before.is_some() {
                return saved;
            }
            leader_missed |= guide == self.leader;
            if guide == Guide::Recency {
                self.devices[guide as usize].spare_followers(used.previous, used.time);
            }
            saved + i128::from(used.size)
        });
        self.score(forecast, recency);
        leader_missed
    }

    /// Puts an allocation that cannot leave the real device on both imaginary ones, at no cost.
    pub(crate) fn keep(&mut self, key: Key, entry: Entry) {
        self.remove(key);
        self.devices.iter_mut().for_each(|device| device.insert(key, entry));
    }

    /// Makes room for an allocation on a guide's device, and puts it there. Returns the bytes copied out.
    fn admit(&mut self, guide: Guide, used: Use, is_dirty: bool) -> i128 {
        let (device, size) = (&mut self.devices[guide as usize], used.size);
        let room = self.capacity.map_or(u128::MAX, |it| it.saturating_sub(size).into());
        let mut saved = 0;
        device.advance(used.time);
        for _ in 0..MOST_EVICTED {
            let is_full = device.bytes() > room;
            let Some((_, victim)) = is_full.then(|| device.take_coldest(used.time)).flatten()
            else {
                break;
            };
            saved += if victim.is_dirty { victim.size.into() } else { 0 };
        }
        let due = if guide == Guide::Forecast { used.due } else { Due::at(used.time) };
        device.insert(used.key, Entry::plain(due, size, is_dirty, guide));
        saved
    }

    /// Adds the bytes that each guide has just moved.
    fn score(&mut self, forecast: i128, recency: i128) {
        let capacity = i128::from(self.capacity.unwrap_or(0));
        self.lead = (self.lead + recency - forecast).clamp(-capacity, capacity);
        if self.lead.abs() > capacity / DECISIVE_FRACTION {
            self.leader = if self.lead > 0 { Guide::Forecast } else { Guide::Recency };
        }
    }
}
