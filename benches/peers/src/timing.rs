//! Host time on a machine that may be busy.
//!
//! Contenders take turns, round after round, each from a fresh start on the same operations. The
//! operations are timed in short stretches, and each stretch counts at its best round. An
//! interruption is so dropped, while work that an allocator does only now and then is kept: it
//! falls in the same stretch in every round.

use std::time::{Duration, Instant};

use restow_bench::{Op, Player, Refused};

use crate::subjects::Contender;

/// Operations in a stretch: tens of microseconds for the fastest, against tens of nanoseconds for
/// the clock, and less than a scheduler's slice for most.
const STRETCH: usize = 1024;

/// How long a warm-up or a timed part may take in one round. Only allocators that walk their live
/// allocations reach it.
const TIME_BOX: Duration = Duration::from_secs(1);

/// The operations of one timing.
pub(crate) struct Course<'a> {
    pub(crate) slots: usize,
    /// Always run in full, untimed.
    pub(crate) fill: &'a [Op],
    /// Untimed.
    pub(crate) warm_up: &'a [Op],
    pub(crate) timed: &'a [Op],
    /// Whether any part of it gives a fair figure, so that a slow allocator may stop early.
    pub(crate) uniform: bool,
}

/// The time for an allocate and a free.
#[derive(Clone, Copy)]
pub(crate) struct Timing {
    pub(crate) ns: f64,
    /// Whether it ran out of time, and so did only part of the course, once.
    pub(crate) cut_short: bool,
}

/// Times each contender on the course.
pub(crate) fn race(contenders: &[Contender], course: &Course<'_>, rounds: usize) -> Vec<Timing> {
    let lap = |contender| lap(contender, course).unwrap_or_default();
    let mut laps: Vec<_> = contenders.iter().copied().map(lap).collect();
    for _ in 1..rounds {
        for (&contender, (best, _)) in contenders.iter().zip(&mut laps).filter(|(_, lap)| lap.1) {
            best.iter_mut().zip(lap(contender).0).for_each(|(best, time)| *best = time.min(*best));
        }
    }
    let timing = |(best, whole): (Vec<Duration>, bool)| {
        let done = course.timed.iter().take(best.len() * STRETCH);
        let pairs = done.filter(|op| matches!(op, Op::Allocate { .. })).count();
        let ns = best.iter().sum::<Duration>().as_nanos() as f64 / pairs as f64;
        Timing { ns: if pairs == 0 { f64::INFINITY } else { ns }, cut_short: !whole }
    };
    laps.into_iter().map(timing).collect()
}

/// One round: the time of each stretch, and whether the whole course was run.
fn lap(contender: Contender, course: &Course<'_>) -> Result<(Vec<Duration>, bool), Refused> {
    let limit = if course.uniform { TIME_BOX } else { Duration::MAX };
    let mut player = contender.simulated(None, course.slots);
    player.play(course.fill)?;
    let (_, warm) = stretches(&mut *player, course.warm_up, limit)?;
    let (times, whole) = stretches(&mut *player, course.timed, limit)?;
    Ok((times, warm && whole))
}

fn stretches(
    player: &mut dyn Player,
    ops: &[Op],
    limit: Duration,
) -> Result<(Vec<Duration>, bool), Refused> {
    let mut times = Vec::with_capacity(ops.len().div_ceil(STRETCH));
    let began = Instant::now();
    for stretch in ops.chunks(STRETCH) {
        let start = Instant::now();
        if start - began > limit {
            return Ok((times, false));
        }
        player.play(stretch)?;
        times.push(start.elapsed());
    }
    Ok((times, true))
}
