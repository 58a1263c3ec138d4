//! Finds the one instruction of a function that a jump can replace while other threads run it.
//!
//! A thread may be stopped between any two instructions, so the jump must not cover the start of a second
//! one. It replaces the first instruction that is long enough, the *site*. Before that there may only be
//! instructions that build a stack frame, since those can be undone. The drivers start their functions in
//! two ways:
//!
//! | driver | before the site | site |
//! |---|---|---|
//! | 550, 555, 595 | nothing | `cmp [rip + state], constant` |
//! | 575, 580, 590 | `push rbp; mov rbp, rsp; push r12; sub rsp, 8` | the same |

use iced_x86::{Code, Decoder, Instruction, Register};

/// The size of `jmp rel32`.
pub(crate) const JUMP: usize = 5;
/// A processor fetches code in aligned blocks of at least this size. It could see half of a jump that lay
/// in two of them.
pub(crate) const FETCH: u64 = 16;
/// The site must end within this many bytes of the function's start.
pub(crate) const MOST_BYTES: usize = 32;

pub(crate) struct Prologue {
    /// The function's instructions before the site.
    pub(crate) frame: Vec<Instruction>,
    pub(crate) site: Instruction,
    /// Run at the site, these give the stack and the registers the values that they had at the call.
    pub(crate) undo: Vec<Instruction>,
}

/// Reads the first bytes of the function at `address`. Returns `None` if it has no site.
pub(crate) fn read(start: &[u8; MOST_BYTES], address: u64) -> Option<Prologue> {
    let mut decoder = Decoder::with_ip(64, start, address, 0);
    let (mut frame, mut undo) = (Vec::new(), Vec::new());
    loop {
        let next = Some(decoder.decode()).filter(|it| !it.is_invalid())?;
        if next.len() >= JUMP && next.ip() % FETCH + JUMP as u64 <= FETCH {
            undo.reverse();
            return Some(Prologue { frame, site: next, undo });
        }
        let is_saved = |register| undo.iter().any(|it: &Instruction| it.op0_register() == register);
        match (next.code(), next.op0_register(), next.op1_register()) {
            (Code::Endbr64, ..) => {}
            // The `pop` undoes this too.
            (Code::Mov_rm64_r64 | Code::Mov_r64_rm64, Register::RBP, Register::RSP)
                if is_saved(Register::RBP) => {}
            (Code::Push_r64, register, _) => {
                undo.push(Instruction::with1(Code::Pop_r64, register).ok()?)
            }
            (Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32, Register::RSP, _) => {
                let size = next.immediate(1) as i32;
                undo.push(Instruction::with2(Code::Add_rm64_imm32, Register::RSP, size).ok()?)
            }
            _ => return None,
        }
        frame.push(next);
    }
}
