//! Any sequence of calls keeps every byte, on any simulated device: two bytes choose the device and
//! the configuration, and every three after them an operation of the tests' model.
//!
//!     cargo fuzz run --sanitizer none manager

#![no_main]

use restow_tests::{Model, Op, Setup};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((setup, ops)) = input.split_first_chunk() {
        let seed = u16::from_le_bytes(*setup);
        let setups = [Setup::new, Setup::new, Setup::spilling, Setup::packing];
        let setup = setups[usize::from(seed >> 14)](seed.into());
        Model::new(setup).run(ops.as_chunks().0.iter().copied().map(Op::from_bytes));
    }
});
