//! The stable layout: nothing moves. When no hole fits, it tries these in order:
//!
//! 1. new pieces that make a hole fit, within the slack;
//! 2. a free window of a view that it has, which calls no driver;
//! 3. a new view of holes, after new pieces for what those lack;
//! 4. that again, once the other class has given up its idle pieces;
//! 5. a hole of the other class.
//!
//! A stitched block's parts become holes again where they were. So where blocks lie depends only on
//! what is live, and a step that repeats finds the views that it made last time.

use restow_storage::{Limits, StorageError};

use crate::backing::{Gap, Grant};
use crate::fit::Fit;
use crate::job::Job;
use crate::plan::stitch::{Holes, Lacking};
use crate::space::{BlockId, Class, Space};

/// Stitching maps memory a second time. With less slack, it does so to save next to nothing.
const SLACK: f64 = 0.01;
/// The slack is at least this many of the device's smallest pieces, for the same reason.
const LEAST_SLACK_UNITS: u64 = 2;
/// A piece is about this fraction of the pool. A piece costs the driver the same at any size, and
/// holes within one cannot be stitched: twice the size halves the calls and doubles that waste.
const PIECE_FRACTION: u64 = 256;
/// A piece is at most this many of the smallest. A model's tensors do not grow with its depth, so in a
/// large pool a larger piece would swallow whole holes.
const LARGEST_PIECE_UNITS: u64 = 8;
/// Sizes are rounded up to this many steps for each power of two, and by at most this many bytes. A
/// tensor that grows a little then fits the hole of the one before it, where it would be stitched.
const SIZE_STEPS: u64 = 128;
const LARGEST_STEP: u64 = 256 << 10;
/// Views are kept up to this count, and up to this many times the pool's bytes. A step that needs
/// more than either maps some again each time.
const MOST_VIEWS: usize = 1024;
const MOST_VIEW_TIMES: u64 = 8;

#[derive(Debug)]
pub(crate) struct Stable {
    pub(crate) slack: f64,
}

impl Stable {
    pub(crate) fn new() -> Self {
        Self { slack: SLACK }
    }

    /// Blocks of up to half the smallest piece have a span of their own. Nothing moves, so among large
    /// ones each that outlived its neighbours would keep a whole piece from being stitched or released.
    pub(crate) fn small_size(limits: &Limits) -> u64 {
        limits.min_page_size / 2
    }

    #[inline]
    pub(crate) fn take(space: &mut Space, fit: Fit) -> Option<BlockId> {
        space.take_in(space.class_of(fit.size), rounded(fit))
    }

    pub(crate) fn reserve(
        &self,
        job: &mut Job<'_>,
        fit: Fit,
    ) -> Result<Option<BlockId>, StorageError> {
        let (class, asked, fit) = (job.space.class_of(fit.size), fit, rounded(fit));
        let mut block = self.place(job, class, fit)?;
        if block.is_none() {
            let before = job.reserved();
            job.backing.remove_idle_pieces(job.space, job.host, class.other())?;
            if job.reserved() < before {
                block = self.place(job, class, fit)?;
            }
        }
        Ok(block.or_else(|| job.space.take_anywhere(asked)))
    }

    /// Releases every idle piece and unused view, and forgets the peak.
    pub(crate) fn trim(job: &mut Job<'_>) -> Result<(), StorageError> {
        job.space.restart_peak();
        job.backing.views.release_down_to(0, 0, job.host);
        job.backing.remove_idle_pieces(job.space, job.host, Class::Large)?;
        job.backing.remove_idle_pieces(job.space, job.host, Class::Small)
    }

    fn place(
        &self,
        job: &mut Job<'_>,
        class: Class,
        fit: Fit,
    ) -> Result<Option<BlockId>, StorageError> {
        if job.backing.open_span(job.space, job.host, class)? == Grant::Refused
            || !job.space.page(job.backing.span(class).page).is_open()
        {
            return Ok(None);
        }
        if let Some((gap, bytes)) = gap_for(job, class, fit)
            && (class == Class::Small || self.is_within_slack(job, fit, bytes))
            && grow(job, class, fit, gap, bytes)? == Grant::Granted(())
            && let Some(block) = job.space.take_in(class, fit)
        {
            return Ok(Some(block));
        }
        if class == Class::Small {
            return Ok(None);
        }
        let block = stitch(job, fit)?;
        let most_bytes = job.reserved().saturating_mul(MOST_VIEW_TIMES);
        job.backing.views.release_down_to(MOST_VIEWS, most_bytes, job.host);
        Ok(block)
    }

