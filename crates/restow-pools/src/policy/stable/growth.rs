//! Finds a gap for a block's new memory, and puts pieces behind it, all or none.

use alloc::vec::Vec;

use restow_storage::{StorageError, StorageRange};

use super::sizes::Sizes;
use crate::backing::{Grant, Part, Span, Tier};
use crate::fit::Fit;
use crate::job::Job;
use crate::space::BlockRow;

/// Which free memory beside a gap a block may use.
#[derive(Clone, Copy, Debug)]
pub(super) enum Reuse {
    /// The holes on both sides.
    Holes,
    /// Only what the block before it has left of its last unit.
    LastUnit,
    Nothing,
}

/// The new memory at the start of a gap that makes room for one block.
#[derive(Clone, Copy, Debug)]
pub(super) struct Growth {
    sizes: Sizes,
    pub(super) fit: Fit,
    /// Where the block will start, which may be before the gap.
    start: u64,
    /// The part of the gap that the block will reach, which may end within a unit.
    range: StorageRange,
}

impl Growth {
    /// In the span for the block's size.
    pub(super) fn new(job: &Job<'_>, sizes: Sizes, fit: Fit, reuse: Reuse) -> Option<Self> {
        Self::in_tier(job, sizes, (sizes.tier(fit.size), fit), reuse)
    }

    /// Chooses the first gap that holds the block. That keeps the pool at low addresses, however often
    /// it is trimmed.
    pub(super) fn in_tier(
        job: &Job<'_>,
        sizes: Sizes,
        (tier, fit): (Tier, Fit),
        reuse: Reuse,
    ) -> Option<Self> {
        let (span, grain) = (open_span(job, tier)?, sizes.grain(tier));
        span.gaps(job.space).find_map(|gap| {
            let (before, after) = match reuse {
                Reuse::Holes => (gap.before, gap.after),
                Reuse::Nothing => (0, 0),
                Reuse::LastUnit => {
                    let last_piece = gap.offset - span.edge_before(gap.offset.saturating_sub(1));
                    let shares = gap.before < sizes.unit && last_piece <= sizes.unit;
                    (if shares { gap.before } else { 0 }, 0)
                }
            };
            let start = sizes.start(gap.offset - before, fit);
            let end = start.checked_add(fit.size)?;
            let size = end.saturating_sub(gap.offset).clamp(1, gap.size);
            let range = StorageRange::new(span.id, gap.offset, size);
            let fits =
                end <= gap.offset + gap.size + after && size.next_multiple_of(grain) <= gap.size;
            fits.then_some(Self { sizes, fit, start, range })
        })
    }

    /// How much the pool would grow.
    pub(super) fn bytes(&self) -> u64 {
        self.range.size.next_multiple_of(self.sizes.grain(self.sizes.tier(self.fit.size)))
    }

    /// Adds the pieces and takes the block. `None` if the host refuses.
    pub(super) fn place(
        self,
        job: &mut Job<'_>,
        is_lasting: bool,
    ) -> Result<Option<BlockRow>, StorageError> {
        let hole = add_pieces(job, self.sizes, (self.range, self.fit), is_lasting)?.ok();
        Ok(hole.map(|hole| job.space.take_part(hole, self.start, self.fit.size)))
    }
}

/// Adds up to `bytes` for a block that will be stitched: in the gap that would hold the whole block, or
/// if the spans are short of addresses, in their largest.
pub(super) fn add_anywhere(
    job: &mut Job<'_>,
    sizes: Sizes,
    fit: Fit,
    bytes: u64,
) -> Result<Grant<()>, StorageError> {
    let largest_gap = || {
        let spans = [Tier::Medium, Tier::Large].into_iter().filter_map(|tier| open_span(job, tier));
        let gaps = spans.flat_map(|span| {
            span.gaps(job.space).map(|gap| StorageRange::new(span.id, gap.offset, gap.size))
        });
        let grain = sizes.grain(sizes.tier(fit.size));
        let whole = gaps.map(|gap| StorageRange { size: gap.size - gap.size % grain, ..gap });
        whole.filter(|gap| gap.size > 0).max_by_key(|gap| gap.size)
    };
    let for_block = Growth::new(job, sizes, fit, Reuse::Holes).map(|growth| growth.range);
    let Some(gap) = for_block.or_else(largest_gap) else { return Ok(Grant::Refused) };
    let range = StorageRange { size: gap.size.min(bytes), ..gap };
    let added = add_pieces(job, sizes, (range, fit), false)?;
    Ok(added.ok().map_or(Grant::Refused, |_| Grant::Granted(())))
}

fn open_span<'a>(job: &'a Job<'_>, tier: Tier) -> Option<&'a Span> {
    job.backing.span(tier).filter(|span| job.space.page(span.page).is_open())
}

/// Puts pieces behind a range at the start of a gap, and returns the hole that they lie in.
fn add_pieces(
    job: &mut Job<'_>,
    sizes: Sizes,
    (range, fit): (StorageRange, Fit),
    is_lasting: bool,
) -> Result<Grant<BlockRow>, StorageError> {
    let grain = sizes.grain(sizes.tier(fit.size));
    let (held, bytes) = (job.reserved(), range.size.next_multiple_of(grain));
    let mut cut = sizes.cut(range.size, held + bytes, is_lasting);
    if sizes.standard.is_some() {
        cut = alloc::vec![grain; (bytes / grain) as usize];
    } else if cut.len() > 1 && job.host.limit(held) < held + bytes {
        // The limit may be the driver's estimate, which can be too low. So the host is still asked, but
        // for as much at once as a piece can be, so that a refusal costs few calls.
        cut = sizes.cut_coarsely(bytes);
    }
    let (mut added, mut around, mut offset) = (Vec::new(), Grant::Refused, range.offset);
    for size in cut {
        let piece = StorageRange::new(range.page, offset, size);
        match (job.backing.add_piece(job.space, job.host, piece)?, around) {
            (Grant::Refused, Grant::Granted(hole)) => {
                let added = added.into_iter().map(|range| Part { hole, range }).collect();
                job.backing.remove_pieces(job.space, job.host, added, u64::MAX)?;
                return Ok(Grant::Refused);
            }
            (Grant::Refused, Grant::Refused) => break,
            (hole, _) => around = hole,
        }
        added.push(piece);
        offset = piece.end();
    }
    Ok(around)
}
