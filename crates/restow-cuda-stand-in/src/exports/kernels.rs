//! The calls that load modules and launch their kernels.

use std::ffi::{CStr, c_char, c_void};

use crate::commands::Command;
use crate::functions::{Function, parameter_sizes};
use crate::handle::Handle;
use crate::kernels::{Job, Kernel, THREADS};
use crate::nodes::Node;
use crate::state::call;
use crate::status::{INVALID_HANDLE, INVALID_PTX, INVALID_VALUE, NOT_FOUND, Status, require};

export! {
    cuModuleLoadData cuModuleUnload cuModuleGetFunction cuFuncGetParamInfo cuLaunchKernel
}

/// Far from all other handles.
const FIRST_FUNCTION: Handle = 1 << 30;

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

extern "C" fn cuModuleUnload(module: Handle) -> Status {
    call("cuModuleUnload", |state, _| {
        state.functions.retain(|_, function| function.module != module);
        state.modules.remove(&module).map(drop).ok_or(INVALID_HANDLE)
    })
}

unsafe extern "C" fn cuModuleGetFunction(
    function: &mut Handle,
    module: Handle,
    name: *const c_char,
) -> Status {
    call("cuModuleGetFunction", |state, _| {
        // SAFETY: the name ends with a NUL.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let text = state.modules.get(&module).ok_or(INVALID_HANDLE)?;
        let kernel = Kernel::named(&name).filter(|(_, parameter)| text.contains(parameter));
        let kernel = kernel.map(|(kernel, _)| kernel);
        require(kernel.is_some() || name.starts_with("idle"), NOT_FOUND)?;
        let sizes = parameter_sizes(text, &name).ok_or(NOT_FOUND)?;
        // Like the driver, it reuses the handles of unloaded functions.
        let mut handles = FIRST_FUNCTION..;
        *function = handles.find(|it| !state.functions.contains_key(it)).ok_or(NOT_FOUND)?;
        state.functions.insert(*function, Function { module, kernel, sizes });
        Ok(())
    })
}

/// The offset that it gives ignores alignment.
extern "C" fn cuFuncGetParamInfo(
    function: Handle,
    index: usize,
    offset: &mut usize,
    size: &mut usize,
) -> Status {
    call("cuFuncGetParamInfo", |state, _| {
        let sizes = &state.functions.get(&function).ok_or(INVALID_HANDLE)?.sizes;
        *size = *sizes.get(index).ok_or(INVALID_VALUE)?;
        *offset = sizes[..index].iter().sum();
        Ok(())
    })
}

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
        let found = state.functions.get(&function).ok_or(INVALID_HANDLE)?;
        let (kernel, sizes) = (found.kernel, found.sizes.clone());
        let shape = [grid_y, grid_z, threads, block_y, block_z];
        require(
            blocks > 0 && shape == [1, 1, kernel.map_or(THREADS, Kernel::threads), 1, 1],
            INVALID_VALUE,
        )?;
        // SAFETY: the caller gives the kernel's parameters, whose sizes its PTX was checked to have.
        let job = kernel.map(|kernel| unsafe { kernel.job(parameters, blocks, &state.memory) });
        let command = Command::Run(job.unwrap_or(Job::Copy(Vec::new())));
        // SAFETY: as above.
        state.push_node(device, stream, command, || unsafe {
            Node::kernel(function, &sizes, parameters)
        })
    })
}
