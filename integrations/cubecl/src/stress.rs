//! A testing aid that moves memory as often as it can.

use restow::{Access, Request};

use crate::kernels;
use crate::memory::Memory;
use crate::order::Kind;
use crate::work::OperandRef;

/// What [`Restow::stress`](crate::Restow::stress) does before each launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stress {
    /// Gives each operand that is not pinned a new place, and then has the manager pack all memory.
    Move,
    /// The same, but no move on the device takes its bytes along. A test that still passes checks nothing.
    MoveWithoutCopying,
}

#[derive(Debug, Default)]
pub(crate) struct Stressor {
    pub(crate) moves: u64,
}

impl Stressor {
    pub(crate) fn before_launch(&mut self, memory: &mut Memory, operands: &[OperandRef<'_>]) {
        memory.locate(operands);
        for operand in operands {
            self.moves += u64::from(move_elsewhere(memory, operand).is_some());
        }
        memory.free_all_dropped();
        // A cleanup that fails has only moved less.
        _ = memory.manager.cleanup(&mut memory.copies);
    }
}

/// The manager moves only where that saves memory, so this makes a new allocation and swaps the two.
fn move_elsewhere(memory: &mut Memory, operand: &OperandRef<'_>) -> Option<()> {
    let old = memory.known.table.get(&operand.binding.memory)?;
    let request = Request::new(old.size).addressable().lifetime(old.lifetime);
    let old = old.handle.as_ref().filter(|it| it.can_mut())?.clone();
    let source = memory.whole(&old, Access::Read).ok()?;
    let new = memory.manager.reserve(request).ok()?;
    let target = memory.whole(&new, Access::Overwrite).ok()?;
    if memory.copies.are_real() {
        kernels::copy(&memory.stock, &source, &target);
    }
    memory.stock.order.count(Kind::Untracked);
    memory.known.table.get(&operand.binding.memory)?.handle = Some(new);
    Some(())
}
