//! The soak: the model, run for a long time with its host memory counted.

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::ExitCode;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::time::Instant;

use clap::Parser;
use restow_tests::{Counts, Mix, Model, Setup};

const MANAGERS: u64 = 10;
const THREADS: usize = 4;
/// The operations between two full checks, after each of which the mix changes.
const STRETCH: u64 = 2000;
/// What the end of a run may hold beyond its start. The least that pages and work in flight hold at
/// once varies by less, and a leak of one byte in ten operations is more, over the default run.
const MARGIN: isize = 512 << 10;

static HELD: AtomicIsize = AtomicIsize::new(0);

struct Counting;

// SAFETY: every call goes on to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.fetch_add(layout.size() as isize, Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size() as isize, Relaxed);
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
        let mut mix = Mix::new(seed << 32 | stretch);
        if stretch % 2 == 0 {
            mix.take(STRETCH as usize).for_each(|op| model.step(op));
            model.check();
        } else {
            let each = STRETCH as usize / THREADS;
            let lists = (0..THREADS).map(|_| mix.by_ref().take(each).collect());
            model.run_on_threads(lists.collect(), each);
        }
        match stretch * 5 / stretches {
            1 => floors[0] = floors[0].min(HELD.load(Relaxed)),
            4 => floors[1] = floors[1].min(HELD.load(Relaxed)),
            _ => {}
        }
    }
    (model.finish(), floors)
}

/// Runs the model for a long time, and fails unless host memory stays flat.
///
/// The operations are shared among ten managers, two of each layout, one after another. Each is
/// called from one thread and from four, in turns.
#[derive(Parser)]
struct Options {
    #[arg(default_value_t = 100_000_000)]
    operations: u64,
    /// The first manager's seed
    #[arg(default_value_t = 0)]
    seed: u64,
}

fn main() -> ExitCode {
    let Options { operations, seed: first } = Options::parse();
    let (stretches, start) = (operations.div_ceil(MANAGERS * STRETCH).max(5), Instant::now());
    let mut passed = true;
    for seed in (0..MANAGERS).map(|index| first.wrapping_add(index)) {
        let run = std::panic::catch_unwind(|| soak(seed, stretches));
        let Ok((Counts { allocations, moves, .. }, [early, late])) = run else {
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
