//! The pager beneath a manager, with every access checked against a shadow of the program's memory.

mod memory;
mod program;

use std::ops::Range;

use memory::{BLOCK, Counts, Memory};
use program::{Program, Use};
use restow_pager::{Contents, Stay, Tag};

const MIB: u64 = 1 << 20;

/// Names the case that a failed check was in.
struct Case(String);

impl Drop for Case {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in {}", self.0);
        }
    }
}

/// Runs a random program to its end. The seed also chooses how hostile the device is.
fn run_random(seed: u64, steps: usize, failing_calls: Range<usize>) -> (Program, Counts) {
    let _case = Case(format!("seed {seed}, with calls {failing_calls:?} failing"));
    let mut memory = Memory::new(seed, seed.is_multiple_of(2).then_some(2 * MIB));
    memory.failing_calls = failing_calls;
    memory.speed = [0.02, 0.2, 0.9][memory.rng.usize(..3)];
    memory.hidden_reads = [0.02, 0.2][memory.rng.usize(..2)];
    memory.hidden_writes = [0.0, 0.02, 0.5][memory.rng.usize(..3)];
    memory.packed_eighths = [&[][..], &[5], &[1, 4, 6, 9]][memory.rng.usize(..3)].to_vec();
    for _ in 0..memory.rng.usize(..5) {
        let size = memory.rng.u64(1..12) * BLOCK;
        let name = memory.allocate(size);
        memory.launch(&[(name, 0..usize::MAX)]);
    }
    let limit = (memory.rng.u32(..4) > 0).then_some(12 * MIB);
    let mut program = Program::new(memory, limit);
    if program.rng.u32(..3) == 0 {
        program.most_slabs = program.rng.usize(..8);
    }
    if program.rng.u32(..8) == 0 {
        program.pager.evict_all_at_each_launch();
    }
    (0..steps).for_each(|_| take_random_step(&mut program));
    let counts = program.end();
    (program, counts)
}

/// A step that any thread may take at any time.
fn take_short_step(program: &mut Program) {
    let mut names: Vec<_> = program.live.keys().copied().collect();
    let mut rng = program.rng.fork();
    program.memory().let_time_pass();
    match rng.u32(..86) {
        0..12 if program.memory().allocations.len() < 14 => {
            // Neighbours share the pieces at the edges of a size that is not whole blocks.
            let name = program.memory().allocate(rng.u64(4..28) * BLOCK / 2);
            program.add(name);
            if rng.u32(..4) > 0 {
                program.begin(&[name], Use::Fill);
            }
        }
        12..19 => rng.choice(names).into_iter().for_each(|name| program.free(name)),
        19..34 if program.open_calls() < 3 => {
            rng.shuffle(&mut names);
            names.truncate(if rng.u32(..10) == 0 { 8 } else { rng.usize(1..4) });
            program.begin(&names, Use::Scribble);
        }
        34..47 => _ = program.advance(),
        _ => program.step_a_call(),
    }
}

fn take_random_step(program: &mut Program) {
    let names: Vec<_> = program.live.keys().copied().collect();
    let mut rng = program.rng.fork();
    let tag = [None, Some(Tag(0)), Some(Tag(1))][rng.usize(..3)];
    match rng.u32(..100) {
        30 => {
            program.sleep(tag, if rng.u32(..4) == 0 { Contents::Discard } else { Contents::Keep })
        }
        31 => program.wake(tag),
        32 if rng.bool() => program.pager.drop_host_copies(),
        32 | 33 => program.beside_another_thread(take_short_step, |program| {
            (0..20).for_each(|_| take_short_step(program));
        }),
        34 => program.begin(rng.choice(names).as_slice(), Use::Keep),
        35 | 36 if program.pager.is_started() || rng.u32(..8) == 0 => {
            program.set_limit(rng.u64(..80) * BLOCK);
            if rng.bool() {
                program.meet_limit();
            }
        }
        37 => {
            program.memory().capacity = if rng.bool() { rng.u64(8..60) * BLOCK } else { u64::MAX }
        }
        38 => program.trim(),
        39 => program.rest(),
        40..46 => program.end_calls(),
        // A loop teaches the policy to fetch ahead.
        46 if rng.u32(..3) == 0 => {
            let rounds = names.iter().cycle().take(4 * names.len());
            rounds.for_each(|&name| program.run(&[name], Use::Scribble));
        }
        _ => take_short_step(program),
    }
}

