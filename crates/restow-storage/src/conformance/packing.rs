//! Checks of packing, against the host's version of the format. A queue with no kernels only has to say so.

use alloc::vec::Vec;
use alloc::{format, vec};

use fastrand::Rng;
use restow_packing::{fill_with_hard_cases, measure, pack, same_tiles, unpack};

use super::rig::{Outcome, Rig, Why, same_bytes};
use crate::packing::{Contents, PACKED_ALIGNMENT, PackJob, TILE, bound};
use crate::transfer::{PATIENCE, download, upload};
use crate::{Memory, PageId, Storage, StorageError, StorageRange, Timeline, Wait};

/// Every range under test has at least this many bytes on each side, which must not change.
const MARGIN: u64 = 256;

/// A range in a device page of its own, and what that page held at first.
struct Placed {
    range: StorageRange,
    page_bytes: Vec<u8>,
}

impl Placed {
    fn new<S: Storage>(rig: &mut Rig<S>, bytes: &[u8], misalignment: u64) -> Outcome<Self> {
        let (offset, size) = (MARGIN + misalignment, bytes.len() as u64);
        let mut page_bytes =
            rig.pattern((offset + size + MARGIN).next_multiple_of(rig.limits.alignment));
        page_bytes[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        let page = rig.page(page_bytes.len() as u64, Memory::Device)?;
        let placed = Self { range: StorageRange::new(page, offset, size), page_bytes };
        upload(rig.storage, rig.queues[0], placed.page(), &placed.page_bytes)?;
        Ok(placed)
    }

    /// Room that holds no zeros, so that a kernel cannot count on them.
    fn room<S: Storage>(rig: &mut Rig<S>, size: u64, misalignment: u64) -> Outcome<Self> {
        Self::new(rig, &vec![0xff; size as usize], misalignment)
    }

    fn page(&self) -> StorageRange {
        StorageRange::new(self.range.page, 0, self.page_bytes.len() as u64)
    }

    /// The bytes of the range now, if no others have changed.
    fn read<S: Storage>(mut self, rig: &mut Rig<S>) -> Outcome<Vec<u8>> {
        let found = download(rig.storage, rig.queues[0], self.page())?;
        let inside = self.range.offset as usize..self.range.end() as usize;
        self.page_bytes[inside.clone()].copy_from_slice(&found[inside.clone()]);
        same_bytes(&found, &self.page_bytes, "the page around a job's range")?;
        Ok(found[inside].to_vec())
    }
}

fn run<S: Storage>(rig: &mut Rig<S>, jobs: &[PackJob]) -> Outcome<Vec<u64>> {
    let submission = rig.queues[0].submit_packing(rig.storage, jobs, &[])?;
    rig.queues[0].timeline().wait(submission.value, PATIENCE)?;
    submission.sizes.get()?.ok_or_else(|| Why("finished jobs have no sizes".into()))
}

fn packs_bytes<S: Storage>(rig: &mut Rig<S>) -> Outcome<bool> {
    Ok(rig.queues[0].start_packing()? && rig.has_bytes)
}

fn hard_cases(seed: u64, size: u64) -> Vec<u8> {
    let mut plain = vec![0; size as usize];
    fill_with_hard_cases(seed, &mut plain);
    plain
}

pub(super) fn kernels_agree_with_the_host<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    if !packs_bytes(rig)? {
        return Ok(());
    }
    let edges = [1, 2, 3, 5, TILE - 1, TILE, TILE + 1, 8 * TILE, 8 * TILE + 2];
    for seed in 0..rig.packing_cases {
        let rng = &mut Rng::with_seed(seed);
        let size = edges.get(seed as usize).copied().unwrap_or_else(|| rng.u64(1..80 * TILE));
        compare(rig, &hard_cases(seed, size), rng)
            .map_err(|Why(why)| Why(format!("with seed {seed} and {size} bytes, {why}")))?;
    }
    for contents in Contents::ALL {
        let mut plain = vec![0; 20 * TILE as usize];
        contents.fill(1, &mut plain);
        compare(rig, &plain, &mut Rng::with_seed(1))
            .map_err(|Why(why)| Why(format!("with {contents:?}, {why}")))?;
    }
    Ok(())
}

/// Packs on each side and unpacks on the other, at random alignments.
fn compare<S: Storage>(rig: &mut Rig<S>, plain: &[u8], rng: &mut Rng) -> Outcome {
    let (size, plain_size) = (measure(plain), plain.len() as u64);
    let mut by_host = vec![0; size as usize];
    pack(plain, &mut by_host).expect("the size was measured");

    let mut any_start = || [0, 4 * rng.u64(..8), rng.u64(..32)][rng.usize(..3)];
    let (source, target) =
        (Placed::new(rig, plain, any_start())?, Placed::room(rig, plain_size, any_start())?);
    let mut word_start = || PACKED_ALIGNMENT * rng.u64(..8);
    let (given, room) =
        (Placed::new(rig, &by_host, word_start())?, Placed::room(rig, size, word_start())?);
    let jobs = [
        PackJob::Measure { plain: source.range },
        PackJob::Unpack { packed: given.range, plain: target.range },
        // Its source is what the job before has written.
        PackJob::Pack { plain: target.range, packed: room.range },
    ];
    let sizes = run(rig, &jobs)?;
    same_bytes(&target.read(rig)?, plain, "what the device unpacked")?;
    ensure!(sizes == [size; 2], "the sizes are {sizes:?}, and the host's is {size}");

    let (by_device, mut again) = (room.read(rig)?, vec![0; plain.len()]);
    ensure!(same_tiles(&by_device, &by_host, plain.len()), "the packed tiles are not the host's");
    unpack(&by_device, &mut again).map_err(|error| Why(format!("{error}")))?;
    same_bytes(&again, plain, "what the device packed")?;
    rig.clear()
}

