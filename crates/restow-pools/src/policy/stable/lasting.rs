//! Tells the sizes of weights from those of temporaries.
//!
//! A size is *lasting* if several blocks of it have been made and none was ever freed. Every size of
//! a repeating step is freed in the first step, so later steps have no lasting size. Steps of changing
//! lengths do have new sizes, so each wrong guess raises the count that makes a size lasting.

use alloc::boxed::Box;

/// Each power of two has `1 << STEP_BITS` counts, as many as the sizes that requests are rounded to.
const STEP_BITS: u32 = 7;
const COUNTS: usize = 64 << STEP_BITS;
/// A layer of a model frees its temporaries before it has made this many of one size.
const SEVERAL: u16 = 4;
const FREED: u16 = u16::MAX;

#[derive(Debug)]
pub(super) struct LastingSizes {
    /// For each size, how many blocks were made, or else [`FREED`].
    made: Box<[u16; COUNTS]>,
    /// How many blocks make a size lasting.
    enough: u16,
    /// The last size that was [guessed](Self::note_guess) to be lasting, until a block of it is freed.
    guess: Option<usize>,
}

impl LastingSizes {
    pub(super) fn new() -> Self {
        Self { made: Box::new([0; COUNTS]), enough: SEVERAL, guess: None }
    }

    #[inline]
    pub(super) fn has(&self, size: u64) -> bool {
        (self.enough..FREED).contains(&self.made[index(size)])
    }

    #[inline]
    pub(super) fn was_freed(&self, size: u64) -> bool {
        self.made[index(size)] == FREED
    }

    #[inline]
    pub(super) fn note_made(&mut self, size: u64) {
        let count = &mut self.made[index(size)];
        *count += u16::from(*count < FREED - 1);
    }

    /// Notes that a block was kept from a hole because its size is lasting.
    pub(super) fn note_guess(&mut self, size: u64) {
        self.guess = Some(index(size));
    }

    #[inline]
    pub(super) fn note_freed(&mut self, size: u64) {
        let made = core::mem::replace(&mut self.made[index(size)], FREED);
        if self.guess.take_if(|&mut guess| guess == index(size)).is_some() {
            self.enough = made.saturating_mul(2);
        }
    }
}

#[inline]
fn index(size: u64) -> usize {
    let shift = (size | 1 << STEP_BITS).ilog2() - STEP_BITS;
    ((shift << STEP_BITS) as usize + (size >> shift) as usize) % COUNTS
}
