//! The operands of the framework's operations that are running on this thread.
//!
//! A kernel may reach its operands through a table that another kernel wrote, which no call of the driver
//! shows. So every launch within an operation also names the operation's operands, and whatever has been
//! allocated since the outermost operation began.

use std::cell::RefCell;

#[derive(Default)]
struct Running {
    depth: usize,
    addresses: Vec<u64>,
}

thread_local!(static RUNNING: RefCell<Running> = RefCell::default());

/// A thread that is ending runs no operation.
fn with_running(call: impl FnOnce(&mut Running)) {
    _ = RUNNING.try_with(|running| call(&mut running.borrow_mut()));
}

pub(crate) fn begin(operands: &[u64]) {
    with_running(|running| {
        running.depth += 1;
        running.addresses.extend(operands);
    });
}

pub(crate) fn end() {
    with_running(|running| {
        running.depth = running.depth.saturating_sub(1);
        if running.depth == 0 {
            running.addresses.clear();
        }
    });
}

pub(crate) fn note_allocation(address: u64) {
    with_running(|running| running.addresses.extend((running.depth > 0).then_some(address)));
}

pub(crate) fn add_operands(words: &mut Vec<u64>) {
    with_running(|running| words.extend(&running.addresses));
}
