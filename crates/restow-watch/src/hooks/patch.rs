//! Diverts functions of this process, all of a set or none.
//!
//! Libraries keep pointers to the driver's functions, and CUDA's only official callbacks belong to the
//! profiler. So a function's first five bytes become a jump to its *slot*, in a block of code nearby. The
//! slot holds a jump to the hook, and then the displaced instructions with a jump back to the rest.

use std::ffi::{CStr, c_void};
use std::sync::Mutex;

use iced_x86::{
    BlockEncoder, BlockEncoderOptions, Code, Decoder, FlowControl, Instruction, InstructionBlock,
    Mnemonic,
};
use region::Protection;

use super::call::{self, Handler, Hook};
use super::pause::{self, Move};

/// The size of `jmp rel32`.
const JUMP: usize = 5;
/// The displaced instructions are at most four bytes and then one instruction of the longest kind.
const MOST_DISPLACED: usize = JUMP - 1 + 15;
const SLOT: usize = 96;
/// Where the displaced instructions start in a slot.
const ORIGINAL: usize = 32;
/// A jump reaches 2 GiB. This leaves 256 MiB for the size of the library.
const NEAR: usize = 7 << 28;

/// Makes each function call its handler. Returns `None`, with nothing changed, if any cannot be hooked.
///
/// # Safety
/// The addresses are those of distinct functions of one library that is never unloaded. Each returns an
/// integer of at most 32 bits. If a function is hooked already, its new handler runs first.
pub(crate) unsafe fn hook_all(functions: Vec<(u64, Handler)>) -> Option<()> {
    /// The moves of every set so far, since a signal may be handled late.
    static MOVES: Mutex<Vec<Move>> = Mutex::new(Vec::new());
    let mut all_moves = MOVES.lock().ok()?;

    // The hooks stay for good, so their library must too. For an executable this does nothing.
    let own = library_of(call::enter as *const () as u64)?;
    // SAFETY: it loads nothing.
    unsafe {
        libc::dlopen(own.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE)
    };

    let size = functions.len() * SLOT;
    let block = map_near(functions.first()?.0 as usize, size)?;
    let (mut jumps, mut moves) = (Vec::new(), all_moves.clone());
    for ((function, handler), slot) in functions.into_iter().zip((block as u64..).step_by(SLOT)) {
        // SAFETY: a library's code is readable, and more of the library follows each function.
        let start = unsafe { &*(function as *const [u8; MOST_DISPLACED]) };
        let hook = Box::leak(Box::new(Hook { handler, original: slot + ORIGINAL as u64 }));
        let mut code = jump_to_hook(hook);
        code.resize(ORIGINAL, 0xcc);
        code.extend(displace(start, function, hook.original, &mut moves)?);
        (code.len() <= SLOT).then_some(())?;
        // SAFETY: the slot lies in the new block, and has room for the code.
        unsafe { (slot as *mut u8).copy_from(code.as_ptr(), code.len()) };
        let distance = i32::try_from(slot as i64 - (function as i64 + JUMP as i64)).ok()?;
        jumps.push((function, distance));
    }

    // SAFETY: nothing uses the block yet, and the functions stay executable.
    let protect = |start: u64, size, how| unsafe { region::protect(start as *const u8, size, how) };
    let protect_functions = |how| jumps.iter().try_for_each(|&(start, _)| protect(start, 8, how));
    protect(block as u64, size, Protection::READ_EXECUTE).ok()?;
    let are_writable = protect_functions(Protection::READ_WRITE_EXECUTE).is_ok();
    if are_writable {
        all_moves.clone_from(&moves);
        // SAFETY: the functions are writable, their slots are ready, and other threads have left them.
        pause::others(moves, || jumps.iter().for_each(|&(at, by)| unsafe { write_jump(at, by) }));
    }
    // Code that stays writable still runs.
    let _ = protect_functions(Protection::READ_EXECUTE);
    are_writable.then_some(())
}

