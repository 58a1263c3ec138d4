//! Which answers the manager may give. The model predicts a refusal wherever it can.

use restow::Error;
use restow::storage::StorageError;

use super::Model;
use super::expect::{Expect, Refusal};

impl Model {
    /// Panics unless `answer` is one that `expect`, the device's limits or an injected fault allow.
    #[track_caller]
    pub(super) fn judge<T>(&mut self, answer: Result<T, Error>, expect: Expect) -> Option<T> {
        let error = match answer {
            Ok(value) => {
                assert!(expect.must == 0, "the call should have been refused: {expect:?}");
                return Some(value);
            }
            Err(error) => error,
        };
        self.counts.refusals += 1;
        let struck = self.faults.struck() > self.struck_before;
        let allows = |refusal: Refusal| expect.may & 1 << refusal as u16 != 0;
        let allowed = match error {
            // Another thread may take the room, record a capture, or park and bring back at any moment.
            Error::Full(_) | Error::Capturing if self.has_company => true,
            Error::Parked if self.has_company => true,
            Error::Unsubmitted => allows(Refusal::Unsubmitted),
            Error::Mapped => allows(Refusal::Mapped),
            Error::FailedWith(_) => allows(Refusal::Failed),
            Error::Empty => allows(Refusal::Empty),
            Error::Busy => allows(Refusal::Busy),
            Error::BufferTooBig { .. } => allows(Refusal::TooBig),
            Error::Capturing => allows(Refusal::Capturing),
            Error::Storage(StorageError::Unsupported(_)) => allows(Refusal::Unsupported),
            Error::Invalid(_) => allows(Refusal::Invalid),
            Error::Full(_) => allows(Refusal::Full) || struck,
            // A lazy page meets the driver only when it is first used.
            Error::Storage(StorageError::OutOfMemory) => {
                // So does the page that parked bytes are relayed through.
                let may_relay = self.setup.park || self.manager.report().peak_host_bytes > 0;
                struck || ((self.setup.lazy || may_relay) && self.setup.is_cramped())
            }
            Error::TimedOut => struck,
            Error::Parked => {
                self.manager.report().parked_bytes > 0
                    || self.live.iter().any(|it| it.may_be_unfilled)
            }
            Error::DeviceLost => self.is_lost(),
            _ => false,
        };
        assert!(allowed, "the call should not have failed so: {error:?}, {expect:?}");
        None
    }
}
