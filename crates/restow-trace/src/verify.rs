//! Proves that a replay loses no byte: each allocation is filled when it is made, and checked when
//! it is freed or the trace ends.

use restow::storage::{CopyQueue, Storage};
use restow::{Handle, Manager};

use crate::Pattern;

/// Why a [`Verifier`] stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum VerifyError {
    /// An allocation does not hold its pattern.
    #[error("the byte at offset {offset} is wrong")]
    WrongByte {
        /// What it should hold.
        pattern: Pattern,
        /// The first byte that differs.
        offset: u64,
    },
    /// The manager or the device failed.
    #[error(transparent)]
    Manager(#[from] restow::Error),
}

/// Writes and checks [`Pattern`]s, in allocations that are not empty.
///
/// It should leave the replay's figures as they would be without it, so it keeps no handle and no
/// binding between calls. It may put work off, if it sees to it that the work runs before the
/// manager next copies or releases memory, and then reports a wrong byte from a later call.
pub trait Verifier<S: Storage> {
    /// Fills every byte of a new allocation. May block.
    ///
    /// # Errors
    /// The device's, or a wrong byte from an earlier check.
    fn fill(&mut self, subject: Subject<'_, S>) -> Result<(), VerifyError>;

    /// Checks every byte of an allocation, which is freed when this returns. May block.
    ///
    /// # Errors
    /// The device's, or a wrong byte from this or an earlier check.
    fn check(&mut self, subject: Subject<'_, S>) -> Result<(), VerifyError>;

    /// Blocks until all work is done, and gives the count of bytes that were found right.
    ///
    /// # Errors
    /// The device's, or a wrong byte.
    fn finish(&mut self) -> Result<u64, VerifyError>;
}

/// The allocation that a [`Verifier`] is to fill or check.
#[non_exhaustive]
pub struct Subject<'a, S: Storage> {
    /// Its manager.
    pub manager: &'a Manager<S>,
    /// The replay's queue.
    pub queue: &'a mut dyn CopyQueue<S>,
    /// The allocation.
    pub handle: &'a Handle,
    /// What it should hold.
    pub pattern: Pattern,
}

impl<S: Storage> std::fmt::Debug for Subject<'_, S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Subject").field("pattern", &self.pattern).finish_non_exhaustive()
    }
}

/// Verifies on the host, through [`Manager::write`] and [`Manager::read`]. It works on any back end
/// that holds bytes, and blocks on each allocation.
#[derive(Debug, Default)]
pub struct HostVerifier {
    expected: Vec<u8>,
    found: Vec<u8>,
    verified_bytes: u64,
}

/// Both buffers together stay in a core's second-level cache.
const PIECE_BYTES: u64 = 256 << 10;

impl HostVerifier {
    /// A verifier that has checked nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    fn expect(&mut self, pattern: Pattern, offset: u64) {
        self.expected.resize((pattern.size() - offset).min(PIECE_BYTES) as usize, 0);
        pattern.fill(offset, &mut self.expected);
    }
}

impl<S: Storage> Verifier<S> for HostVerifier {
    fn fill(&mut self, subject: Subject<'_, S>) -> Result<(), VerifyError> {
        for offset in (0..subject.pattern.size()).step_by(PIECE_BYTES as usize) {
            self.expect(subject.pattern, offset);
            subject.manager.write(subject.handle, offset, &self.expected, subject.queue)?;
        }
        Ok(())
    }

    fn check(&mut self, subject: Subject<'_, S>) -> Result<(), VerifyError> {
        let pattern = subject.pattern;
        for offset in (0..pattern.size()).step_by(PIECE_BYTES as usize) {
            self.expect(pattern, offset);
            self.found.resize(self.expected.len(), 0);
            subject.manager.read(subject.handle, offset, &mut self.found, subject.queue)?;
            if self.found != self.expected {
                let right = self.found.iter().zip(&self.expected).take_while(|(a, b)| a == b);
                return Err(VerifyError::WrongByte {
                    pattern,
                    offset: offset + right.count() as u64,
                });
            }
            self.verified_bytes += self.found.len() as u64;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<u64, VerifyError> {
        Ok(self.verified_bytes)
    }
}
