//! The trip on which a piece gives up its frame. No address of the program is mapped to the frame
//! meanwhile, so nothing but the trip can read or change its bytes.
//!
//! The trip examines the bytes. Unless the piece's old copy turns out to be good, it then packs them into
//! another frame, or copies them to the host.

use std::ops::Range;

use restow_storage::paging::{FINGERPRINT_CHUNK, FrameSide, Paging};

use crate::frames::Frame;
use crate::piece::Saved;
use crate::pieces::Row;
use crate::shared::{Detached, Result, Shared};

/// A piece is packed only if that saves more than this fraction of its bytes.
const LEAST_SAVED_FRACTION: u64 = 16;

/// How far a trip has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Running,
    /// It cannot go on before this much host memory is free.
    NeedsHostMemory(u64),
    /// It cannot go on before there is a frame to pack into.
    NeedsFrame,
    /// The copy is good, and the frame is not needed any more.
    Done,
    /// The piece is wanted again, or none of its bytes matter now.
    Needless,
}

/// The back end is writing a frame's prints to host memory, and after them perhaps its packed size.
struct Examination<E> {
    results: Range<u64>,
    measures: bool,
    end: E,
}

enum Target<F> {
    Host(Vec<Range<u64>>),
    Packed(Frame<F>),
}

pub(crate) struct Departure<P: Paging> {
    pub(crate) row: Row,
    frame: Frame<P::Frame>,
    /// It is dropped as soon as it is known or expected to be stale.
    old: Option<Saved<P::Frame>>,
    /// `None` for a piece that has never had a copy.
    old_prints: Option<Vec<u128>>,
    examination: Option<Examination<P::Event>>,
    prints: Option<Vec<u128>>,
    packed_size: Option<u64>,
    /// Where the bytes are going, and the end of that work once it has been started.
    target: Option<Target<P::Frame>>,
    writing: Option<P::Event>,
    /// Whether it may take a new frame to pack into on its way to the host, or only a spare one.
    pub(crate) may_take_room: bool,
    /// Whether it has stopped waiting for a frame to pack into.
    pub(crate) crosses_plain: bool,
}

impl<P: Paging> Departure<P> {
    pub(crate) fn new(row: Row, (frame, mut old): Detached<P::Frame>) -> Self {
        let old_prints = old.as_mut().map(|old| std::mem::take(&mut old.prints));
        let (examination, prints, packed_size, target, writing) = Default::default();
        let (may_take_room, crosses_plain) = (true, false);
        Self {
            row,
            frame,
            old,
            old_prints,
            examination,
            prints,
            packed_size,
            target,
            writing,
            may_take_room,
            crosses_plain,
        }
    }

    pub(crate) fn bytes_being_saved(&self) -> u64 {
        if matches!(self.target, Some(Target::Host(_))) { self.frame.size } else { 0 }
    }

    pub(crate) fn is_packing(&self) -> bool {
        matches!(self.target, Some(Target::Packed(_)))
    }

    /// Whether its bytes are being packed or copied.
    pub(crate) fn is_writing(&self) -> bool {
        self.target.is_some()
    }

    /// Takes the next steps. After an error it can be called again.
    pub(crate) fn advance(&mut self, shared: &Shared<P>) -> Result<Progress> {
        self.read_findings(shared)?;
        if self.target.is_none()
            && let Some(progress) = self.choose_target(shared)?
        {
            return Ok(progress);
        }
        let is_written = self.write(shared)?;
        Ok(if is_written && self.examination.is_none() {
            Progress::Done
        } else {
            Progress::Running
        })
    }

