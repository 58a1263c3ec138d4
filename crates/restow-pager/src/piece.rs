//! One piece: where its bytes are, where they should be, and so what must happen to it next.
//!
//! A piece may hold parts of several allocations. It should be plain on the device while any of those
//! should, or else packed on the device while any of those should, or else on the host.

use std::ops::Range;

use restow_storage::paging::{FrameSide, Paging, PieceId};

use crate::frames::Frame;
use crate::stamps::Stamps;

/// Until a piece has been measured, it is expected to pack to this many eighths.
const EXPECTED_EIGHTHS: u64 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Backed(FrameSide),
    Vacant,
    /// The [mover](crate::mover) has its frame and its copy.
    Travelling,
}

/// The bytes that a piece had when it last left. They lie on the host, on the device, or on both.
#[derive(Debug)]
pub(crate) struct Saved<F> {
    pub(crate) prints: Vec<u128>,
    /// Whether those bytes differed from the copy before.
    pub(crate) had_changed: bool,
    /// `None` if the bytes are plain.
    pub(crate) packed_size: Option<u64>,
    /// Whether they are plain because they do not pack.
    pub(crate) packs_badly: bool,
    pub(crate) on_host: Vec<Range<u64>>,
    /// Only packed bytes lie here.
    pub(crate) on_device: Option<Frame<F>>,
}

pub(crate) struct Piece<P: Paging> {
    pub(crate) id: PieceId,
    pub(crate) place: Place,
    /// How many allocations lie in it, and how many of those have bytes that must be kept.
    pub(crate) owners: u32,
    pub(crate) keepers: u32,
    /// How many of them should be plain on the device, and how many packed there.
    pub(crate) wanted_by: u32,
    pub(crate) packed_by: u32,
    /// Whether it is packed when it leaves.
    pub(crate) packs: bool,
    /// The size of the frame that its packed bytes needed when it was last measured.
    pub(crate) packed_frame_size: Option<u64>,
    /// Whether a launch is waiting for it.
    pub(crate) is_urgent: bool,
    /// Whether it must leave its host frame, even though it is wanted.
    pub(crate) must_leave: bool,
    /// The number of the last free in it, while work that the pager was not told of may still use it.
    pub(crate) unfinished_free: Option<u64>,
    pub(crate) copy: Option<Saved<P::Frame>>,
    /// Whether its copy [had changed](Saved::had_changed), if it has one. This is known during a trip too.
    pub(crate) had_changed: Option<bool>,
    /// The last uses of the allocations that have been evicted from it or freed.
    pub(crate) stamps: Stamps<P::Event>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    /// Backed, and to give up its frame as soon as its uses have finished.
    Leaving,
    /// Backed with device memory that may be taken when another piece needs it.
    Idle,
    /// Backed and not wanted, but work that the pager was not told of may be using it.
    Lingering,
    /// Vacant, with packed bytes on the device that should go to the host.
    Sending,
    /// Vacant, with bytes on the host that should come to the device.
    Loading,
    /// Vacant and wanted, with packed bytes on the device or with no bytes yet.
    Filling,
}

pub(crate) const QUEUES: usize = 6;

/// Sums over pieces, by where they are or are going.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Sum {
    /// Plain on the device.
    Plain,
    /// The frames of packed bytes on the device.
    Packed,
    /// Only on the host: by the pieces' own sizes, and as they lie there.
    Away,
    AwayAsStored,
    /// With bytes that must be kept, wherever they are.
    Live,
    /// With allocations in them, and no frame of their own.
    Vacant,
    /// Due on the host or nowhere, and not there yet.
    Leaving,
    /// On a trip, although all their allocations have been freed.
    Abandoned,
}

pub(crate) const SUMS: usize = 8;