#[test]
fn random_programs_keep_their_bytes() {
    let seeds = crate::seeds();
    let runs = seeds.clone().take(seeds.count().div_ceil(4)).map(|seed| {
        let (program, it) = run_random(seed, 400, 0..0);
        let on_the_host = [it.host_frames, it.split_copies, program.refusals];
        let hidden = [it.hidden_hits, it.hidden_faults];
        let rest = [it.driver_refusals, it.views, it.removed_pieces, it.unpacked];
        [&on_the_host[..], &hidden, &rest].concat()
    });
    let runs: Vec<_> = runs.collect();
    for column in 0..runs[0].len() {
        let reached = runs.iter().filter(|counts| counts[column] > 0).count();
        assert!(reached >= runs.len() / 20, "only {reached} programs reached case {column}");
    }
}

#[test]
fn a_retry_carries_on_after_any_call_has_failed() {
    for seed in 0..3 {
        for call in 1..=run_random(seed, 60, 0..0).1.calls {
            let failing = call..call + 1 + call % 2;
            let (program, counts) = run_random(seed, 60, failing.clone());
            assert_eq!(program.failures, failing.filter(|&it| it <= counts.calls).count());
        }
    }
}

/// Eight filled allocations of 2 MiB, on a device that holds four.
fn twice_the_limit(memory: Memory) -> (Program, Vec<usize>) {
    let mut program = Program::new(memory, Some(8 * MIB));
    let names = (0..8).map(|_| program.filled(2 * MIB)).collect();
    (program, names)
}

fn read_in_turn(program: &mut Program, names: &[usize], rounds: usize) {
    let turns = names.iter().cycle().take(rounds * names.len());
    turns.for_each(|&name| program.run(&[name], Use::Read));
    program.rest();
}

#[test]
fn a_hidden_access_at_every_call_gets_the_right_bytes_or_faults() {
    for seed in 0..20 {
        let mut memory = Memory::new(seed, Some(2 * MIB));
        (memory.hidden_reads, memory.hidden_writes) = (1.0, [1.0, 0.01][seed as usize % 2]);
        let (mut program, names) = twice_the_limit(memory);
        read_in_turn(&mut program, &names, 4);
        let counts = program.end();
        assert!(counts.hidden_hits > 100 && counts.hidden_faults > 100, "{counts:?}");
    }
}

#[test]
fn unchanged_pieces_are_saved_once() {
    let (mut program, names) = twice_the_limit(Memory::new(0, Some(2 * MIB)));
    read_in_turn(&mut program, &names, 10);
    let figures = program.pager.figures();
    assert!(figures.saved <= 16 * MIB && figures.fetched >= 64 * MIB, "{figures:?}");
    program.end();
}

fn packing_memory() -> Memory {
    let mut memory = Memory::new(0, Some(2 * MIB));
    memory.packed_eighths = vec![4];
    memory
}

#[test]
fn what_fits_when_packed_stops_crossing_the_link() {
    let mut program = Program::new(packing_memory(), Some(48 * MIB));
    let names: Vec<_> = (0..32).map(|_| program.filled(2 * MIB)).collect();
    read_in_turn(&mut program, &names, 4);
    let crossed = program.pager.figures().crossed;
    read_in_turn(&mut program, &names, 4);
    let figures = program.pager.figures();
    assert!(figures.crossed == crossed && figures.packed > 0, "{figures:?}");
    program.end();
}

#[test]
fn sleep_packs_and_copies_only_what_has_changed() {
    let mut program = Program::new(packing_memory(), None);
    let names: Vec<_> = (0..8).map(|_| program.filled(2 * MIB)).collect();
    for changed in 0..3 {
        program.sleep(None, Contents::Keep);
        let figures = program.pager.figures();
        assert_eq!((figures.on_device, figures.saved), (0, (8 + changed) * 2 * MIB));
        assert!(figures.crossed <= (figures.saved + figures.fetched) / 2);
        program.wake(None);
        program.rest();
        assert_eq!(program.pager.figures().on_device, 16 * MIB);
        program.run(&names[..1], Use::Fill);
    }
    program.end();
}

