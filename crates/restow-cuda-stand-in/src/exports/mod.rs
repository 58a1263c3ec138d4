//! The functions of cuda.h, by topic. They find their objects in the [state](crate::state), and leave
//! the rules to those.

/// Exports each function behind the first instructions that driver 580 has. restow-watch hooks what real
/// drivers start with, and not all that Rust's compiler may choose.
macro_rules! export {
    ($($name:ident)+) => {$(
        const _: () = {
            // SAFETY: no other symbol has this name, and the code jumps to the function with the registers
            // and the stack that it was given.
            #[unsafe(export_name = stringify!($name))]
            #[unsafe(naked)]
            unsafe extern "C" fn entry() {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!(
                    ".balign 16",
                    "push rbp; mov rbp, rsp; push r12; sub rsp, 8",
                    "cmp dword ptr [rip], 0x321cba00",
                    "leave; jmp {}",
                    sym $name,
                );
                #[cfg(not(target_arch = "x86_64"))]
                std::arch::naked_asm!("b {}", sym $name);
            }
        };
    )+};
}

mod captures;
mod devices;
mod kernels;
mod memory;
mod nodes;
mod streams;
mod unsupported;
