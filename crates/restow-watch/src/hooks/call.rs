//! A call that a hook has caught, whatever its function's type.
//!
//! On x86-64 the first six integers and eight floats lie in registers, and the other arguments on the
//! stack. The caller removes those, so a function can be given more arguments than it takes.

use std::arch::naked_asm;

use crate::observer::Status;

/// The words of the stack that are passed on. The longest function of CUDA 13.2 uses nine.
type StackWords = [u64; 24];

/// What runs in place of a function.
pub(crate) type Handler = Box<dyn Fn(&Call) -> Status + Sync>;

pub(crate) struct Hook {
    pub(crate) handler: Handler,
    /// The address of code that does what the function did before it was hooked.
    pub(crate) original: u64,
}

/// [`enter`] builds this on the stack, just below the return address.
#[repr(C)]
pub(crate) struct Call {
    integers: [u64; 6],
    floats: [f64; 8],
    stack: *const StackWords,
    hook: &'static Hook,
}

impl Call {
    /// The integer or pointer argument at `index`. A 32-bit argument's upper half holds anything.
    pub(crate) fn argument(&self, index: usize) -> u64 {
        match index.checked_sub(self.integers.len()) {
            None => self.integers[index],
            // SAFETY: the caller's frames lie there.
            Some(index) => unsafe { (*self.stack)[index] },
        }
    }

    /// Makes the call that the program asked for.
    pub(crate) fn run(&self) -> Status {
        #[repr(C)]
        struct OnStack(StackWords);
        #[rustfmt::skip]
        type Function = unsafe extern "C" fn(
            u64, u64, u64, u64, u64, u64, f64, f64, f64, f64, f64, f64, f64, f64, OnStack,
        ) -> Status;

        let ([a, b, c, d, e, f], [s, t, u, v, w, x, y, z]) = (self.integers, self.floats);
        // SAFETY: the function finds each of the program's arguments where the program put it. The
        // stack's words beyond them are in the frames of the thread's callers, or its control block.
        unsafe {
            let original = std::mem::transmute::<u64, Function>(self.hook.original);
            original(a, b, c, d, e, f, s, t, u, v, w, x, y, z, OnStack(*self.stack))
        }
    }
}

/// Every hooked function jumps here, with the address of its [`Hook`] in r11.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn enter() {
    extern "C" fn handle(call: &Call) -> Status {
        (call.hook.handler)(call)
    }
    // A `Call` takes 128 bytes, and 8 more align the stack.
    naked_asm!(
        ".cfi_startproc",
        "sub rsp, 136",
        ".cfi_adjust_cfa_offset 136",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "mov [rsp + 16], rdx",
        "mov [rsp + 24], rcx",
        "mov [rsp + 32], r8",
        "mov [rsp + 40], r9",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "movsd [rsp + 48 + 8 * \\n], xmm\\n",
        ".endr",
        "lea rax, [rsp + 144]",
        "mov [rsp + 112], rax",
        "mov [rsp + 120], r11",
        "mov rdi, rsp",
        "call {handle}",
        "add rsp, 136",
        ".cfi_adjust_cfa_offset -136",
        "ret",
        ".cfi_endproc",
        handle = sym handle,
    )
}
