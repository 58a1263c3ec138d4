//! CubeCL's handles and restow's, side by side, and the search for those that were dropped.
//!
//! CubeCL has no hook for a drop: its handles must be polled. They are kept in classes by size, and
//! each operation pays for a fixed number of polls of each class. So a class of a few large allocations
//! is searched every time, and one of many small ones now and then, at a constant cost on average.

use cubecl_environment::stream::StreamId;
use cubecl_runtime::memory_management::{
    ManagedMemoryBinding, ManagedMemoryHandle, MemoryLocation,
};
use cubecl_runtime::server::BufferBinding;
use restow::{Handle, Lifetime};

/// A class is searched at least once in so many operations as it has this many members.
const POLLS_PER_OPERATION: u64 = 64;

#[derive(Debug)]
pub(crate) struct Allocation {
    /// It has none if it was refused, or was asked for in a capture and has not been needed yet.
    pub(crate) handle: Option<Handle>,
    /// Its place among the device's allocations, from 1.
    pub(crate) number: u64,
    pub(crate) size: u64,
    pub(crate) lifetime: Lifetime,
    pub(crate) stream: StreamId,
    /// What stands in for it, if it was refused.
    pub(crate) refusal: Option<BufferBinding>,
}

/// A handle remembers its row in the field where a stock runtime notes its place.
fn note_row(owner: &ManagedMemoryHandle, class: usize, row: usize) {
    let row = u32::try_from(row).expect("host memory runs out before four billion handles");
    owner.descriptor().update_location(MemoryLocation::new(class as u8, 0, row));
}

#[derive(Debug, Default)]
struct Class {
    /// CubeCL's handle of each row, apart so that a search reads little. It is the only clone that is kept,
    /// since `can_mut` counts them.
    owners: Vec<ManagedMemoryHandle>,
    rows: Vec<Allocation>,
    /// How many polls it has had out of those that operations paid for.
    polls: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Search {
    /// In the classes that have been paid for.
    Affordable,
    All,
}

#[derive(Debug, Default)]
pub(crate) struct Table {
    /// By the number of binary digits in a size.
    classes: Vec<Class>,
    paid_polls: u64,
    inserted: u64,
}

impl Table {
    pub(crate) fn insert(
        &mut self,
        owner: ManagedMemoryHandle,
        size: u64,
        lifetime: Lifetime,
        stream: StreamId,
        handle: Option<Handle>,
    ) {
        self.inserted += 1;
        let number = self.inserted;
        let allocation = Allocation { handle, number, size, lifetime, stream, refusal: None };
        let class = (u64::BITS - allocation.size.leading_zeros()) as usize;
        if class >= self.classes.len() {
            self.classes.resize_with(class + 1, Class::default);
        }
        let Class { owners, rows, .. } = &mut self.classes[class];
        note_row(&owner, class, rows.len());
        owners.push(owner);
        rows.push(allocation);
    }

    /// `None` for a handle that this server never saw.
    pub(crate) fn get(&mut self, memory: &ManagedMemoryBinding) -> Option<&mut Allocation> {
        let (class, row) = self.position(memory)?;
        Some(&mut self.classes[class].rows[row])
    }

    /// The manager's handle of an allocation that has memory.
    pub(crate) fn placed(&self, memory: &ManagedMemoryBinding) -> Option<&Handle> {
        let (class, row) = self.position(memory)?;
        let Allocation { handle, refusal, .. } = &self.classes[class].rows[row];
        handle.as_ref().filter(|_| refusal.is_none())
    }

    fn position(&self, memory: &ManagedMemoryBinding) -> Option<(usize, usize)> {
        let MemoryLocation { pool, slice, .. } = memory.descriptor().location();
        let (class, row) = (usize::from(pool), slice as usize);
        let found = self.classes.get(class)?.owners.get(row)?;
        (found.descriptor().id == memory.id()).then_some((class, row))
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Allocation> {
        self.classes.iter().flat_map(|class| &class.rows)
    }

    pub(crate) fn note_operation(&mut self) {
        self.paid_polls += POLLS_PER_OPERATION;
    }

    /// Frees what the program has dropped, and returns the bytes that it had.
    pub(crate) fn free_dropped(&mut self, search: Search) -> u64 {
        let mut freed = 0;
        for (index, Class { owners, rows, polls }) in self.classes.iter_mut().enumerate() {
            if search == Search::Affordable {
                if *polls + rows.len() as u64 > self.paid_polls {
                    continue;
                }
                *polls += rows.len() as u64;
            }
            let mut row = owners.len();
            while row > 0 {
                row -= 1;
                if owners[row].is_free() {
                    owners.swap_remove(row);
                    owners.get(row).inspect(|moved| note_row(moved, index, row));
                    let dropped = rows.swap_remove(row);
                    freed += dropped.handle.map_or(0, |_| dropped.size);
                }
            }
        }
        freed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(table: &mut Table, size: u64) -> ManagedMemoryBinding {
        let owner = ManagedMemoryHandle::new();
        table.insert(owner.clone(), size, Lifetime::Transient, StreamId::current(), None);
        table.note_operation();
        table.free_dropped(Search::Affordable);
        owner.binding()
    }

    #[test]
    fn polls_grow_with_the_operations_and_large_drops_are_found_at_once() {
        const COUNT: u64 = 20_000;
        let mut table = Table::default();
        let mut kept: Vec<_> =
            (0..COUNT).map(|at| (64 + at % 64, add(&mut table, 64 + at % 64))).collect();
        for _ in 0..100 {
            add(&mut table, 1 << 30);
            assert_eq!(table.all().filter(|it| it.size == 1 << 30).count(), 1);
        }
        let polls: u64 = table.classes.iter().map(|class| class.polls).sum();
        assert!(polls <= (COUNT + 101) * POLLS_PER_OPERATION + 200, "{polls} polls");

        kept.retain(|(size, _)| size % 3 == 0);
        (0..=COUNT / POLLS_PER_OPERATION).for_each(|_| drop(add(&mut table, 1)));
        assert_eq!(table.all().count(), kept.len() + 1);
        assert!(kept.iter().all(|(size, it)| table.get(it).is_some_and(|it| it.size == *size)));
        assert!(table.get(&ManagedMemoryHandle::new().binding()).is_none());
    }
}
