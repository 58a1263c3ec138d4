//! The calls that load modules and launch their kernels.

use std::ffi::{CStr, c_char, c_void};

use crate::commands::Command;
use crate::handle::Handle;
use crate::kernels::{Kernel, THREADS};
use crate::state::call;
use crate::status::{INVALID_HANDLE, INVALID_PTX, INVALID_VALUE, NOT_FOUND, Status, require};

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: &mut Handle, text: *const c_char) -> Status {
    call("cuModuleLoadData", |state, _| {
        // SAFETY: PTX ends with a NUL.
        let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
        require(text.contains(".version"), INVALID_PTX)?;
        *module = state.new_handle();
        state.modules.insert(*module, text.into_owned());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Status {
    call("cuModuleUnload", |state, _| {
        state.functions.retain(|_, (owner, _)| *owner != module);
        state.modules.remove(&module).map(drop).ok_or(INVALID_HANDLE)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: &mut Handle,
    module: Handle,
    name: *const c_char,
) -> Status {
    call("cuModuleGetFunction", |state, _| {
        // SAFETY: the name ends with a NUL.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let (kernel, parameter) = Kernel::named(&name).ok_or(NOT_FOUND)?;
        let text = state.modules.get(&module).ok_or(INVALID_HANDLE)?;
        require(text.contains(&parameter), NOT_FOUND)?;
        *function = state.new_handle();
        state.functions.insert(*function, (module, kernel));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    blocks: u32,
    grid_y: u32,
    grid_z: u32,
    threads: u32,
    block_y: u32,
    block_z: u32,
    _shared_bytes: u32,
    stream: Handle,
    parameters: *const *const c_void,
    _extra: usize,
) -> Status {
    call("cuLaunchKernel", |state, device| {
        let &(_, kernel) = state.functions.get(&function).ok_or(INVALID_HANDLE)?;
        let shape = [grid_y, grid_z, threads, block_y, block_z];
        require(blocks > 0 && shape == [1, 1, THREADS, 1, 1], INVALID_VALUE)?;
        // SAFETY: the caller gives the kernel's parameters, whose sizes its PTX was checked to have.
        let job = unsafe { kernel.job(parameters, blocks, &state.memory) };
        state.push(device, stream, Command::Run(job))
    })
}