    fn is_within_slack(&self, job: &Job<'_>, fit: Fit, bytes: u64) -> bool {
        let peak = job.space.peak.max(job.space.live + fit.size);
        let slack = ((peak as f64 * self.slack) as u64).max(LEAST_SLACK_UNITS * job.backing.unit());
        let added = bytes.next_multiple_of(piece_size(job, Class::Large, fit));
        job.reserved() + added <= peak.saturating_add(slack)
    }
}

#[inline]
fn rounded(fit: Fit) -> Fit {
    let mask = ((1 << fit.size.ilog2()) / SIZE_STEPS).clamp(1, LARGEST_STEP) - 1;
    Fit { size: (fit.size + mask) & !mask, ..fit }
}

/// Stitches a large block, unless growing for that makes one hole fit.
fn stitch(job: &mut Job<'_>, fit: Fit) -> Result<Option<BlockId>, StorageError> {
    let mut holes = Holes::of(job.space, job.backing);
    if let Some((view, window)) = holes.in_a_view(job.backing, fit) {
        return Ok(Some(job.backing.views.stitch(job.space, view, &window, fit.owner)));
    }
    let may_start_anywhere = job.space.span(fit) == fit.size;
    let mut window = loop {
        let span = job.backing.span(Class::Large);
        let bytes = match holes.gather(span, fit, may_start_anywhere) {
            Ok(window) => break window,
            Err(Lacking(bytes)) => bytes,
        };
        let largest = || span.gaps(job.space).max_by_key(|gap| gap.size);
        let Some(gap) = gap_for(job, Class::Large, fit).map(|(gap, _)| gap).or_else(largest) else {
            return Ok(None);
        };
        let grown = grow(job, Class::Large, fit, gap, bytes)?;
        let block = job.space.take_in(Class::Large, fit);
        if block.is_some() || grown == Grant::Refused {
            return Ok(block);
        }
        holes = Holes::of(job.space, job.backing);
    };
    let view = job.backing.add_view(job.host, &mut window)?.ok();
    Ok(view.map(|view| job.backing.views.stitch(job.space, view, &window, fit.owner)))
}

/// The first gap that would hold a block with the holes beside it, and how much of it that takes.
/// Taking the first keeps the pool at low addresses, however often it is trimmed.
fn gap_for(job: &Job<'_>, class: Class, fit: Fit) -> Option<(Gap, u64)> {
    let size = job.space.span(fit);
    let mut gaps = job.backing.span(class).gaps(job.space);
    let gap = gaps.find(|gap| gap.before + gap.size + gap.after >= size)?;
    Some((gap, size.saturating_sub(gap.before).clamp(1, gap.size)))
}

fn piece_size(job: &Job<'_>, class: Class, fit: Fit) -> u64 {
    let (unit, pool) = (job.backing.unit(), job.reserved().max(job.space.live + fit.size));
    let most = if class == Class::Small { 1 } else { LARGEST_PIECE_UNITS };
    (pool / PIECE_FRACTION / unit).clamp(1, most.min(job.backing.limits.max_page_size / unit))
        * unit
}

/// Puts pieces behind at least the first `bytes` of a gap, or all of it.
fn grow(
    job: &mut Job<'_>,
    class: Class,
    fit: Fit,
    gap: Gap,
    bytes: u64,
) -> Result<Grant<()>, StorageError> {
    let (unit, mut piece) = (job.backing.unit(), piece_size(job, class, fit));
    let (bytes, mut most) = (bytes.min(gap.size), gap.size);
    // The limit may cost a call to the driver. It is only asked for to save many that would be in vain.
    if bytes > piece {
        most =
            most.min(job.host.limit(job.reserved()).saturating_sub(job.reserved()) / unit * unit);
    }
    let mut added = 0;
    while added < bytes && bytes <= most {
        let size = piece.min(most - added);
        match job.backing.add_piece(job.space, job.host, class, (gap.offset + added, size))? {
            Grant::Granted(()) => added += size,
            Grant::Refused if size > unit => piece = unit,
            Grant::Refused => break,
        }
    }
    Ok(if added < bytes { Grant::Refused } else { Grant::Granted(()) })
}
