//! The event hook, and the events that tell a new hook of the present state.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use restow_storage::Storage;

use crate::pooling::views::{Lending, lent};
use crate::records::{Record, flag};
use crate::state::State;
use crate::{Event, Manager, PoolKind};

impl<S: Storage> Manager<S> {
    /// Calls `hook` with the events that [describe](Self::describe) the present, and then with every
    /// later one but those of shutting down. It replaces any earlier hook, and is dropped with the
    /// manager. It runs under the manager's lock, so it must not call the manager or panic.
    pub fn set_event_hook(&self, mut hook: impl FnMut(&Event<'_>) + Send + 'static) {
        let mut state = self.current();
        tell(&describe(&state), &mut hook);
        let old = state.core.events.0.replace(Box::new(hook));
        drop(state);
        drop(old);
    }

    /// Removes the event hook.
    pub fn clear_event_hook(&self) {
        let old = self.current().core.events.0.take();
        drop(old);
    }

    /// Tells the event hook that a step of the workload has ended. It changes nothing else.
    pub fn mark_step(&self) {
        self.current().core.events.emit(PoolKind::Device, || Event::Step);
    }

    /// Calls `hook` with events that would rebuild the present state: each driver allocation, then
    /// each allocation with its bindings. It runs once the manager's lock is released.
    pub fn describe(&self, mut hook: impl FnMut(&Event<'_>)) {
        let events = describe(&self.current());
        tell(&events, &mut hook);
    }
}

/// An event that borrows nothing, and the label that it is to be told with.
type Described = (Event<'static>, Option<Arc<str>>);

fn tell(events: &[Described], hook: &mut dyn FnMut(&Event<'_>)) {
    for (mut event, name) in events.iter().map(|(event, name)| (*event as Event<'_>, name)) {
        if let Event::Allocated { label, .. } = &mut event {
            *label = name.as_deref();
        }
        hook(&event);
    }
}

fn describe<S: Storage>(State { core, swap, .. }: &State<S>) -> Vec<Described> {
    let mut live: Vec<_> = core.table.live().filter(|(_, it)| !it.kind.is_staging()).collect();
    live.sort_unstable_by_key(|(_, record)| record.id);
    let (mut parked, mut on_device) = (Vec::new(), Vec::new());
    for &(slot, record @ &Record { id, size, bindings, .. }) in &live {
        let labelled = |event| (event, core.table.label(slot).cloned());
        let made = |(page, offset)| Event::Allocated { id, size, page, offset, label: None };
        if record.is_parked() {
            // No event says that an allocation began on the host. So it is told as made in the page
            // that it left, which comes and goes before the others.
            let (page, offset) = (swap.parked[&slot].left.0, 0);
            let trip = [made((page, offset)), Event::CopiedToHost { id }, Event::Evicted { id }];
            parked.push((Event::Backed { page, offset, size }, None));
            parked.extend(trip.map(labelled));
            parked.push((Event::Unbacked { page, offset, size }, None));
        } else {
            on_device.push(labelled(made(core.position_of(slot))));
            on_device.extend(record.has(flag::SAVED).then_some((Event::CopiedToHost { id }, None)));
            on_device.extend((0..bindings).map(|_| (Event::Bound { id }, None)));
        }
        on_device.extend(core.packed.form(slot).copy.map(|row| {
            let (size, (page, offset)) = (core.table.record(row).size, core.position_of(row));
            (Event::Packed { id, size, page, offset }, None)
        }));
    }
    let mut backed = core.spans.pieces.clone();
    for (page, size) in core.pages.budgeted().into_iter().filter(|&(_, size)| size > 0) {
        if backed.range((page, 0)..=(page, u64::MAX)).next().is_none() {
            backed.insert((page, 0), size);
        }
    }
    let backed =
        backed.into_iter().map(|((page, offset), size)| Event::Backed { page, offset, size });
    let lent = live.iter().flat_map(|(_, record)| lent(core, record, Lending::ToView));
    parked
        .into_iter()
        .chain(backed.chain(lent).map(|event| (event, None)))
        .chain(on_device)
        .collect()
}
