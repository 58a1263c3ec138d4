//! The driver's library: the functions that it exports, and those that the watcher itself calls.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use libloading::Library;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSymbol, ReadCache, SymbolKind};

use super::patch;
use crate::observer::Status;

pub(crate) const SUCCESS: Status = 0;
pub(crate) const INVALID_VALUE: Status = 1;
pub(crate) const OUT_OF_MEMORY: Status = 2;

/// `CU_STREAM_LEGACY`, which is the null stream under another name.
pub(crate) const LEGACY_STREAM: u64 = 1;
/// `CU_STREAM_PER_THREAD`, the calling thread's default stream.
pub(crate) const PER_THREAD_STREAM: u64 = 2;

/// It is never unloaded.
static LIBRARY: LazyLock<Option<Library>> =
    // SAFETY: the driver's library may be loaded at any time.
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.ok());

pub(crate) fn address_of(name: &str) -> Option<u64> {
    // SAFETY: only the symbol's address is taken.
    let symbol = unsafe { LIBRARY.as_ref()?.get::<*const ()>(name.as_bytes()) };
    symbol.ok().map(|address| *address as u64)
}

/// The names of all the functions of the driver's API that the library exports, in order.
pub(crate) fn exported_functions() -> Option<Vec<String>> {
    let path = OsStr::from_bytes(patch::library_of(address_of("cuInit")?)?.to_bytes());
    let file = ReadCache::new(File::open(path).ok()?);
    let elf = ElfFile64::<Endianness, _>::parse(&file).ok()?;
    let functions = elf.dynamic_symbols().filter(|it| it.kind() == SymbolKind::Text);
    let mut names: Vec<String> = functions
        .filter_map(|symbol| symbol.name().ok().filter(|_| !symbol.is_undefined()))
        // The debugger's functions, whose names start with "cudbg", are no part of the API.
        .filter(|name| name.strip_prefix("cu").is_some_and(|it| it.starts_with(char::is_uppercase)))
        .map(String::from)
        .collect();
    names.sort();
    (!names.is_empty()).then_some(names)
}

/// Defines a function for each question. It returns the driver's error, or "not found" if the driver lacks
/// the function.
macro_rules! questions {
    ($($function:ident = $name:literal ($($argument:ident: $type:ty),+);)+) => {$(
        /// # Safety
        /// The rules of the driver's function apply.
        pub(crate) unsafe fn $function($($argument: $type),+) -> Result<(), Status> {
            const NOT_FOUND: Status = 500;
            type Function = unsafe extern "C" fn($($type),+) -> Status;
            static ADDRESS: LazyLock<Option<u64>> = LazyLock::new(|| address_of($name));
            let address = ADDRESS.ok_or(NOT_FOUND)?;
            // SAFETY: this is the function's type in cuda.h, and the caller keeps its rules.
            match unsafe { std::mem::transmute::<u64, Function>(address)($($argument),+) } {
                SUCCESS => Ok(()),
                error => Err(error),
            }
        }
    )+};
}

questions! {
    capture_status = "cuStreamIsCapturing"(stream: u64, status: &mut u32);
    pointer_attributes = "cuPointerGetAttributes"(count: u32, attributes: &u32, values: &*mut u32, address: u64);
    function_parameter = "cuFuncGetParamInfo"(function: u64, index: usize, offset: &mut usize, size: &mut usize);
    kernel_parameter = "cuKernelGetParamInfo"(kernel: u64, index: usize, offset: &mut usize, size: &mut usize);
    graph_nodes = "cuGraphGetNodes"(graph: u64, nodes: *mut u64, count: &mut usize);
    node_type = "cuGraphNodeGetType"(node: u64, kind: &mut u32);
    kernel_node = "cuGraphKernelNodeGetParams_v2"(node: u64, parameters: *mut u64);
    copy_node = "cuGraphMemcpyNodeGetParams"(node: u64, parameters: *mut u64);
    fill_node = "cuGraphMemsetNodeGetParams"(node: u64, parameters: *mut u64);
    operations_node = "cuGraphBatchMemOpNodeGetParams"(node: u64, parameters: *mut u64);
    child_graph = "cuGraphChildGraphNodeGetGraph"(node: u64, graph: *mut u64);
}

/// # Safety
/// The program is handing this stream to the driver.
pub(crate) unsafe fn is_capturing(stream: u64) -> bool {
    let mut status = 0;
    // SAFETY: the caller's promise. An error leaves the status at zero.
    let _ = unsafe { capture_status(stream, &mut status) };
    status != 0
}

/// The `CUmemorytype` of an address. It is zero for ordinary host memory, and where nothing is mapped.
pub(crate) fn memory_type(address: u64) -> u32 {
    /// `CU_POINTER_ATTRIBUTE_MEMORY_TYPE`.
    const MEMORY_TYPE: u32 = 2;
    let mut kind = 0;
    // SAFETY: the driver checks the address, and writes one integer. An error leaves it at zero.
    let _ = unsafe { pointer_attributes(1, &MEMORY_TYPE, &(&raw mut kind), address) };
    kind
}