    /// Returns `None` once there is a target.
    fn choose_target(&mut self, shared: &Shared<P>) -> Result<Option<Progress>> {
        let ledger = shared.ledger();
        let piece = &ledger.table.pieces[self.row];
        let (packs, stays_packed) = (piece.packs, piece.packed_by > 0);
        // A piece on its way from the host's side gives up that frame, even though it is wanted.
        let may_stay = self.frame.side == FrameSide::Device || ledger.is_host_full;
        let is_needless = piece.keepers == 0 || (piece.is_wanted() && may_stay);
        drop(ledger);
        let seems_dirty = self.old.as_ref().is_none_or(|old| old.had_changed);
        if self.examination.is_none() && is_needless {
            return Ok(Some(Progress::Needless));
        }
        if self.examination.is_none()
            && self.prints.is_none()
            && let lack @ Progress::NeedsHostMemory(_) =
                self.examine(shared, packs && seems_dirty)?
        {
            return Ok(Some(lack));
        }
        if self.examination.is_some() {
            // A plain copy that is probably needed runs beside the examination, rather than after it.
            let is_saving = seems_dirty && !packs && !is_needless && self.aim_at_host(shared);
            return Ok((!is_saving).then_some(Progress::Running));
        }
        if self.old_prints != self.prints {
            shared.ledger().table.pieces.take_back(self.old.take());
        }
        if packs && self.old.as_ref().is_some_and(|old| old.packs_badly) {
            return self.give_up_packing(shared);
        }
        let is_enough = |old: &Saved<_>| match old.packed_size {
            _ if self.crosses_plain => true,
            Some(_) => packs && (old.on_device.is_some() || !stays_packed),
            None => !packs,
        };
        if self.old.as_ref().is_some_and(is_enough) {
            Ok(Some(Progress::Done))
        } else if packs && !self.crosses_plain {
            self.aim_at_a_frame(shared, stays_packed)
        } else {
            Ok((!self.aim_at_host(shared)).then_some(Progress::NeedsHostMemory(self.frame.size)))
        }
    }

    /// False if the host lacks the memory.
    fn aim_at_host(&mut self, shared: &Shared<P>) -> bool {
        let pieces = &mut shared.ledger().table.pieces;
        pieces.take_back(self.old.take());
        self.target = pieces.host.take(self.frame.size).map(Target::Host);
        self.target.is_some()
    }

    fn aim_at_a_frame(&mut self, shared: &Shared<P>, stays: bool) -> Result<Option<Progress>> {
        self.packed_size = self.packed_size.or(self.old.as_ref().and_then(|old| old.packed_size));
        let Some(packed_size) = self.packed_size else {
            return self.examine(shared, true).map(Some);
        };
        let (plain, size) = (self.frame.size, packed_size.next_multiple_of(shared.back_end.unit()));
        if self.packs_badly() {
            return self.give_up_packing(shared);
        }
        shared.ledger().table.pieces.change(self.row, |piece| piece.packed_frame_size = Some(size));
        let sizes = size..=if stays { size } else { plain };
        let frame = match stays || self.may_take_room {
            true => shared.find_frame(sizes)?,
            false => shared.ledger().table.pieces.spares.take(sizes),
        };
        self.target = frame.map(Target::Packed);
        Ok(self.target.is_none().then_some(Progress::NeedsFrame))
    }

    fn packs_badly(&self) -> bool {
        let most = self.frame.size - self.frame.size / LEAST_SAVED_FRACTION;
        self.packed_size.is_some_and(|size| size >= most)
    }

    fn give_up_packing(&mut self, shared: &Shared<P>) -> Result<Option<Progress>> {
        shared.ledger().table.pieces.change(self.row, |piece| piece.packs = false);
        self.choose_target(shared)
    }

    fn chunks(&self) -> usize {
        self.frame.size.div_ceil(FINGERPRINT_CHUNK) as usize
    }

    fn examine(&mut self, shared: &Shared<P>, measures: bool) -> Result<Progress> {
        let prints_size = (self.chunks() * size_of::<u128>()) as u64;
        let size = prints_size + size_of::<u64>() as u64;
        let Some(results) = shared.ledger().table.pieces.host.take_whole(size) else {
            return Ok(Progress::NeedsHostMemory(size));
        };
        let size_at = measures.then_some(results.start + prints_size);
        // SAFETY: the frame and the range are this trip's until the event has passed.
        let started =
            unsafe { shared.back_end.examine(&self.frame.memory, results.start, size_at) };
        let end =
            started.inspect_err(|_| shared.ledger().table.pieces.host.give([results.clone()]))?;
        self.examination = Some(Examination { results, measures, end });
        Ok(Progress::Running)
    }

