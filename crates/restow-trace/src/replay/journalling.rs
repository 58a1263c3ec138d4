//! A replay's journal: the manager's own events, with the trace's ids in place of the handles'.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use restow::storage::Storage;
use restow::{Event, Manager};

use crate::Recorder;
use crate::line::Record;

/// What the replay tells the hook of the call that it is about to make.
#[derive(Default)]
struct Next {
    /// The trace's id for the allocation.
    id: AtomicU64,
    /// Whether the operation is none of the trace's.
    is_skipped: AtomicBool,
}

pub(super) struct Journalling {
    next: Arc<Next>,
}

impl Journalling {
    pub(super) fn start<S: Storage>(manager: &Manager<S>, recording: Recorder) -> Self {
        let journal = Self { next: Arc::default() };
        let next = journal.next.clone();
        let (mut ids, mut operands) = (HashMap::new(), Vec::new());
        manager.set_event_hook(move |event| {
            if matches!(event, Event::Operation { .. }) && next.is_skipped.swap(false, Relaxed) {
                return;
            }
            let name = |handle| *ids.entry(handle).or_insert(next.id.load(Relaxed));
            Record::of(event, name, &mut operands).into_iter().for_each(|it| recording.write(it));
            if let Event::Freed { id, .. } = event {
                ids.remove(id);
            }
        });
        journal
    }

    pub(super) fn name_next(&self, id: u64) {
        self.next.id.store(id, Relaxed);
    }

    pub(super) fn skip_next_operation(&self) {
        self.next.is_skipped.store(true, Relaxed);
    }
}
