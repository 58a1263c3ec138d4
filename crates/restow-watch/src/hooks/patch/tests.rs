//! Hooks in functions that start as the drivers' do.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{mem, ptr, thread};

use iced_x86::Decoder;

use super::super::call::Call;
use super::*;

/// `cmp dword ptr [rip], 0x321cba00`
const COMPARE: &[u8] = &[0x81, 0x3d, 0, 0, 0, 0, 0x00, 0xba, 0x1c, 0x32];
/// `push rbp; mov rbp, rsp; push r12; sub rsp, 8`
const FRAME: &[u8] = &[0x55, 0x48, 0x89, 0xe5, 0x41, 0x54, 0x48, 0x83, 0xec, 8];
/// `mov r12d, edi; mov eax, r12d; mov r12, [rbp - 8]; leave; ret`
const RETURN_FROM_FRAME: &[u8] =
    &[0x41, 0x89, 0xfc, 0x44, 0x89, 0xe0, 0x4c, 0x8b, 0x65, 0xf8, 0xc9, 0xc3];
/// `mov eax, edi; ret`
const RETURN: &[u8] = &[0x89, 0xf8, 0xc3];
const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];

/// Functions that return their argument: as in driver 580, as in 595, and as 595 would be with `endbr64`.
const LIKE_DRIVERS: [&[&[u8]]; 3] =
    [&[FRAME, COMPARE, RETURN_FROM_FRAME], &[COMPARE, RETURN], &[ENDBR64, COMPARE, RETURN]];

/// Puts the pieces of code one after the other at the start of a new page, and returns its address.
fn load(pieces: &[&[u8]]) -> u64 {
    let code = pieces.concat();
    let mut memory = region::alloc(code.len(), Protection::READ_WRITE_EXECUTE).unwrap();
    let start = memory.as_mut_ptr::<u8>();
    mem::forget(memory);
    // SAFETY: the new memory has room for the code.
    unsafe { start.copy_from(code.as_ptr(), code.len()) };
    start as u64
}

/// Calls a function, and checks that it keeps the registers that the prologues save.
fn run(function: u64, argument: u32) -> u32 {
    let (result, rbp, r12): (u32, u64, u64);
    // SAFETY: each test's code is a function of this type. `rbp` is put back, and the stack stays aligned.
    unsafe {
        asm!(
            "push rbp; push rbp; mov ebp, 5",
            "call rax",
            "mov rcx, rbp; pop rbp; pop rbp",
            in("edi") argument, in("rax") function, lateout("eax") result, inout("r12") 12_u64 => r12,
            lateout("rcx") rbp, clobber_abi("C"),
        );
    }
    assert_eq!((rbp, r12), (5, 12));
    result
}

/// Makes each function return 100 more.
fn hook(functions: &[u64]) -> Option<()> {
    let add = || Box::new(|call: &Call| call.run() + 100) as Handler;
    // SAFETY: the functions are new, and stay loaded.
    unsafe { hook_all(functions.iter().map(|&function| (function, add())).collect()) }
}

#[test]
fn copied_instructions_do_what_they_did() {
    let functions = [
        // mov eax, [rip + 1]; ret; the number 7
        load(&[&[0x8b, 0x05, 1, 0, 0, 0, 0xc3, 7, 0, 0, 0]]),
        // call +1; ret
        load(&[&[0xe8, 1, 0, 0, 0, 0xc3], RETURN]),
        // cmp dword ptr [rip + 7], 7; sete al; movzx eax, al; ret; the number 7
        load(&[&[0x83, 0x3d, 7, 0, 0, 0, 7, 0x0f, 0x94, 0xc0, 0x0f, 0xb6, 0xc0, 0xc3, 7, 0, 0, 0]]),
        // Here `sub rsp, 256` is too near the end of a block to be the site.
        load(&[FRAME, &[0x41, 0x54, 0x48, 0x81, 0xec, 0, 1, 0, 0], COMPARE, RETURN_FROM_FRAME]),
    ];
    hook(&functions).unwrap();
    assert_eq!(functions.map(|it| run(it, 3)), [107, 103, 101, 103]);
}

#[test]
fn a_function_can_be_hooked_twice() {
    let functions = LIKE_DRIVERS.map(load);
    for expected in [103, 203] {
        hook(&functions).unwrap();
        assert_eq!(functions.map(|it| run(it, 3)), [expected; 3]);
    }
}

#[test]
fn one_function_without_a_site_leaves_all_unhooked() {
    let without_site = [
        load(&[RETURN, COMPARE]),
        // `mov eax, edi` cannot be undone.
        load(&[&RETURN[..2], COMPARE, RETURN]),
        // The jump would lie in two blocks.
        load(&[&[0xcc; 12], COMPARE, RETURN]) + 12,
    ];
    for function in without_site {
        let functions = [load(LIKE_DRIVERS[0]), function];
        assert_eq!(hook(&functions), None);
        assert_eq!(functions.map(|it| run(it, 3)), [3, 3]);
    }
    // `mov rbp, rsp` loses the caller's `rbp` unless that was pushed.
    assert_eq!(hook(&[load(&[&FRAME[1..], COMPARE])]), None);
}

#[test]
fn a_thread_that_was_stopped_after_any_instruction_can_go_on() {
    for pieces in LIKE_DRIVERS {
        let (code, function) = (pieces.concat(), load(pieces));
        hook(&[function]).unwrap();
        for next in Decoder::new(64, &code, 0) {
            // It runs the old instructions before `next`, and then `jmp [rip]` into the hooked function.
            let (before, rest) = (&code[..next.ip() as usize], function + next.ip());
            let resumed = load(&[before, &[0xff, 0x25, 0, 0, 0, 0], &rest.to_le_bytes()]);
            assert!(matches!(run(resumed, 3), 3 | 103), "{next:?}");
        }
    }
}

#[test]
fn threads_that_take_no_signals_run_on_while_hooks_go_in() {
    let mut random = fastrand::Rng::with_seed(1);
    let functions: Vec<_> = (0..300).map(|_| load(random.choice(LIKE_DRIVERS).unwrap())).collect();
    let hooked = AtomicUsize::new(0);
    let spin = || {
        // SAFETY: zeros are a valid set, and only this thread's mask changes.
        unsafe {
            let mut all = mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_BLOCK, &all, ptr::null_mut());
        }
        for (index, &function) in functions.iter().enumerate() {
            while hooked.load(SeqCst) <= index {
                assert!(matches!(run(function, 3), 3 | 103));
            }
            assert_eq!(run(function, 3), 103);
        }
    };
    thread::scope(|scope| {
        (0..4).for_each(|_| drop(scope.spawn(spin)));
        for &function in &functions {
            thread::sleep(Duration::from_micros(random.u64(..500)));
            // If this fails, the threads' last check says so.
            let _ = hook(&[function]);
            hooked.fetch_add(1, SeqCst);
        }
    });
}
