//! Where the addresses lie among a function's arguments. Each number is an argument's index.

use super::call::Call;
use super::copies::{Side, Transfer};
use super::graphs::{self, Contents, Nodes};
use super::kernels::Launch;
use super::reach::{Reach, array, read};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operands {
    /// These arguments are addresses.
    Addresses(&'static [usize]),
    /// The first argument is an array of addresses, and the third is its length.
    AddressList,
    /// The kernel, its `kernelParams`, and its `extra` if the function takes that.
    Kernel(usize, usize, Option<usize>),
    /// A target, a source that lies on this side, and a size, in the first three arguments.
    Linear(Side),
    /// The first argument is a `CUDA_MEMCPY2D`.
    Copy2d,
    /// The first argument is a `CUDA_MEMCPY3D` or a `CUDA_MEMCPY3D_PEER`.
    Copy3d,
    /// Arrays of targets, sources and sizes, and their length.
    CopyList,
    /// A length, and an array of `CUDA_MEMCPY3D_BATCH_OP`.
    Copy3dList,
    /// The first argument is one `CUDA_MEMCPY3D_BATCH_OP`.
    Copy3dOperation,
    /// After the stream, a length and an array of `CUstreamBatchMemOpParams`.
    StreamOperations,
    /// An array of `CUmemDecompressParams`, and its length.
    Decompressions,
    /// The second argument is a `CUDA_RESOURCE_DESC`.
    Resource,
    /// They cannot be read.
    Hidden,
}

impl Operands {
    /// Calls `visit` with each copy that the call asks for and that may come from the host.
    ///
    /// # Safety
    /// These are the operands of the call's function, and the program keeps that function's rules.
    #[inline]
    pub(crate) unsafe fn for_each_copy(self, call: &Call, mut visit: impl FnMut(Transfer)) {
        let [first, second, third, fourth] = [0, 1, 2, 3].map(|index| call.argument(index));
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Linear(side) => {
                    visit(Transfer::linear(first, side, second, third));
                }
                Self::Copy2d => Transfer::in_2d(first).into_iter().for_each(visit),
                Self::Copy3d => Transfer::in_3d(first).into_iter().for_each(visit),
                Self::CopyList => {
                    let [targets, sources, sizes] =
                        [first, second, third].map(|it| array(it, fourth));
                    for ((&target, &source), &size) in targets.iter().zip(sources).zip(sizes) {
                        visit(Transfer::linear(target, Side::Either, source, size));
                    }
                }
                Self::Copy3dList => {
                    array(second, first).iter().map(Transfer::in_batch).for_each(visit)
                }
                Self::Copy3dOperation => {
                    array(first, 1).iter().map(Transfer::in_batch).for_each(visit)
                }
                _ => {}
            }
        }
    }

    /// # Safety
    /// As for [`for_each_copy`](Self::for_each_copy).
    pub(crate) unsafe fn add_to(self, call: &Call, reach: &mut Reach) {
        let argument = |index| call.argument(index);
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Addresses(indexes) => indexes.iter().for_each(|&it| reach.add(argument(it))),
                Self::AddressList => {
                    array(argument(0), argument(2)).iter().for_each(|&it| reach.add(it));
                }
                Self::Kernel(function, parameters, extra) => {
                    let [function, parameters] = [function, parameters].map(argument);
                    Launch { function, parameters, extra: extra.map_or(0, argument) }.add_to(reach);
                }
                Self::StreamOperations => {
                    graphs::add_stream_operations(argument(2), argument(1) as u32, reach);
                }
                Self::Decompressions => {
                    // Two sizes come first, and then three pointers.
                    let list = array::<[u64; 8]>(argument(0), argument(1));
                    list.iter().flat_map(|it| &it[2..5]).for_each(|&it| reach.add(it));
                }
                Self::Resource => {
                    // The resource types 2 and 3 are linear memory, without and with a pitch.
                    if let Some([kind, address]) = read::<[u64; 2]>(argument(1))
                        && matches!(kind as u32, 2 | 3)
                    {
                        reach.add(address);
                    }
                }
                Self::Hidden => reach.is_unknown = true,
                _ => self.for_each_copy(call, |copy| copy.add_to(reach)),
            }
        }
    }
}

/// How an argument describes a graph's node.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Node {
    /// It points to the parameters of a node of this `CUgraphNodeType`.
    Of(u32),
    /// It points to a `CUDA_KERNEL_NODE_PARAMS_v1`.
    OldKernel,
    /// It points to a `CUgraphNodeParams`.
    Tagged,
    /// It is a graph.
    Graph,
}

impl Node {
    /// The node `node` as `argument` describes it, with the nodes inside it.
    ///
    /// # Safety
    /// The program is handing `argument` to the driver as such a description.
    pub(crate) unsafe fn read(self, node: u64, argument: u64) -> Nodes {
        let mut nodes = Nodes::new();
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Of(kind) => graphs::read_node(node, kind, argument, &mut nodes),
                Self::OldKernel => {
                    let Contents { reach, .. } = nodes.entry(node).or_default();
                    Launch::of_node(argument, false).into_iter().for_each(|it| it.add_to(reach));
                }
                Self::Tagged => {
                    if let Some((kind, parameters)) = graphs::tagged(argument) {
                        graphs::read_node(node, kind, parameters, &mut nodes);
                    }
                }
                Self::Graph => graphs::read_graph(argument, &mut nodes),
            }
        }
        nodes
    }
}
