//! What each of the driver's functions does with device memory. Each number is an argument's index.
//!
//! A name here also stands for its `_ptsz` or `_ptds` variant. A function that is neither in the table nor
//! in `harmless.txt` is unknown.

use super::copies::Side::{Either, Host};
use super::graphs::{COPY, FILL, KERNEL, OPERATIONS};
use super::operands::Node::{self, Graph, Of, OldKernel, Tagged};
use super::operands::Operands::{self, *};
use super::streams;
use Role::*;
use Stream::{Argument, Default, InConfig};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Role {
    /// It puts work on a stream.
    Queues(Stream, Operands),
    /// It needs the addresses mapped during the call.
    Asks(Operands),
    /// It hands the addresses on.
    Exports(Operands),
    /// It may run out of device memory. The product of these arguments, if there are any, is the size.
    Allocates(&'static [usize]),
    /// `cuMemCreate`, which may allocate on the host instead.
    CreatesPiece,
    /// It may unload kernels.
    Unloads,
    /// It adds a node to the graph in the second argument, or changes a node.
    AddsNode(Node, usize),
    ChangesNode(Node, usize),
    /// It makes an executable graph, with the flags that are given in this way.
    Instantiates(Flags),
    UpdatesExecutable,
    /// Its arguments are an executable graph, a node and the node's new description.
    ChangesExecutableNode(Node),
    LaunchesGraph,
    DestroysExecutable,
    DestroysGraph,
}

/// Where a call's stream is given.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stream {
    Default,
    Argument(usize),
    /// In the `CUlaunchConfig` that the first argument points to.
    InConfig,
}

/// Where an instantiation's flags are given.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Flags {
    None,
    InThirdArgument,
    BehindThirdArgument,
}

const FIRST: Operands = Addresses(&[0]);
const SECOND: Operands = Addresses(&[1]);
const THIRD: Operands = Addresses(&[2]);
const FOURTH: Operands = Addresses(&[3]);

