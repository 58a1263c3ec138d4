//! Diverts functions of this process, all of a set or none.
//!
//! Libraries keep pointers to the driver's functions, and CUDA's only official callbacks belong to the
//! profiler. So one instruction of a function's [prologue] becomes a jump to its *slot*, in a block of code
//! nearby. There the prologue is undone and the hook is entered. The slot also holds a copy of the prologue
//! with a jump back to the rest, through which the hook calls the function.
//!
//! Other threads run on meanwhile. Each runs either the old instruction or the jump, and both are right.

use std::arch::asm;
use std::ffi::{CStr, c_void};
use std::sync::Mutex;

use iced_x86::{BlockEncoder, BlockEncoderOptions, Code, Instruction, InstructionBlock};
use region::Protection;

use super::call::{self, Handler, Hook};
use super::prologue::{self, FETCH, JUMP, Prologue};

const SLOT: usize = 128;
/// A jump reaches 2 GiB. This leaves 256 MiB for the size of the library.
const NEAR: usize = 7 << 28;

/// Makes each function call its handler. Returns `None`, with nothing changed, if any cannot be hooked.
///
/// # Safety
/// The addresses are those of distinct functions of one library that is never unloaded. Each returns an
/// integer of at most 32 bits. If a function is hooked already, its new handler runs first.
pub(crate) unsafe fn hook_all(functions: Vec<(u64, Handler)>) -> Option<()> {
    /// Two sets may share a function, or a page.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().ok()?;

    // The hooks stay for good, so their library must too. For an executable this does nothing.
    let own = library_of(call::enter as *const () as u64)?;
    // SAFETY: it loads nothing.
    unsafe {
        libc::dlopen(own.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE)
    };

    let size = functions.len() * SLOT;
    let block = map_near(functions.first()?.0 as usize, size)?;
    let mut jumps = Vec::new();
    for ((function, handler), slot) in functions.into_iter().zip((block as u64..).step_by(SLOT)) {
        // SAFETY: a library's code is readable, and more of the library follows each function.
        let start = unsafe { (function as *const [u8; prologue::MOST_BYTES]).read() };
        let Prologue { frame, site, undo } = prologue::read(&start, function)?;
        let back = Instruction::with_branch(Code::Jmp_rel32_64, site.next_ip()).ok()?;
        let mut code = encode(&[&frame[..], &[site, back]].concat(), slot)?;
        let entry = slot + code.len() as u64;
        code.extend(encode(&undo, entry)?);
        code.extend(jump_to_hook(Box::leak(Box::new(Hook { handler, original: slot }))));
        (code.len() <= SLOT).then_some(())?;
        // SAFETY: the slot lies in the new block, and has room for the code.
        unsafe { (slot as *mut u8).copy_from(code.as_ptr(), code.len()) };
        let distance = i32::try_from(entry as i64 - (site.ip() as i64 + JUMP as i64)).ok()?;
        jumps.push((site.ip(), distance));
    }

    // SAFETY: nothing uses the block yet, and the functions stay executable.
    let protect = |start: u64, size, how| unsafe { region::protect(start as *const u8, size, how) };
    let protect_functions = |how| jumps.iter().try_for_each(|&(site, _)| protect(site, JUMP, how));
    protect(block as u64, size, Protection::READ_EXECUTE).ok()?;
    let are_writable = protect_functions(Protection::READ_WRITE_EXECUTE).is_ok();
    if are_writable {
        // SAFETY: the sites are writable, and their slots are ready.
        jumps.iter().for_each(|&(site, distance)| unsafe { write_jump(site, distance) });
        drop_fetched_code();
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

/// Returns code for the address `at` that does what the instructions do where they came from.
fn encode(instructions: &[Instruction], at: u64) -> Option<Vec<u8>> {
    let block = InstructionBlock::new(instructions, at);
    Some(BlockEncoder::encode(64, block, BlockEncoderOptions::NONE).ok()?.code_buffer)
}

/// Writes the jump with one store, so that another thread sees all of it or none.
///
/// # Safety
/// `site` is the address of a [`Prologue::site`], on a writable page.
unsafe fn write_jump(site: u64, distance: i32) {
    // These eight bytes hold the jump, and lie in its block.
    let word = site.min(site - site % FETCH + FETCH - 8);
    let jump = [&[0xe9][..], &distance.to_le_bytes()].concat();
    // SAFETY: the block lies on the site's page, and the bytes beside the jump keep their values. `xchg` is
    // atomic even where it is not aligned.
    unsafe {
        let mut bytes = (word as *const [u8; 8]).read();
        bytes[(site - word) as usize..][..JUMP].copy_from_slice(&jump);
        asm!("xchg [{}], {}", in(reg) word, inout(reg) u64::from_le_bytes(bytes) => _);
    }
}

/// Makes every core that runs this process fetch its instructions anew, so that no later call misses a hook.
///
/// Where the kernel lacks this, the change of protection that follows interrupts those cores instead.
fn drop_fetched_code() {
    for command in [
        libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE,
        libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE,
    ] {
        // SAFETY: the call touches no memory.
        unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) };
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
mod tests;