#[test]
fn a_program_that_fits_has_no_traffic() {
    let mut program = Program::new(Memory::new(0, Some(2 * MIB)), Some(16 * MIB));
    let names: Vec<_> = (0..8).map(|_| program.filled(2 * MIB)).collect();
    read_in_turn(&mut program, &names, 3);
    assert_eq!((program.pager.figures().saved, program.memory().slabs.len()), (0, 0));
    program.end();
}

#[test]
fn operands_that_cannot_fit_are_served_from_the_host_and_return() {
    let (mut program, names) = twice_the_limit(Memory::new(0, Some(2 * MIB)));
    program.run(&names, Use::Fill);
    assert!(program.memory().device.host_frame_bytes() >= 8 * MIB);
    read_in_turn(&mut program, &names, 1);
    assert_eq!(program.memory().device.host_frame_bytes(), 0);
    program.end();
}

#[test]
fn a_fetch_that_has_room_makes_the_pager_busy() {
    let (mut program, names) = twice_the_limit(Memory::new(0, Some(2 * MIB)));
    program.rest();
    program.set_limit(16 * MIB);
    assert!(!program.pager.is_busy());
    names.iter().for_each(|name| program.pager.keep(program.live[name], Stay::Always));
    assert!(program.pager.is_busy());
    program.end();
}

#[test]
fn a_limit_below_what_is_kept_still_takes_the_spare_frames() {
    let (mut program, names) = twice_the_limit(Memory::new(0, Some(2 * MIB)));
    program.run(&names[..1], Use::Keep);
    // Pieces that are freed on their way out leave their frames spare.
    program.rest();
    program.set_limit(2 * MIB);
    program.advance();
    names[1..].iter().for_each(|&name| program.free(name));
    program.set_limit(8 * MIB);
    program.rest();
    assert!(program.pager.figures().on_device > 2 * MIB);
    program.set_limit(MIB);
    assert!(program.pager.is_busy());
    program.meet_limit();
    program.end();
}

#[test]
fn a_host_whose_last_slab_comes_during_a_round_is_not_full() {
    fn pin_the_last_slab(program: &mut Program) {
        if program.memory().slabs.is_empty() {
            program.pin_a_slab();
            program.pager.set_host_capped(true);
        }
    }
    for seed in 0..20 {
        let mut program = Program::new(Memory::new(seed, Some(2 * MIB)), Some(4 * MIB));
        let [_, freed] = [(); 2].map(|()| program.filled(2 * MIB));
        program.free(freed);
        program.rest();
        // The round finds that one piece lacks host memory, and then gives back the other's frame.
        program.set_limit(0);
        program.beside_another_thread(pin_the_last_slab, |program| {
            program.pager.advance().unwrap();
            assert!(!program.pager.is_host_full());
        });
        program.end();
    }
}

#[test]
fn sleep_leaves_alone_a_piece_that_was_freed_after_its_wait() {
    let mut program = Program::new(Memory::new(0, Some(2 * MIB)), None);
    let (frees, name) = (program.pager.frees(), program.filled(2 * MIB));
    program.free(name);
    assert!(program.pager.sleep(None, Contents::Keep, frees));
    program.trim();
    assert_eq!(program.pager.figures().on_device, 2 * MIB);
    program.end();
}

/// The allocation may have been written just before the unmapping.
#[test]
fn an_idle_piece_that_gets_an_allocation_while_it_is_unmapped_keeps_its_memory() {
    fn allocate(program: &mut Program) {
        if program.live.is_empty() {
            let name = program.memory().allocate(2 * MIB);
            program.add(name);
        }
    }
    let mut intrusions = 0;
    for seed in 0..20 {
        let mut program = Program::new(Memory::new(seed, Some(2 * MIB)), Some(2 * MIB));
        let name = program.filled(2 * MIB);
        program.free(name);
        program.rest();
        program.beside_another_thread(allocate, Program::trim);
        assert_eq!(program.pager.figures().on_device, program.live.len() as u64 * 2 * MIB);
        intrusions += program.live.len();
        program.end();
    }
    assert!(intrusions > 0);
}