impl<P: Paging> Piece<P> {
    pub(crate) fn new(id: PieceId, place: Place) -> Self {
        Self {
            id,
            place,
            owners: 0,
            keepers: 0,
            wanted_by: 0,
            packed_by: 0,
            packs: false,
            packed_frame_size: None,
            is_urgent: false,
            must_leave: false,
            unfinished_free: None,
            copy: None,
            had_changed: None,
            stamps: Stamps::default(),
        }
    }

    /// Whether it should have a frame of its own. A piece that does not pack stays plain.
    pub(crate) fn is_wanted(&self) -> bool {
        self.wanted_by > 0 || (self.packed_by > 0 && !self.packs)
    }

    pub(crate) fn queue(&self) -> Option<Queue> {
        let copy = self.copy.as_ref();
        let is_at_hand = copy.is_some_and(|copy| copy.on_device.is_some());
        match self.place {
            Place::Travelling => None,
            Place::Backed(_) if self.is_wanted() && !self.must_leave => None,
            Place::Backed(_) if self.unfinished_free.is_some() => Some(Queue::Lingering),
            Place::Backed(FrameSide::Device) if self.owners == 0 => Some(Queue::Idle),
            Place::Backed(_) => Some(Queue::Leaving),
            Place::Vacant if self.is_wanted() && (is_at_hand || copy.is_none()) => {
                Some(Queue::Filling)
            }
            Place::Vacant if self.is_wanted() => Some(Queue::Loading),
            Place::Vacant if is_at_hand => (self.packed_by == 0).then_some(Queue::Sending),
            Place::Vacant => self.stays_packed().then_some(Queue::Loading),
        }
    }

    /// Whether its packed bytes should be on the device. If it had to leave plain, it stays away.
    fn stays_packed(&self) -> bool {
        let is_packed = self.copy.as_ref().is_some_and(|copy| copy.packed_size.is_some());
        self.packed_by > 0 && self.packs && (is_packed || self.place != Place::Vacant)
    }

    /// Whether its packed frame, if it has one, is of no more use.
    pub(crate) fn has_needless_frame(&self) -> bool {
        let is_on_host = self.copy.as_ref().is_some_and(|copy| !copy.on_host.is_empty());
        let is_needless = match self.place {
            Place::Backed(_) => self.is_wanted(),
            _ => is_on_host && !self.is_wanted(),
        };
        is_needless && !self.stays_packed()
    }

    /// Whether work may be launched on it.
    pub(crate) fn is_settled(&self) -> bool {
        matches!(self.place, Place::Backed(_)) && !self.must_leave
    }

    pub(crate) fn is_served_from_host(&self) -> bool {
        self.place == Place::Backed(FrameSide::Host) && !self.must_leave
    }

    /// Whether it will probably have to be copied when it leaves.
    pub(crate) fn seems_dirty(&self) -> bool {
        self.had_changed != Some(false)
    }

    /// The bytes that it takes, or is expected to take, once it has left.
    pub(crate) fn stored_size(&self) -> u64 {
        let expected = self.id.size / 8 * EXPECTED_EIGHTHS;
        if self.packs { self.packed_frame_size.unwrap_or(expected) } else { self.id.size }
    }

    /// What it adds to each [`Sum`].
    pub(crate) fn shares(&self) -> [u64; SUMS] {
        let (is_plain, is_packed) =
            (self.is_wanted() && !self.is_served_from_host(), self.stays_packed());
        let is_away = self.keepers > 0 && !is_plain && !is_packed;
        let (size, stored) = (self.id.size, self.stored_size());
        let is_leaving = matches!(self.queue(), Some(Queue::Leaving | Queue::Sending))
            || (self.place == Place::Travelling && !self.is_wanted());
        [
            (is_plain, size),
            (is_packed, stored),
            (is_away, size),
            (is_away, stored),
            (self.keepers > 0, size),
            (self.place == Place::Vacant && self.owners > 0, size),
            (is_leaving && !is_packed, size),
            (self.place == Place::Travelling && self.owners == 0, size),
        ]
        .map(|(counts, bytes)| bytes * u64::from(counts))
    }
}
