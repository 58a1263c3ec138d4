//! Runs a call of the driver once the allocations that it names are on the device.

use hashbrown::HashSet;
use restow_cuda::{CudaDevice, CudaEvent};
use restow_pager::{AllocationId, Allocations, Launch, Purpose};
use restow_watch::{Kind, Work, captures};

use super::paged::{self, Paged};
use super::{books, operations, tables};
use crate::failure::{Failure, Result, Status, say};
use crate::stream_name::StreamName;
use crate::waiting;

const CUDA_ERROR_OUT_OF_MEMORY: u32 = 2;
const CUDA_ERROR_ILLEGAL_ADDRESS: u32 = 700;
pub(crate) const CUDA_ERROR_UNKNOWN: u32 = 999;
/// The pager's name for all streams at once. No stream has this handle.
const ALL_STREAMS: u64 = u64::MAX;
/// With more operands than this, a set finds the duplicates.
const FEW: usize = 32;

/// Returns the call's status, or an error of the driver's if its allocations cannot be brought.
pub(crate) fn run(work: &Work<'_>, call: &mut dyn FnMut() -> u32) -> u32 {
    if work.kind == Kind::Captured {
        books::tell_of_pressure();
        operations::note_captured(work.words);
    }
    let mut launches = Vec::new();
    let prepared = paged::all().try_for_each(|paged| {
        launches.extend(prepare(paged, work)?.map(|launch| (paged, launch)));
        Ok(())
    });
    let status = match prepared {
        Ok(()) => call(),
        Err(Failure { status: Status::OutOfMemory, message }) => {
            refuse(&message, CUDA_ERROR_OUT_OF_MEMORY)
        }
        // The call is safe on a lost device, and gives the program the driver's own error.
        Err(_) if paged::all().any(Paged::is_lost) => call(),
        Err(Failure { message, .. }) => refuse(&message, CUDA_ERROR_UNKNOWN),
    };
    launches.into_iter().for_each(|(paged, launch)| finish(paged, launch, work.kind));
    if status == CUDA_ERROR_ILLEGAL_ADDRESS {
        paged::all().for_each(Paged::explain_any_fault);
    }
    status
}

/// Ends a launch, whose allocations then stay until its work has finished.
fn finish(paged: &Paged, launch: Launch, kind: Kind) {
    let back_end = paged.pager.back_end();
    paged.pager.finish(launch, || {
        let end = match kind {
            // SAFETY: the watcher gives a stream that exists and is not capturing.
            Kind::Queued { stream } => unsafe { back_end.event_after(stream) }
                .ok()
                .map(|(context, event)| (StreamName::new(0, stream).key_in(context), event)),
            // The event would not cover the work of a peer.
            Kind::Unknown if CudaDevice::current() != Some(paged.index) => None,
            Kind::Unknown => captures::while_none(|| back_end.event_after_all_streams().ok())
                .flatten()
                .map(|event| (ALL_STREAMS, event)),
            Kind::Captured | Kind::Query | Kind::Exported => return None,
        };
        if end.is_none() {
            // Only a lost device fails this wait, and nothing runs there.
            _ = waiting::for_all_work(paged.index);
        }
        end
    });
    paged.stir();
}

/// The driver's status is all that the program sees, so the reason goes to standard error.
fn refuse(why: &str, status: u32) -> u32 {
    say(format_args!("a launch is refused: {why}"));
    status
}

/// `None` if the call names nothing of this pager's.
fn prepare(paged: &Paged, work: &Work<'_>) -> Result<Option<Launch>> {
    let is_queued = matches!(work.kind, Kind::Queued { .. });
    let purpose = if is_queued { Purpose::Work } else { Purpose::Mapping };
    let launch = paged.pager.begin_finding(purpose, |all, due| {
        if work.kind == Kind::Unknown {
            return all.all();
        }
        let mut named = Named::default();
        named.add(all, work.words);
        if is_queued {
            operations::with_operands(|operands| named.add(all, operands));
            due.iter().for_each(|&id| _ = named.insert(id));
        }
        named.ids
    });
    launch.map(|launch| paged.prepare(launch)).transpose()
}

/// Allocations, each once, in the order in which they were first named.
#[derive(Default)]
struct Named {
    ids: Vec<AllocationId>,
    many: HashSet<AllocationId>,
}

impl Named {
    /// Adds the allocations that words point into, and those that their tables point into.
    fn add(&mut self, all: &Allocations<CudaEvent>, words: &[u64]) {
        let mut entries = Vec::new();
        for &word in words {
            match all.at(word) {
                Some(id) if self.insert(id) => tables::add_entries(all.addresses(id), &mut entries),
                _ => {}
            }
        }
        while let Some(entry) = entries.pop() {
            if let Some(id) = all.at(entry).filter(|&id| self.insert(id)) {
                tables::add_entries(all.addresses(id), &mut entries);
            }
        }
    }

    fn insert(&mut self, id: AllocationId) -> bool {
        let is_new = match self.ids.len() {
            ..FEW => !self.ids.contains(&id),
            _ => !self.ids[..FEW].contains(&id) && self.many.insert(id),
        };
        self.ids.extend(is_new.then_some(id));
        is_new
    }
}
