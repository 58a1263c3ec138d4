//! The room to leave for temporaries that are gone now and will soon be made again.
//!
//! Without it, fetching ahead would fill the device between two layers, and the next layer's temporaries
//! would have to wait for evictions.

/// The live bytes' peak is taken over the last one to two spells of this many launches. That is a few
/// layers of a large model, and much less than a step.
const SPELL: u32 = 128;

#[derive(Debug, Default)]
pub(crate) struct Headroom {
    live: u64,
    /// The peak of the live bytes in this spell, and in the one before.
    peaks: [u64; 2],
    launches: u32,
}

impl Headroom {
    pub(crate) fn add(&mut self, bytes: u64) {
        self.live += bytes;
        self.peaks[0] = self.peaks[0].max(self.live);
    }

    pub(crate) fn remove(&mut self, bytes: u64) {
        self.live -= bytes;
    }

    pub(crate) fn note_launch(&mut self) {
        self.launches = (self.launches + 1) % SPELL;
        if self.launches == 0 {
            self.peaks = [self.live, self.peaks[0]];
        }
    }

    /// How far the live bytes are below their recent peak.
    pub(crate) fn bytes(&self) -> u64 {
        self.peaks[0].max(self.peaks[1]) - self.live
    }
}
