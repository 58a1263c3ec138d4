//! Runs the model for a long time, and fails unless host memory stays flat.
//!
//!     soak [OPERATIONS [SEED]]
//!
//! The operations are shared among eight managers that live throughout, two of each layout.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::process::ExitCode;
use std::time::Instant;

use restow_tests::{Counts, Mix, Model, Setup};

const MANAGERS: u64 = 8;
/// The operations between two full checks, after each of which the mix changes.
const STRETCH: u64 = 2000;
/// What the end of a run may hold beyond its start. The least that pages and work in flight hold at
/// once varies by less, and a leak of one byte in ten operations is more, over the default run.
const MARGIN: isize = 512 << 10;

thread_local! {
    /// Each manager stays on one thread, so this counts its bytes alone.
    static HELD: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes on to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.set(HELD.get() + layout.size() as isize);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Returns what was done, and the least host memory held in the second fifth of the run and the last.
///
/// The least, since the device's pages and queues come and go, while a leak raises the floor.
fn soak(seed: u64, stretches: u64) -> (Counts, [isize; 2]) {
    let (mut model, mut floors) = (Model::new(Setup::new(seed)), [isize::MAX; 2]);
    for stretch in 0..stretches {
        Mix::new(seed << 32 | stretch).take(STRETCH as usize).for_each(|op| model.step(op));
        model.check();
        match stretch * 5 / stretches {
            1 => floors[0] = floors[0].min(HELD.get()),
            4 => floors[1] = floors[1].min(HELD.get()),
            _ => {}
        }
    }
    (model.finish(), floors)
}

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|arg| arg.parse()).collect();
    let (operations, first) = match numbers.as_deref() {
        Ok([]) => (100_000_000, 0),
        Ok(&[operations]) => (operations, 0),
        Ok(&[operations, seed]) => (operations, seed),
        _ => {
            eprintln!("usage: soak [OPERATIONS [SEED]]");
            return ExitCode::from(2);
        }
    };
    let (stretches, start) = (operations.div_ceil(MANAGERS * STRETCH).max(5), Instant::now());
    let seeds = (0..MANAGERS).map(|index| first.wrapping_add(index));
    let runs: Vec<_> =
        seeds.map(|seed| (seed, std::thread::spawn(move || soak(seed, stretches)))).collect();
    let mut passed = true;
    for (seed, run) in runs {
        let Ok((Counts { allocations, moves, .. }, [early, late])) = run.join() else {
            println!("seed {seed} failed");
            return ExitCode::FAILURE;
        };
        let layout = Setup::new(seed).layout;
        print!("seed {seed}, {layout}: {allocations} allocations, {moves} moves; ");
        println!("host memory from {} to {} KiB", early >> 10, late >> 10);
        passed &= late <= early + MARGIN;
    }
    let verdict = if passed { "host memory is flat" } else { "HOST MEMORY GREW" };
    println!("{} operations in {:.0?}: {verdict}", stretches * STRETCH * MANAGERS, start.elapsed());
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
