//! The operands of the framework's operations that are running on this thread.
//!
//! A kernel may reach its operands through a table that another kernel wrote, which no call of the driver
//! shows. So every launch within an operation also names the operation's operands, and whatever has been
//! allocated since the outermost operation began.
//!
//! The launch of a graph names only what its nodes show. So the operands of a captured operation that none
//! of its launches showed must stay on the device.

use std::cell::RefCell;

#[derive(Default)]
struct Running {
    depth: usize,
    addresses: Vec<u64>,
    /// The words of its launches that were captured.
    captured: Vec<u64>,
}

/// An operation of which some launches were captured.
pub(crate) struct Captured {
    pub(crate) operands: Vec<u64>,
    pub(crate) shown: Vec<u64>,
}

thread_local!(static RUNNING: RefCell<Running> = RefCell::default());

/// A thread that is ending runs no operation.
fn with_running<R>(call: impl FnOnce(&mut Running) -> R) -> Option<R> {
    RUNNING.try_with(|running| call(&mut running.borrow_mut())).ok()
}

pub(crate) fn begin(operands: &[u64]) {
    with_running(|running| {
        running.depth += 1;
        running.addresses.extend(operands);
    });
}

/// Returns the outermost operation as it ends, if it was captured.
pub(crate) fn end() -> Option<Captured> {
    with_running(|running| {
        running.depth = running.depth.saturating_sub(1);
        let shown = (running.depth == 0).then(|| std::mem::take(&mut running.captured))?;
        let operands = running.addresses.drain(..);
        (!shown.is_empty()).then(|| Captured { operands: operands.collect(), shown })
    })?
}

pub(crate) fn note_allocation(address: u64) {
    with_running(|running| running.addresses.extend((running.depth > 0).then_some(address)));
}

pub(crate) fn note_captured(words: &[u64]) {
    with_running(|running| running.captured.extend(words.iter().filter(|_| running.depth > 0)));
}

pub(crate) fn with_operands(call: impl FnOnce(&[u64])) {
    with_running(|running| call(&running.addresses));
}