/// The path of the library that holds some code. The library must never be unloaded.
pub(crate) fn library_of(address: u64) -> Option<&'static CStr> {
    // SAFETY: zeros are a valid `Dl_info`. The path that `dladdr` gives lasts as long as the library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address as _, &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))
    }
}

/// `mov r11, hook; mov r10, enter; jmp r10`. No argument lies in either register.
fn jump_to_hook(hook: &Hook) -> Vec<u8> {
    let hook = (&raw const *hook as u64).to_le_bytes();
    let enter = (call::enter as *const () as u64).to_le_bytes();
    [&[0x49, 0xbb][..], &hook, &[0x49, 0xba], &enter, &[0x41, 0xff, 0xe2]].concat()
}

/// Returns code for the address `copy` that does what the function at `function` does. `start` is the
/// function's first bytes. Adds a move for each place inside the jump at which a thread could be.
fn displace(start: &[u8], function: u64, copy: u64, moves: &mut Vec<Move>) -> Option<Vec<u8>> {
    let mut decoder = Decoder::with_ip(64, start, function, 0);
    let (mut instructions, mut has_ended) = (Vec::new(), false);
    while decoder.position() < JUMP {
        let instruction = decoder.decode();
        // After the end of a very short function, only padding may be overwritten.
        let is_padding = matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
        (!instruction.is_invalid() && (is_padding || !has_ended)).then_some(())?;
        has_ended |= matches!(
            instruction.flow_control(),
            FlowControl::Return | FlowControl::UnconditionalBranch | FlowControl::IndirectBranch
        );
        instructions.push(instruction);
    }
    let displaced = instructions.len();
    instructions.push(Instruction::with_branch(Code::Jmp_rel32_64, decoder.ip()).ok()?);
    let options = BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS;
    let encoded =
        BlockEncoder::encode(64, InstructionBlock::new(&instructions, copy), options).ok()?;
    for (old, &offset) in instructions[..displaced].iter().zip(&encoded.new_instruction_offsets) {
        // An instruction that had to be rewritten as several has no offset.
        (offset != u32::MAX).then_some(())?;
        if old.ip() != function {
            moves.push(Move { from: old.ip(), to: copy + u64::from(offset) });
        }
    }
    Some(encoded.code_buffer)
}

/// Writes the jump with one store, so that a thread that enters sees all of it or none.
///
/// # Safety
/// Eight bytes at `function` are writable, and no thread is inside the first five.
unsafe fn write_jump(function: u64, distance: i32) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut bytes = (function as *const [u8; 8]).read();
        bytes[0] = 0xe9;
        bytes[1..JUMP].copy_from_slice(&distance.to_le_bytes());
        std::arch::asm!("mov [{}], {}", in(reg) function, in(reg) u64::from_le_bytes(bytes));
    }
}