pub(super) fn packing_stays_within_too_little_room<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    if !packs_bytes(rig)? {
        return Ok(());
    }
    let plain = hard_cases(1, 40 * TILE + 6);
    let (size, source) = (measure(&plain), Placed::new(rig, &plain, 0)?);
    for room in [1, 100, size / 2 + 1, size - 1] {
        let room = Placed::room(rig, room, 0)?;
        let sizes = run(rig, &[PackJob::Pack { plain: source.range, packed: room.range }])?;
        ensure!(sizes == [size], "with too little room the size is {sizes:?}, not {size}");
        room.read(rig)?;
    }
    Ok(())
}

pub(super) fn unpacking_any_bytes_stays_within_its_ranges<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    if !packs_bytes(rig)? {
        return Ok(());
    }
    let (plain, rng) = (hard_cases(2, 60 * TILE + 6), &mut Rng::with_seed(2));
    let mut packed = vec![0; measure(&plain) as usize];
    pack(&plain, &mut packed).expect("the size was measured");
    for _ in 0..150 {
        packed[rng.usize(..61 * 8)] = [rng.u8(..), rng.u8(..5)][rng.usize(..2)];
    }
    for size in [4, 200, packed.len()] {
        let damaged = Placed::new(rig, &packed[..size], 0)?;
        let target = Placed::room(rig, plain.len() as u64, 0)?;
        run(rig, &[PackJob::Unpack { packed: damaged.range, plain: target.range }])?;
        target.read(rig)?;
    }
    Ok(())
}

pub(super) fn packing_waits_for_another_queue_and_keeps_its_sizes<S: Storage>(
    rig: &mut Rig<S>,
) -> Outcome {
    if !packs_bytes(rig)? || !rig.queues[1].start_packing()? {
        return Ok(());
    }
    let mut plain = vec![0; 50 * TILE as usize];
    Contents::Bf16.fill(3, &mut plain);
    let plain_size = plain.len() as u64;
    let (source, target) = (Placed::new(rig, &plain, 0)?, Placed::room(rig, plain_size, 0)?);
    let packed = Placed::room(rig, bound(plain_size), 0)?.range;

    let job = PackJob::Pack { plain: source.range, packed };
    let first = rig.queues[1].submit_packing(rig.storage, &[job], &[])?;
    let waits = [Wait { timeline: rig.queues[1].timeline().clone(), value: first.value }];
    let job = PackJob::Unpack { packed, plain: target.range };
    rig.queues[0].submit_packing(rig.storage, &[job], &waits)?;
    same_bytes(&target.read(rig)?, &plain, "what was unpacked after another queue")?;

    // Sizes that are dropped at once must leave the first submission's alone.
    let jobs = [PackJob::Measure { plain: StorageRange { size: 7, ..source.range } }; 3];
    for _ in 0..4 {
        let value = rig.queues[1].submit_packing(rig.storage, &jobs, &[])?.value;
        rig.queues[1].timeline().wait(value, PATIENCE)?;
    }
    let sizes = first.sizes.get()?;
    ensure!(sizes == Some(vec![measure(&plain)]), "an earlier size has become {sizes:?}");
    Ok(())
}

pub(super) fn bad_jobs_are_refused_whole<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    let size = (4 * TILE).next_multiple_of(rig.limits.alignment);
    let (page, on_host) = (rig.filled(size)?, rig.page(size, Memory::Readback)?);
    let at = |offset, size| StorageRange::new(page, offset, size);
    let plain = at(0, TILE);
    let good = PackJob::Pack { plain, packed: at(TILE, 2 * TILE) };
    if !rig.queues[0].start_packing()? {
        let submitted = rig.queues[0].submit_packing(rig.storage, &[good], &[]);
        refuses!(submitted, StorageError::Unsupported(_), "packing with no kernels");
        return Ok(());
    }
    for bad in [
        PackJob::Measure { plain: at(0, 0) },
        PackJob::Measure { plain: at(size - 1, 2) },
        PackJob::Measure { plain: at(u64::MAX, 2) },
        PackJob::Measure { plain: StorageRange { page: on_host, ..plain } },
        PackJob::Measure { plain: StorageRange { page: PageId(u64::MAX), ..plain } },
        PackJob::Pack { plain, packed: at(TILE + 2, TILE) },
        PackJob::Pack { plain, packed: at(TILE - 4, TILE) },
        PackJob::Unpack { packed: at(size - 4, 8), plain },
    ] {
        let submitted = rig.queues[0].submit_packing(rig.storage, &[good, bad], &[]);
        refuses!(submitted, StorageError::Invalid(_), "{bad:?}");
    }
    ensure!(run(rig, &[])?.is_empty(), "no jobs have found a size");
    rig.verify(0)
}
