//! The suite that every back end passes: the rules of [`Storage`], [`CopyQueue`] and their timelines.
//!
//! To check a [`CopyRecorder`](crate::CopyRecorder), give the suite a queue that records each list
//! into a command buffer and submits it.
//!
//! ```
//! use restow_storage::{conformance::Suite, host::HostStorage};
//!
//! let mut storage = HostStorage::new();
//! let (mut queue, mut other) = (storage.queue(), storage.queue());
//! Suite::new().run(&mut storage, &mut queue, &mut other)?;
//! # Ok::<(), restow_storage::conformance::Failure>(())
//! ```

/// Fails the check unless a condition holds.
macro_rules! ensure {
    ($holds:expr, $($why:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::conformance::rig::Why(alloc::format!($($why)+)));
        }
    };
}

/// Fails the check unless a call gives an error that matches a pattern.
macro_rules! refuses {
    ($call:expr, $error:pat, $($what:tt)+) => {
        let result = $call.map(drop);
        ensure!(
            matches!(result, Err($error)),
            "{} gave {result:?}, not {}", format_args!($($what)+), stringify!($error)
        );
    };
}

mod arena;
mod copies;
mod mappings;
mod packing;
mod pages;
mod rig;
mod timelines;

use alloc::string::String;

use crate::{CopyQueue, Storage};
use rig::{Outcome, Rig};

/// The first rule that a back end broke.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the back end fails the check `{check}`: {why}")]
#[non_exhaustive]
pub struct Failure {
    /// The name of the check.
    pub check: &'static str,
    /// What was done, and what came of it.
    pub why: String,
}

/// The conformance suite.
#[derive(Clone, Debug)]
#[must_use]
pub struct Suite {
    without_bytes: bool,
    packing_cases: u64,
}

impl Default for Suite {
    fn default() -> Self {
        Self { without_bytes: false, packing_cases: 16 }
    }
}

impl Suite {
    /// The whole suite.
    pub fn new() -> Self {
        Self::default()
    }

    /// For a back end that holds no bytes. It must refuse every mapping, and keep every other rule.
    pub fn without_bytes(self) -> Self {
        Self { without_bytes: true, ..self }
    }

    /// How many seeded ranges the kernels that pack are compared with the host on. The default is 16.
    pub fn packing_cases(self, packing_cases: u64) -> Self {
        Self { packing_cases, ..self }
    }

    /// Runs every check, blocking on the device. The two queues have different timelines, and may
    /// share a device queue. The storage must allow 8 driver allocations, and have 32 MiB to spare.
    ///
    /// # Errors
    /// The first check that fails. Its pages are then left, since work may still use them.
    pub fn run<S: Storage>(
        &self,
        storage: &mut S,
        queue: &mut dyn CopyQueue<S>,
        other_queue: &mut dyn CopyQueue<S>,
    ) -> Result<(), Failure> {
        macro_rules! named {
            ($($module:ident::$check:ident,)+) => {
                [$((stringify!($check), $module::$check as fn(&mut Rig<S>) -> Outcome),)+]
            };
        }
        let checks = named![
            pages::limits_agree_with_each_other,
            pages::ids_are_never_reused,
            pages::bad_sizes_are_refused,
            pages::no_more_than_the_room_is_taken,
            pages::the_count_of_allocations_is_enforced,
            timelines::each_submission_raises_the_timeline,
            timelines::a_value_never_submitted_is_never_reached,
            mappings::only_what_the_limits_allow_is_mapped,
            copies::copies_move_their_bytes_and_no_others,
            copies::each_wave_sees_the_one_before,
            copies::a_bad_list_is_refused_whole,
            pages::shared_pages_keep_their_own_bytes,
            mappings::writes_reach_the_device,
            mappings::plain_readback_is_copied_from_and_mapped_beside_work,
            mappings::conflicting_uses_are_refused,
            mappings::mappings_outlive_their_page,
            timelines::a_queue_runs_in_order,
            timelines::a_queues_lock_can_be_taken_again,
            timelines::a_queue_waits_for_another,
            packing::bad_jobs_are_refused_whole,
            packing::kernels_agree_with_the_host,
            packing::packing_stays_within_too_little_room,
            packing::unpacking_any_bytes_stays_within_its_ranges,
            packing::packing_waits_for_another_queue_and_keeps_its_sizes,
            arena::an_arena_exists_only_where_the_limits_say,
            arena::an_arena_keeps_its_bytes_as_it_grows_and_shrinks,
        ];
        let mut rig =
            Rig::new(storage, [queue, other_queue], !self.without_bytes, self.packing_cases);
        checks.into_iter().try_for_each(|(check, run)| {
            run(&mut rig).and_then(|()| rig.clear()).map_err(|why| Failure { check, why: why.0 })
        })
    }
}
