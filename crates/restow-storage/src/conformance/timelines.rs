//! Checks of timelines, and of the order of submissions.

use alloc::vec::Vec;
use core::time::Duration;

use super::rig::{Outcome, Rig, copy};
use crate::StorageError::TimedOut;
use crate::transfer::PATIENCE;
use crate::{CopyList, Storage, Timeline};

pub(super) fn each_submission_raises_the_timeline<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    let [timeline, other] = [0, 1].map(|queue| rig.queues[queue].timeline().clone());
    ensure!(timeline == *rig.queues[0].timeline(), "a timeline differs from its clone");
    ensure!(timeline != other, "two queues have one timeline");
    let (mut last, other_before) = (timeline.reached()?, other.reached()?);
    for _ in 0..3 {
        let value = rig.submit(0, &CopyList::new(), &[])?.value;
        ensure!(value > last, "a submission after {last} has the value {value}");
        timeline.wait(value, PATIENCE)?;
        last = timeline.reached()?;
        ensure!(
            last == value,
            "the timeline is at {last} after a wait for its last value, {value}"
        );
    }
    for (value, timeout) in [(0, Duration::ZERO), (last, Duration::ZERO), (last, Duration::MAX)] {
        timeline.wait(value, timeout)?;
    }
    ensure!(other.reached()? == other_before, "a submission raised another queue's timeline");
    Ok(())
}

pub(super) fn a_value_never_submitted_is_never_reached<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    let end = rig.submit(0, &CopyList::new(), &[])?;
    for timeout in [Duration::ZERO, Duration::from_millis(5)] {
        refuses!(end.timeline.wait(end.value + 1, timeout), TimedOut, "a wait past the last value");
    }
    Ok(())
}

pub(super) fn a_queue_runs_in_order<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    relay(rig, false)
}

pub(super) fn a_queue_waits_for_another<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    relay(rig, true)
}

/// Passes bytes to and fro between two pages, with no host wait until the end.
fn relay<S: Storage>(rig: &mut Rig<S>, two_queues: bool) -> Outcome {
    let piece = 16 * rig.limits.alignment;
    let pages = [rig.filled(9 * piece)?, rig.filled(9 * piece)?];
    let (mut last, mut queue) = (None, 0);
    for turn in 0..8 {
        let (side, offset) = (turn % 2, turn as u64 * piece);
        queue = if two_queues { side } else { 0 };
        let hop = copy((pages[side], offset), (pages[1 - side], offset + piece), piece);
        let waits = if two_queues { last.as_slice() } else { &[] };
        last = Some(rig.submit(queue, &CopyList::from_iter([hop]), waits)?);
    }
    rig.verify(queue)
}

pub(super) fn a_queues_lock_can_be_taken_again<S: Storage>(rig: &mut Rig<S>) -> Outcome {
    // In the manager's order. A lock that is not re-entrant hangs here.
    let locks = [rig.queues[0].queue_lock(), rig.storage.queue_lock()];
    let hold = |index: usize, work: &mut dyn FnMut()| match &locks[index] {
        Some(lock) => lock.hold(work),
        None => work(),
    };
    let mut results = Vec::new();
    let mut submit = || results.push(rig.queues[0].submit(rig.storage, &CopyList::new(), &[]));
    hold(0, &mut || hold(1, &mut || hold(0, &mut || hold(1, &mut submit))));
    ensure!(matches!(results[..], [Ok(_)]), "one submission under the locks gave {results:?}");
    Ok(())
}
