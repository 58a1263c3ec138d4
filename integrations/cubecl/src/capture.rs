//! Graph capture.
//!
//! While a stream records, its work is only noted, and its allocations get no memory. So memory can
//! still move, grow and spill, and other streams carry on. At the end all that the work names is placed
//! and pinned, and the stock runtime records the whole of it at once.

use std::collections::HashMap;

use cubecl_environment::stream::StreamId;
use cubecl_runtime::id::GraphId;
use cubecl_runtime::memory_management::{ManagedMemoryHandle, ManagedMemoryId, WeakMemoryBinding};
use cubecl_runtime::server::{BufferBinding, Handle, ServerError};
use restow::{Access, Binding, Lifetime};

use crate::memory::Memory;
use crate::stock_server::slice;
use crate::work::{Operand, Work};

#[derive(Default)]
pub(crate) struct Recording {
    steps: Vec<Step>,
    /// The allocations that have no memory yet. Only the program keeps these alive.
    unplaced: HashMap<ManagedMemoryId, Unplaced>,
    /// Why it can never be sealed.
    pub(crate) failure: Option<ServerError>,
}

struct Step {
    /// It names no allocation.
    work: Work,
    /// Each with the id of its allocation if that is unplaced, which its binding then does not name.
    operands: Vec<(Operand<BufferBinding>, Option<ManagedMemoryId>)>,
}

struct Unplaced {
    owner: WeakMemoryBinding,
    size: u64,
    last_step: usize,
}

/// What a recorded graph keeps alive and in place.
#[derive(Debug)]
pub(crate) struct Graph {
    pub(crate) bindings: Vec<BufferBinding>,
    _pins: Vec<Binding>,
}

impl Recording {
    pub(crate) fn note(&mut self, memory: &mut Memory, mut work: Work) {
        let nothing = ManagedMemoryHandle::new().binding();
        let unnamed = |it: &BufferBinding| BufferBinding { memory: nothing.clone(), ..it.clone() };
        let operands: Vec<_> =
            work.operands(None).iter().map(|it| it.of(it.binding.clone())).collect();
        work.swap_bindings(&mut operands.iter().map(|it| unnamed(&it.binding)).collect::<Vec<_>>());
        let note = |operand: Operand<BufferBinding>| {
            let BufferBinding { memory: owner, size, .. } = &operand.binding;
            let allocation = memory.known.table.get(owner);
            if allocation.is_none_or(|it| it.handle.is_some() || it.refusal.is_some()) {
                return (operand, None);
            }
            let unplaced =
                Unplaced { owner: owner.downgrade(), size: *size, last_step: self.steps.len() };
            self.unplaced.insert(owner.id(), unplaced);
            (operand.of(unnamed(&operand.binding)), Some(owner.id()))
        };
        let operands = operands.into_iter().map(note).collect();
        self.steps.push(Step { work, operands });
    }

    /// Has the stock runtime record it. If that fails, so has all that it would have written.
    pub(crate) fn seal(
        mut self,
        memory: &mut Memory,
        stream: StreamId,
    ) -> Result<(GraphId, Graph), ServerError> {
        self.name_unplaced(memory, stream);
        let mut all: Vec<_> = self.operands().map(|it| it.binding.clone()).collect();
        all.sort_unstable_by_key(|binding| binding.memory.id());
        all.dedup_by_key(|binding| binding.memory.id());

        let pinned = self.failure.take().map_or_else(|| pin_together(memory, &all), Err);
        let pins = pinned.inspect_err(|error| {
            let stand_in = memory.stand_in(error.clone().into());
            let results = self.operands().filter(|it| it.is_result);
            results.for_each(|it| memory.fail(&it.binding, &stand_in));
            // It has only been prepared, so this ends it with an error that says nothing new.
            _ = memory.stock.call(|server, stream| server.end_capture(stream));
        })?;

        let located = |Step { mut work, operands }| {
            let operands: Vec<_> = operands.iter().map(|(it, _)| it.of(&it.binding)).collect();
            work.swap_bindings(&mut memory.locate(&operands));
            work
        };
        let steps: Vec<_> = self.steps.into_iter().map(located).collect();
        let sealed = memory.stock.call(|server, stream| {
            server.begin_capture(stream)?;
            steps.into_iter().for_each(|work| work.hand_to(server, stream));
            server.end_capture(stream)
        });
        memory.note_failures_anywhere_in(&all);
        Ok((sealed?, Graph { bindings: all, _pins: pins }))
    }

    fn operands(&self) -> impl Iterator<Item = &Operand<BufferBinding>> {
        self.steps.iter().flat_map(|step| &step.operands).map(|(operand, _)| operand)
    }

    /// Gives every operand an allocation again: its own if the program still has that. The others are
    /// temporaries, which share *slots* where their steps do not overlap.
    fn name_unplaced(&mut self, memory: &mut Memory, stream: StreamId) {
        let kept: HashMap<_, _> =
            self.unplaced.iter().filter_map(|(&id, it)| Some((id, it.owner.upgrade()?))).collect();
        let (mut slots, mut slot_of) = (Slots::default(), HashMap::new());
        for (at, step) in self.steps.iter().enumerate() {
            for id in
                step.operands.iter().filter_map(|(_, id)| *id).filter(|id| !kept.contains_key(id))
            {
                let Unplaced { size, last_step, .. } = self.unplaced[&id];
                slot_of.entry(id).or_insert_with(|| slots.take(size, at, last_step));
            }
        }

        let allocate = |&Slot { size, .. }| {
            let slot = Handle::new(memory.stock.client.service_id(), stream, size);
            memory.known.table.insert(slot.memory.clone(), size, Lifetime::Transient, stream, None);
            slot.binding()
        };
        let slots: Vec<_> = slots.0.iter().map(allocate).collect();
        for (Operand { binding, .. }, id) in
            self.steps.iter_mut().flat_map(|step| &mut step.operands)
        {
            match id.map(|id| kept.get(&id).ok_or(id)) {
                Some(Ok(own)) => binding.memory = own.clone(),
                Some(Err(id)) => *binding = slice(&slots[slot_of[&id]], binding.range()),
                None => {}
            }
        }
    }
}

/// Nothing is pinned until all have their places, so each can make room for the others.
fn pin_together(memory: &mut Memory, all: &[BufferBinding]) -> Result<Vec<Binding>, ServerError> {
    let operands: Vec<_> = all.iter().map(|it| Operand::input(it, Access::Write)).collect();
    let mut places = memory.locate(&operands);
    places.retain(|place| !place.memory.descriptor().is_allocated());
    memory.check_places(places.into_vec())?;
    all.iter().map(|binding| memory.pin(binding)).collect()
}

#[derive(Default)]
struct Slots(Vec<Slot>);

struct Slot {
    size: u64,
    last_step: usize,
}

impl Slots {
    /// The smallest idle slot that is large enough, or else the largest, which grows.
    fn take(&mut self, size: u64, first_step: usize, last_step: usize) -> usize {
        let idle = self.0.iter().enumerate().filter(|(_, slot)| slot.last_step < first_step);
        let best = idle.min_by_key(|(_, slot)| (slot.size < size, slot.size.abs_diff(size)));
        let at = best.map_or(self.0.len(), |(at, _)| at);
        match self.0.get_mut(at) {
            Some(slot) => *slot = Slot { size: slot.size.max(size), last_step },
            None => self.0.push(Slot { size, last_step }),
        }
        at
    }
}
