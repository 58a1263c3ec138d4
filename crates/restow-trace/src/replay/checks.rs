//! Which pattern each allocation of a verified replay holds, and when that is checked.

use restow::storage::packing::Contents;
use restow::storage::{CopyQueue, Storage};
use restow::{Access, Error, Handle, Manager};

use crate::{Allocation, HostVerifier, Pattern, Subject, Trace, Verifier, VerifyError};

#[derive(Clone, Copy, Default)]
struct History {
    writes: u64,
    /// Its generation when an operation last checked it.
    checked_in: u64,
}

pub(super) struct Checks<'v, S: Storage> {
    verifier: &'v mut dyn Verifier<S>,
    /// For what is parked, which no shader can reach.
    on_host: HostVerifier,
    /// By the allocation's index.
    histories: Vec<History>,
    contents: Contents,
}

impl<'v, S: Storage> Checks<'v, S> {
    pub(super) fn new(
        verifier: &'v mut dyn Verifier<S>,
        trace: &Trace,
        contents: Contents,
    ) -> Self {
        let histories = vec![History::default(); trace.allocations()];
        Self { verifier, on_host: HostVerifier::new(), histories, contents }
    }

    fn pattern(&self, allocation: Allocation<'_>) -> Option<Pattern> {
        let writes = self.histories[allocation.index].writes;
        (allocation.size > 0).then(|| Pattern::of(&allocation).holding(self.contents).after(writes))
    }

    pub(super) fn fill(
        &mut self,
        manager: &Manager<S>,
        queue: &mut dyn CopyQueue<S>,
        handle: &Handle,
        allocation: Allocation<'_>,
    ) -> Result<(), VerifyError> {
        let Some(pattern) = self.pattern(allocation) else { return Ok(()) };
        self.verifier.fill(Subject { manager, queue, handle, pattern })
    }

    pub(super) fn check(
        &mut self,
        manager: &Manager<S>,
        queue: &mut dyn CopyQueue<S>,
        handle: &Handle,
        allocation: Allocation<'_>,
    ) -> Result<(), VerifyError> {
        let Some(pattern) = self.pattern(allocation) else { return Ok(()) };
        let subject = Subject { manager, queue, handle, pattern };
        match manager.location(handle) {
            Err(Error::Parked) => self.on_host.check(subject),
            _ => self.verifier.check(subject),
        }
    }

    /// A wrong fetch must show now: if the allocation leaves again, its host copy would hide it.
    pub(super) fn check_if_moved(
        &mut self,
        manager: &Manager<S>,
        queue: &mut dyn CopyQueue<S>,
        handle: &Handle,
        allocation: Allocation<'_>,
    ) -> Result<(), VerifyError> {
        if allocation.size == 0 {
            return Ok(());
        }
        let generation = manager.resolve_for(handle, Access::Read)?.generation;
        let checked_in = &mut self.histories[allocation.index].checked_in;
        if std::mem::replace(checked_in, generation) == generation {
            return Ok(());
        }
        self.check(manager, queue, handle, allocation)
    }

    /// Gives an allocation a new pattern, so that a host copy from before would show.
    pub(super) fn rewrite(
        &mut self,
        manager: &Manager<S>,
        queue: &mut dyn CopyQueue<S>,
        handle: &Handle,
        allocation: Allocation<'_>,
    ) -> Result<(), VerifyError> {
        self.check(manager, queue, handle, allocation)?;
        self.histories[allocation.index].writes += 1;
        self.fill(manager, queue, handle, allocation)
    }

    /// The count of bytes that were found right.
    pub(super) fn finish(&mut self) -> Result<u64, VerifyError> {
        Ok(self.verifier.finish()? + Verifier::<S>::finish(&mut self.on_host)?)
    }
}
