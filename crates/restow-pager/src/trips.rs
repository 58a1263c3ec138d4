//! The trips of pieces' bytes to the host and back. While a trip has a frame, no address of the program
//! is mapped to that frame, so nothing but the trip can read or change its bytes.

use alloc::vec::Vec;
use core::ops::Range;

use restow_storage::StorageError;
use restow_storage::paging::{FINGERPRINT_CHUNK, FrameSide, Paging};

use crate::host::HostMemory;
use crate::pieces::{HostCopy, Row};

/// How far a trip has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Running,
    /// It cannot go on before this much host memory is free.
    NeedsHostMemory(u64),
    Done,
}

/// The fingerprint of a frame.
#[derive(Debug)]
enum Prints<E> {
    NotStarted,
    Running(Range<u64>, E),
    Known(Vec<u128>),
}

/// A piece that is leaving. Its bytes are copied out unless its old copy turns out to be good.
#[derive(Debug)]
pub(crate) struct Departure<P: Paging> {
    pub(crate) row: Row,
    pub(crate) frame: P::Frame,
    pub(crate) side: FrameSide,
    size: u64,
    prints: Prints<P::Event>,
    /// The old copy's fingerprint, and whether that copy is likely to be stale.
    old_prints: Option<Vec<u128>>,
    seems_dirty: bool,
    /// Where the bytes go: at first the old copy's memory, or nowhere.
    ranges: Vec<Range<u64>>,
    /// Whether a copy into those ranges has been tried, so that the old copy is gone.
    is_overwritten: bool,
    saving: Option<P::Event>,
}

impl<P: Paging> Departure<P> {
    pub(crate) fn new(
        row: Row,
        (frame, side, size): (P::Frame, FrameSide, u64),
        old: Option<HostCopy>,
    ) -> Self {
        let seems_dirty = old.as_ref().is_none_or(|old| old.had_changed);
        let (ranges, old_prints) =
            old.map_or((Vec::new(), None), |it| (it.ranges, Some(it.prints)));
        let (prints, is_overwritten, saving) = (Prints::NotStarted, false, None);
        Self {
            row,
            frame,
            side,
            size,
            prints,
            old_prints,
            seems_dirty,
            ranges,
            is_overwritten,
            saving,
        }
    }

    /// Takes the next steps. After an error it can be called again. Adds what it copies to `saved_bytes`.
    pub(crate) fn advance(
        &mut self,
        back_end: &mut P,
        host: &mut HostMemory,
        saved_bytes: &mut u64,
    ) -> Result<Progress, StorageError> {
        if let lack @ Progress::NeedsHostMemory(_) = self.advance_prints(back_end, host)? {
            return Ok(lack);
        }
        // A copy that is probably needed runs beside the fingerprint, rather than after it.
        let must_save = self.seems_dirty || self.is_overwritten || self.has_changed() == Some(true);
        if must_save && self.saving.is_none() {
            if self.ranges.is_empty() {
                match host.take(self.size) {
                    Some(ranges) => self.ranges = ranges,
                    None if self.has_changed().is_none() => return Ok(Progress::Running),
                    None => return Ok(Progress::NeedsHostMemory(self.size)),
                }
            }
            self.is_overwritten = true;
            // SAFETY: the ranges are this trip's until it is done, and the owner vouched for their slabs.
            self.saving = Some(unsafe { back_end.save(&self.frame, &self.ranges) }?);
            *saved_bytes += self.size;
        }
        let is_saved = self.saving.as_ref().map_or(Ok(true), |event| back_end.has_passed(event))?;
        Ok(if is_saved && self.has_changed().is_some() {
            Progress::Done
        } else {
            Progress::Running
        })
    }

    fn advance_prints(
        &mut self,
        back_end: &mut P,
        host: &mut HostMemory,
    ) -> Result<Progress, StorageError> {
        let count = self.size.div_ceil(FINGERPRINT_CHUNK);
        match &self.prints {
            Prints::NotStarted => {
                let bytes = count * size_of::<u128>() as u64;
                let Some(range) = host.take_whole(bytes) else {
                    return Ok(Progress::NeedsHostMemory(bytes));
                };
                // SAFETY: the range is this trip's until the event has passed.
                let started = unsafe { back_end.fingerprint(&self.frame, range.start) };
                let event = started.inspect_err(|_| host.give([range.clone()]))?;
                self.prints = Prints::Running(range, event);
            }
            Prints::Running(range, event) if back_end.has_passed(event)? => {
                let first = core::ptr::with_exposed_provenance::<u128>(range.start as usize);
                // SAFETY: the device has finished writing that many prints to this aligned host memory.
                let prints = unsafe { core::slice::from_raw_parts(first, count as usize) }.to_vec();
                host.give([range.clone()]);
                self.prints = Prints::Known(prints);
            }
            Prints::Running(..) | Prints::Known(_) => {}
        }
        Ok(Progress::Running)
    }

    /// Whether the bytes differ from the old copy's, once that is known.
    fn has_changed(&self) -> Option<bool> {
        let Prints::Known(prints) = &self.prints else { return None };
        Some(self.old_prints.as_ref() != Some(prints))
    }

    /// The frame, and a good copy of its bytes if the trip is done. The trip must not be running.
    pub(crate) fn end(
        self,
        progress: Progress,
        host: &mut HostMemory,
    ) -> (P::Frame, Option<HostCopy>) {
        // A first copy says nothing of whether the piece will be written again.
        let had_changed = self.old_prints.is_some() && self.has_changed() == Some(true);
        match self.prints {
            Prints::Known(prints) if progress == Progress::Done => {
                (self.frame, Some(HostCopy { ranges: self.ranges, prints, had_changed }))
            }
            _ => {
                host.give(self.ranges);
                (self.frame, None)
            }
        }
    }
}

/// A piece whose frame is being filled from its copy.
#[derive(Debug)]
pub(crate) struct Arrival<P: Paging> {
    pub(crate) row: Row,
    pub(crate) frame: P::Frame,
    pub(crate) side: FrameSide,
    pub(crate) copy: HostCopy,
    pub(crate) loading: P::Event,
}