    fn read_findings(&mut self, shared: &Shared<P>) -> Result {
        if let Some(Examination { results, measures, end }) = &self.examination
            && shared.back_end.has_passed(end)?
        {
            let first = std::ptr::with_exposed_provenance::<u128>(results.start as usize);
            // SAFETY: the device has finished writing these to this aligned host memory.
            unsafe {
                self.prints = Some(std::slice::from_raw_parts(first, self.chunks()).to_vec());
                self.packed_size = measures.then(|| first.add(self.chunks()).cast::<u64>().read());
            }
            shared.ledger().table.pieces.host.give([results.clone()]);
            self.examination = None;
        }
        Ok(())
    }

    /// Starts to write the target if need be, and tells whether that has finished.
    fn write(&mut self, shared: &Shared<P>) -> Result<bool> {
        let (back_end, frame) = (&shared.back_end, &self.frame);
        if let Some(end) = &self.writing {
            return back_end.has_passed(end);
        }
        match &self.target {
            None => {}
            Some(Target::Packed(packed)) => {
                // SAFETY: both frames are this trip's until it is done, and the size was measured.
                self.writing = Some(unsafe { back_end.pack(&frame.memory, &packed.memory) }?);
            }
            Some(Target::Host(ranges)) => {
                // SAFETY: the ranges are this trip's until it is done, and the owner vouched for their slabs.
                self.writing = Some(unsafe { back_end.save(&frame.memory, ranges) }?);
                let traffic = &mut shared.ledger().traffic;
                traffic.saved += frame.size;
                traffic.crossed += frame.size;
            }
        }
        Ok(false)
    }

    /// Ends a trip that is done or needless.
    pub(crate) fn end(self, shared: &Shared<P>, progress: Progress) {
        let packs_badly = self.packs_badly();
        let Self { row, frame, old, old_prints, prints, packed_size, target, .. } = self;
        // A first copy says nothing of whether the piece will be written again.
        let had_changed = old_prints.is_some() && old_prints != prints;
        let mut ledger = shared.ledger();
        let pieces = &mut ledger.table.pieces;
        let copy = match (prints, target) {
            (Some(prints), Some(Target::Host(on_host))) => Some(Saved {
                prints,
                had_changed,
                packed_size: None,
                packs_badly,
                on_host,
                on_device: None,
            }),
            (Some(prints), Some(Target::Packed(packed))) => {
                let (mut old, on_device) = (old, Some(packed));
                let packed_copy = old.as_mut().filter(|old| old.packed_size.is_some());
                let on_host = packed_copy.map(|it| std::mem::take(&mut it.on_host));
                pieces.take_back(old);
                let on_host = on_host.unwrap_or_default();
                Some(Saved { prints, had_changed, packed_size, packs_badly, on_host, on_device })
            }
            // The old copy keeps the prints of its own bytes, whatever the frame holds now.
            _ => old.zip(old_prints).map(|(old, prints)| {
                let had_changed = old.had_changed && progress != Progress::Done;
                let packs_badly = old.packs_badly || (packs_badly && progress == Progress::Done);
                Saved { prints, had_changed, packs_badly, ..old }
            }),
        };
        let piece = &pieces[row];
        let stays = match progress {
            Progress::Done => piece.is_wanted() && frame.side == FrameSide::Device,
            _ => piece.keepers > 0,
        };
        let mut frame = Some(frame);
        frame.take_if(|_| !stays).into_iter().for_each(|frame| pieces.spares.add(frame));
        drop(ledger);
        shared.end_trip(row, frame, copy);
    }
}