/// Each role, and the names of its functions without the leading "cu".
#[rustfmt::skip]
const TABLE: &[(Role, &str)] = &[
    (Queues(Argument(8), Kernel(0, 9, Some(10))), "LaunchKernel"),
    (Queues(Argument(8), Kernel(0, 9, None)), "LaunchCooperativeKernel"),
    (Queues(InConfig, Kernel(1, 2, Some(3))), "LaunchKernelEx"),
    // These deprecated launches keep their parameters in the function, or use several streams.
    (Asks(Hidden), "Launch LaunchGrid LaunchGridAsync LaunchCooperativeKernelMultiDevice"),

    (Queues(Default, Linear(Either)), "Memcpy MemcpyDtoD_v2"),
    (Queues(Argument(3), Linear(Either)), "MemcpyAsync MemcpyDtoDAsync_v2"),
    (Queues(Argument(4), Linear(Either)), "MemcpyWithAttributesAsync"),
    (Queues(Default, Linear(Host)), "MemcpyHtoD_v2"),
    (Queues(Argument(3), Linear(Host)), "MemcpyHtoDAsync_v2"),
    // The driver goes by the addresses, so it accepts a target on the device here.
    (Queues(Default, Addresses(&[0, 1])), "MemcpyDtoH_v2"),
    (Queues(Argument(3), Addresses(&[0, 1])), "MemcpyDtoHAsync_v2"),
    (Queues(Default, Addresses(&[0, 2])), "MemcpyPeer"),
    (Queues(Argument(5), Addresses(&[0, 2])), "MemcpyPeerAsync"),
    (Queues(Default, FIRST), "MemcpyAtoD_v2"),
    (Queues(Default, THIRD), "MemcpyDtoA_v2"),
    (Queues(Default, Copy2d), "Memcpy2D_v2 Memcpy2DUnaligned_v2"),
    (Queues(Argument(1), Copy2d), "Memcpy2DAsync_v2"),
    (Queues(Default, Copy3d), "Memcpy3D_v2 Memcpy3DPeer"),
    (Queues(Argument(1), Copy3d), "Memcpy3DAsync_v2 Memcpy3DPeerAsync"),
    (Queues(Argument(8), CopyList), "MemcpyBatchAsync"),
    (Queues(Argument(7), CopyList), "MemcpyBatchAsync_v2"),
    (Queues(Argument(4), Copy3dList), "Memcpy3DBatchAsync"),
    (Queues(Argument(3), Copy3dList), "Memcpy3DBatchAsync_v2"),
    (Queues(Argument(2), Copy3dOperation), "Memcpy3DWithAttributesAsync"),

    (Queues(Default, FIRST), "MemsetD8_v2 MemsetD16_v2 MemsetD32_v2"),
    (Queues(Default, FIRST), "MemsetD2D8_v2 MemsetD2D16_v2 MemsetD2D32_v2"),
    (Queues(Argument(3), FIRST), "MemsetD8Async MemsetD16Async MemsetD32Async"),
    (Queues(Argument(5), FIRST), "MemsetD2D8Async MemsetD2D16Async MemsetD2D32Async"),

    (Queues(Argument(0), SECOND), "StreamWaitValue32 StreamWaitValue32_v2 StreamWaitValue64 \
        StreamWaitValue64_v2 StreamWriteValue32 StreamWriteValue32_v2 StreamWriteValue64 \
        StreamWriteValue64_v2 StreamAttachMemAsync"),
    (Queues(Argument(0), StreamOperations), "StreamBatchMemOp StreamBatchMemOp_v2"),
    (Queues(Argument(3), FIRST), "MemPrefetchAsync"),
    (Queues(Argument(4), FIRST), "MemPrefetchAsync_v2"),
    (Queues(Argument(7), AddressList), "MemPrefetchBatchAsync MemDiscardAndPrefetchBatchAsync"),
    (Queues(Argument(4), AddressList), "MemDiscardBatchAsync"),
    (Queues(Argument(4), Decompressions), "MemBatchDecompressAsync"),

    (Asks(FIRST), "MemAdvise MemAdvise_v2"),
    (Asks(SECOND), "TensorMapReplaceAddress"),
    (Asks(THIRD), "PointerGetAttribute PointerSetAttribute MemGetAddressRange_v2 MemGetAccess"),
    (Asks(FOURTH), "PointerGetAttributes MemRangeGetAttribute TensorMapEncodeTiled \
        TensorMapEncodeIm2col TensorMapEncodeIm2colWide"),
    (Asks(Addresses(&[4])), "MemRangeGetAttributes"),

    (Exports(SECOND), "IpcGetMemHandle MemRetainAllocationHandle MemGetHandleForAddressRange \
        MemPoolExportPointer"),
    (Exports(THIRD), "MulticastBindAddr TexRefSetAddress_v2 TexRefSetAddress2D_v2 TexRefSetAddress2D_v3"),
    (Exports(FOURTH), "MulticastBindAddr_v2"),
    (Exports(Resource), "TexObjectCreate SurfObjectCreate"),

    (Allocates(&[1]), "MemAlloc_v2 MemAllocAsync MemAllocFromPoolAsync"),
    (Allocates(&[2, 3]), "MemAllocPitch_v2"),
    (CreatesPiece, "MemCreate"),
    // The driver loads a kernel when it is first asked about.
    (Allocates(&[]), "ModuleLoad ModuleLoadData ModuleLoadDataEx ModuleLoadFatBinary ModuleGetFunction \
        ModuleGetGlobal_v2 LibraryLoadData LibraryLoadFromFile LibraryGetModule LibraryGetGlobal \
        KernelGetFunction KernelGetAttribute KernelSetAttribute FuncLoad FuncGetAttribute \
        FuncSetAttribute ArrayCreate_v2 Array3DCreate_v2 MipmappedArrayCreate CtxSetLimit CtxCreate_v2 \
        CtxCreate_v3 CtxCreate_v4 DevicePrimaryCtxRetain GreenCtxCreate StreamCreate \
        StreamCreateWithPriority GraphUpload"),
    (Unloads, "ModuleUnload LibraryUnload CtxDestroy CtxDestroy_v2 CtxDetach GreenCtxDestroy \
        DevicePrimaryCtxRelease DevicePrimaryCtxRelease_v2 DevicePrimaryCtxReset DevicePrimaryCtxReset_v2"),

    (AddsNode(OldKernel, 4), "GraphAddKernelNode"),
    (AddsNode(Of(KERNEL), 4), "GraphAddKernelNode_v2"),
    (AddsNode(Of(COPY), 4), "GraphAddMemcpyNode"),
    (AddsNode(Of(FILL), 4), "GraphAddMemsetNode"),
    (AddsNode(Of(OPERATIONS), 4), "GraphAddBatchMemOpNode"),
    (AddsNode(Graph, 4), "GraphAddChildGraphNode"),
    (AddsNode(Tagged, 4), "GraphAddNode"),
    (AddsNode(Tagged, 5), "GraphAddNode_v2"),
    (ChangesNode(OldKernel, 1), "GraphKernelNodeSetParams"),
    (ChangesNode(Of(KERNEL), 1), "GraphKernelNodeSetParams_v2"),
    (ChangesNode(Of(COPY), 1), "GraphMemcpyNodeSetParams"),
    (ChangesNode(Of(FILL), 1), "GraphMemsetNodeSetParams"),
    (ChangesNode(Of(OPERATIONS), 1), "GraphBatchMemOpNodeSetParams"),
    (ChangesNode(Tagged, 1), "GraphNodeSetParams"),
    (ChangesNode(Graph, 1), "GraphClone"),
    (ChangesExecutableNode(OldKernel), "GraphExecKernelNodeSetParams"),
    (ChangesExecutableNode(Of(KERNEL)), "GraphExecKernelNodeSetParams_v2"),
    (ChangesExecutableNode(Of(COPY)), "GraphExecMemcpyNodeSetParams"),
    (ChangesExecutableNode(Of(FILL)), "GraphExecMemsetNodeSetParams"),
    (ChangesExecutableNode(Of(OPERATIONS)), "GraphExecBatchMemOpNodeSetParams"),
    (ChangesExecutableNode(Graph), "GraphExecChildGraphNodeSetParams"),
    (ChangesExecutableNode(Tagged), "GraphExecNodeSetParams"),
    (Instantiates(Flags::None), "GraphInstantiate GraphInstantiate_v2"),
    (Instantiates(Flags::InThirdArgument), "GraphInstantiateWithFlags"),
    (Instantiates(Flags::BehindThirdArgument), "GraphInstantiateWithParams"),
    (UpdatesExecutable, "GraphExecUpdate GraphExecUpdate_v2"),
    (LaunchesGraph, "GraphLaunch"),
    (DestroysExecutable, "GraphExecDestroy"),
    (DestroysGraph, "GraphDestroy"),
];