/// Maps writable memory within a jump's reach of `address`.
fn map_near(address: usize, size: usize) -> Option<*mut c_void> {
    let size = size.next_multiple_of(region::page::size());
    let lowest = address.saturating_sub(NEAR);
    let taken = region::query_range(lowest as *const u8, 2 * NEAR).ok()?;
    let taken: Vec<_> = taken.flatten().map(|region| region.as_range()).collect();
    let beside_taken = taken.iter().flat_map(|range| [range.start.wrapping_sub(size), range.end]);
    beside_taken.filter(|start| start.abs_diff(address) < NEAR).find_map(|start| {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the address is only a hint, so no mapping is replaced. Only the new one is unmapped.
        unsafe {
            let made =
                libc::mmap(start as _, size, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
            let is_near = made.addr().abs_diff(address) < NEAR;
            if !is_near && made != libc::MAP_FAILED {
                libc::munmap(made, size);
            }
            is_near.then_some(made)
        }
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::SeqCst;
    use std::sync::atomic::{AtomicBool, AtomicU32};

    use super::super::call::Call;
    use super::*;

    /// Puts each piece of code 64 bytes after the one before, and returns their addresses.
    fn load(functions: &[&[u8]]) -> Vec<u64> {
        let mut memory =
            region::alloc(64 * functions.len(), Protection::READ_WRITE_EXECUTE).unwrap();
        let start = memory.as_mut_ptr::<u8>() as u64;
        std::mem::forget(memory);
        let place = |(code, at): (&&[u8], u64)| {
            // SAFETY: the code is shorter than its room in the new memory.
            unsafe { (at as *mut u8).copy_from(code.as_ptr(), code.len()) };
            at
        };
        functions.iter().zip((start..).step_by(64)).map(place).collect()
    }

    fn run(function: u64, argument: u32) -> u32 {
        // SAFETY: each test's code is a function of this type.
        unsafe { std::mem::transmute::<u64, extern "C" fn(u32) -> u32>(function)(argument) }
    }

    /// Makes each function return 100 more.
    fn hook(functions: &[u64]) -> Option<()> {
        let add = || Box::new(|call: &Call| call.run() + 100) as Handler;
        // SAFETY: the functions are new, and stay loaded.
        unsafe { hook_all(functions.iter().map(|&function| (function, add())).collect()) }
    }

    #[test]
    fn displaced_instructions_do_what_they_did() {
        let functions = load(&[
            // mov eax, [rip + 1]; ret; the number 7
            &[0x8b, 0x05, 1, 0, 0, 0, 0xc3, 7, 0, 0, 0],
            // test edi, edi; jz +3; mov eax, edi; ret; mov eax, 9; ret
            &[0x85, 0xff, 0x74, 3, 0x89, 0xf8, 0xc3, 0xb8, 9, 0, 0, 0, 0xc3],
            // mov eax, edi; ret; padding
            &[0x89, 0xf8, 0xc3, 0xcc, 0x90],
            // call +1; ret; mov eax, edi; ret
            &[0xe8, 1, 0, 0, 0, 0xc3, 0x89, 0xf8, 0xc3],
        ]);
        hook(&functions).unwrap();
        let results = |argument| functions.iter().map(|&it| run(it, argument)).collect::<Vec<_>>();
        assert_eq!([results(0), results(3)], [[107, 109, 100, 100], [107, 103, 103, 103]]);
    }

    #[test]
    fn one_function_that_is_too_short_leaves_all_unhooked() {
        // mov eax, edi; ret; and then padding, or the start of another function
        let functions = load(&[&[0x89, 0xf8, 0xc3, 0xcc, 0xcc], &[0x89, 0xf8, 0xc3, 0x55, 0x55]]);
        assert_eq!(hook(&functions), None);
        assert_eq!([run(functions[0], 3), run(functions[1], 3)], [3, 3]);
    }

    #[test]
    fn threads_that_are_inside_the_first_bytes_survive() {
        // `pause` is slow, so a thread is nearly always caught just after it, with the addition to come.
        // pause; inc edi; nop; mov eax, edi; ret
        let functions = load(&[&[0xf3, 0x90, 0xff, 0xc7, 0x90, 0x89, 0xf8, 0xc3][..]; 12]);
        for function in functions {
            let (is_done, started) = (AtomicBool::new(false), AtomicU32::new(0));
            std::thread::scope(|scope| {
                for _ in 0..3 {
                    scope.spawn(|| {
                        started.fetch_add(1, SeqCst);
                        while !is_done.load(SeqCst) {
                            assert!(matches!(run(function, 2), 3 | 103));
                        }
                        assert_eq!(run(function, 2), 103);
                    });
                }
                while started.load(SeqCst) < 3 {
                    std::thread::yield_now();
                }
                let hooked = hook(&[function]);
                is_done.store(true, SeqCst);
                hooked.unwrap();
            });
        }
    }
}