/// What the watcher knows of a function.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Knowledge {
    Watched(Role),
    Harmless,
    Unknown,
}

/// The name of the function that `name` is the per-thread variant of, if it is one. In such a variant, the
/// null stream is the calling thread's default stream.
pub(crate) fn without_per_thread_suffix(name: &str) -> Option<&str> {
    name.strip_suffix("_ptsz").or_else(|| name.strip_suffix("_ptds"))
}

pub(crate) fn look_up(name: &str) -> Knowledge {
    let name = without_per_thread_suffix(name).unwrap_or(name);
    let short = name.strip_prefix("cu").unwrap_or(name);
    let is_in = |names: &str| {
        let mut names = names.split_ascii_whitespace();
        names.any(|it| it.strip_suffix('*').map_or(it == short, |start| short.starts_with(start)))
    };
    let mut harmless = include_str!("harmless.txt").lines().filter(|line| !line.starts_with('#'));
    let is_followed = streams::CAPTURING.contains(&name) || streams::DESTROYING.contains(&name);
    match TABLE.iter().find(|(_, names)| is_in(names)) {
        Some(&(role, _)) => Knowledge::Watched(role),
        None if is_followed || harmless.any(is_in) => Knowledge::Harmless,
        None => Knowledge::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each function of cuda.h, with a letter for each of its arguments.
    fn header() -> impl Iterator<Item = (&'static str, &'static str)> {
        let lines = include_str!("../../tests/functions.txt").lines();
        lines.filter(|line| !line.starts_with('#')).map(|line| line.split_once(' ').unwrap())
    }

    fn places(letters: &str, letter: char) -> Vec<usize> {
        letters.match_indices(letter).map(|(index, _)| index).collect()
    }

    #[test]
    fn every_function_of_the_header_is_known_and_every_row_is_in_the_header() {
        for (name, _) in header() {
            assert!(!matches!(look_up(name), Knowledge::Unknown), "{name}");
        }
        let rows: Vec<_> = TABLE.iter().flat_map(|(_, names)| names.split_whitespace()).collect();
        for row in &rows {
            assert!(header().any(|(name, _)| name[2..] == **row), "{row}");
            assert_eq!(rows.iter().filter(|other| *other == row).count(), 1, "{row}");
        }
    }

    #[test]
    fn the_rows_find_streams_addresses_and_parameters_where_the_header_has_them() {
        for (name, letters) in header() {
            let addresses = places(letters, 'd');
            let Knowledge::Watched(Queues(_, operands) | Asks(operands) | Exports(operands)) =
                look_up(name)
            else {
                // These manage memory that the caller got from the driver itself.
                let owners =
                    ["Free", "MemAddressReserve", "MemMap", "MemUnmap", "MemSetAccess", "IpcClose"];
                assert!(
                    addresses.is_empty() || owners.iter().any(|it| name.contains(it)),
                    "{name}"
                );
                continue;
            };
            match operands {
                // A few functions take their address as a `void *`.
                Addresses(&[index]) if addresses.is_empty() => {
                    assert!(index < letters.len(), "{name}")
                }
                Addresses(&[0, 1]) if name.contains("DtoH") => assert_eq!(addresses, [1], "{name}"),
                Addresses(indexes) => assert_eq!(indexes, addresses, "{name}"),
                Linear(Host) => assert_eq!(addresses, [0], "{name}"),
                Linear(_) => assert_eq!(addresses, [0, 1], "{name}"),
                Kernel(function, parameters, extra) => {
                    let found = ['f', 'p', 'x'].map(|letter| letters.find(letter));
                    assert_eq!(found, [Some(function), Some(parameters), extra], "{name}");
                }
                _ => assert_eq!(addresses, [], "{name}"),
            }
            match look_up(name) {
                Knowledge::Watched(Queues(Argument(index), _)) => {
                    assert_eq!(places(letters, 's'), [index], "{name}");
                }
                _ => assert!(!letters.contains('s') || matches!(operands, Hidden), "{name}"),
            }
        }
    }

    #[test]
    fn functions_of_other_headers_are_harmless_and_new_kinds_of_work_are_unknown() {
        for name in
            ["cuGLMapBufferObject_v2_ptds", "cuEGLApiInit", "cuVDPAUCtxCreate", "cuProfilerStart"]
        {
            assert!(matches!(look_up(name), Knowledge::Harmless), "{name}");
        }
        for name in
            ["cuLaunchKernel_v2", "cuMemcpyHtoD_v3_ptds", "cuMemsetD64", "cuGraphAddNewNode"]
        {
            assert!(matches!(look_up(name), Knowledge::Unknown), "{name}");
        }
    }
}
