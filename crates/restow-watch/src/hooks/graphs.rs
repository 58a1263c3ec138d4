//! What each executable graph reaches. A graph is read node by node when it is instantiated or updated.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use hashbrown::HashMap;

use super::copies::Transfer;
use super::driver;
use super::kernels::Launch;
use super::reach::{Reach, array, read};
use super::uploads::Upload;

/// The values of `CUgraphNodeType`. `HOST` and those from 5 to 11 name no memory of the program.
pub(crate) const KERNEL: u32 = 0;
pub(crate) const COPY: u32 = 1;
pub(crate) const FILL: u32 = 2;
const HOST: u32 = 3;
const CHILD: u32 = 4;
pub(crate) const OPERATIONS: u32 = 12;
const CONDITIONAL: u32 = 13;

/// What a node or a whole graph reaches, and its copies that may bring pointers from the host.
#[derive(Clone, Debug, Default)]
pub(crate) struct Contents {
    pub(crate) reach: Reach,
    pub(crate) uploads: Vec<Upload>,
}

/// The contents of each node of a graph, with the nodes of the graphs inside it.
pub(crate) type Nodes = HashMap<u64, Contents>;

struct Executable {
    nodes: Nodes,
    /// The contents of all nodes, joined. A change to a node clears this, and the next launch joins them again.
    whole: Option<Arc<Contents>>,
    /// Whether kernels may launch it.
    is_exported: bool,
}

/// A conditional node. Before CUDA 13.2 the driver names its body graphs only when it makes the node.
struct Conditional {
    owner: u64,
    bodies: Vec<u64>,
}

#[derive(Default)]
struct Known {
    executables: HashMap<u64, Executable>,
    conditionals: HashMap<u64, Conditional>,
}

/// The driver is never called under this lock.
fn known() -> MutexGuard<'static, Known> {
    static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
    KNOWN.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn set_executable(executable: u64, nodes: Nodes, is_exported: bool) {
    known().executables.insert(executable, Executable { nodes, whole: None, is_exported });
}

pub(crate) fn is_exported(executable: u64) -> bool {
    known().executables.get(&executable).is_some_and(|it| it.is_exported)
}

pub(crate) fn change_nodes(executable: u64, nodes: Nodes) {
    if let Some(executable) = known().executables.get_mut(&executable) {
        executable.nodes.extend(nodes);
        executable.whole = None;
    }
}

pub(crate) fn forget_executable(executable: u64) {
    known().executables.remove(&executable);
}

/// `None` if the watcher did not see the graph's instantiation.
pub(crate) fn contents_of(executable: u64) -> Option<Arc<Contents>> {
    let mut known = known();
    let Executable { nodes, whole, .. } = known.executables.get_mut(&executable)?;
    Some(whole.get_or_insert_with(|| Arc::new(joined(nodes))).clone())
}

/// The contents of all the nodes together. Its words are in rising order, and none is repeated.
pub(crate) fn joined(nodes: &Nodes) -> Contents {
    let mut whole = Contents::default();
    for node in nodes.values() {
        whole.reach.words.extend(&node.reach.words);
        whole.reach.is_unknown |= node.reach.is_unknown;
        whole.uploads.extend_from_slice(&node.uploads);
    }
    whole.reach.words.sort_unstable();
    whole.reach.words.dedup();
    whole
}

/// Notes the graphs of a new node of `owner`, if the node is a conditional one.
///
/// # Safety
/// The driver has just made the node from the `CUgraphNodeParams` at `parameters`.
pub(crate) unsafe fn note_new_node(owner: u64, node: u64, parameters: u64) {
    // SAFETY: the caller's promise. The driver has filled in the list of graphs.
    unsafe {
        if let Some((CONDITIONAL, parameters)) = tagged(parameters)
            && let Some([_handle, type_and_count, bodies]) = read::<[u64; 3]>(parameters)
        {
            let bodies = array(bodies, type_and_count >> 32).to_vec();
            known().conditionals.insert(node, Conditional { owner, bodies });
        }
    }
}

pub(crate) fn forget_graph(graph: u64) {
    let (mut known, mut graphs) = (known(), vec![graph]);
    while let Some(graph) = graphs.pop() {
        let nodes = known.conditionals.extract_if(|_, node| node.owner == graph);
        graphs.extend(nodes.flat_map(|(_, node)| node.bodies));
    }
}

/// The type of a `CUgraphNodeParams`, and the address of the parameters of that type.
///
/// # Safety
/// `address` is null, or such a struct lies there.
pub(crate) unsafe fn tagged(address: u64) -> Option<(u32, u64)> {
    // SAFETY: the caller's promise.
    let kind = unsafe { read(address) }?;
    // A copy's description comes after its flags and its context.
    Some((kind, address + if kind == COPY { 32 } else { 16 }))
}

/// Adds each node of a graph. If the graph cannot be read, it adds an unknown node.
///
/// # Safety
/// The program is handing the graph to the driver.
pub(crate) unsafe fn read_graph(graph: u64, nodes: &mut Nodes) {
    // SAFETY: the caller's promise. The list has room for `count` nodes.
    let mut read_all = || unsafe {
        let mut count = 0;
        driver::graph_nodes(graph, std::ptr::null_mut(), &mut count).ok()?;
        let mut list = vec![0; count];
        if count > 0 {
            driver::graph_nodes(graph, list.as_mut_ptr(), &mut count).ok()?;
        }
        list.into_iter().try_for_each(|node| ask_for_node(node, nodes))
    };
    if graph != 0 && read_all().is_none() {
        nodes.entry(graph).or_default().reach.is_unknown = true;
    }
}

unsafe fn ask_for_node(node: u64, nodes: &mut Nodes) -> Option<()> {
    // This is the size of the union of all nodes' parameters.
    let (mut kind, mut parameters) = (0, [0; 29]);
    let parameters = parameters.as_mut_ptr();
    // SAFETY: the node is of a graph that the program is handing to the driver, and each question fits
    // the node's type.
    unsafe {
        driver::node_type(node, &mut kind).ok()?;
        match kind {
            KERNEL => driver::kernel_node(node, parameters).ok()?,
            COPY => driver::copy_node(node, parameters).ok()?,
            FILL => driver::fill_node(node, parameters).ok()?,
            CHILD => driver::child_graph(node, parameters).ok()?,
            OPERATIONS => driver::operations_node(node, parameters).ok()?,
            CONDITIONAL => {
                let bodies = known().conditionals.get(&node)?.bodies.clone();
                bodies.into_iter().for_each(|body| read_graph(body, nodes));
            }
            _ => {}
        }
        read_node(node, kind, parameters as u64, nodes);
    }
    Some(())
}

/// Adds a node, and the nodes of its child graph.
///
/// # Safety
/// `parameters` is null, or the newest version of the parameters of a node of this type lies there.
pub(crate) unsafe fn read_node(node: u64, kind: u32, parameters: u64, nodes: &mut Nodes) {
    let mut contents = Contents::default();
    let reach = &mut contents.reach;
    // SAFETY: the caller's promise.
    unsafe {
        match kind {
            KERNEL => Launch::of_node(parameters, true).into_iter().for_each(|it| it.add_to(reach)),
            COPY => {
                let copy = Transfer::in_3d(parameters).inspect(|copy| copy.add_to(reach));
                contents.uploads.extend(copy.as_ref().and_then(Transfer::as_upload));
            }
            FILL => reach.add(read(parameters).unwrap_or(0)),
            CHILD => read_graph(read(parameters).unwrap_or(0), nodes),
            OPERATIONS => {
                let [_context, count, list] = read::<[u64; 3]>(parameters).unwrap_or_default();
                add_stream_operations(list, count as u32, reach);
            }
            HOST..=CONDITIONAL => {}
            _ => reach.is_unknown = true,
        }
    }
    nodes.insert(node, contents);
}

/// # Safety
/// `list` is null, or `count` of `CUstreamBatchMemOpParams` lie there.
pub(crate) unsafe fn add_stream_operations(list: u64, count: u32, reach: &mut Reach) {
    // SAFETY: the caller's promise.
    for operation in unsafe { array::<[u64; 6]>(list, count.into()) } {
        // These are the values of `CUstreamBatchMemOpType`.
        match operation[0] as u32 {
            // Waits and writes.
            1 | 2 | 4 | 5 => reach.add(operation[1]),
            // Flushes and barriers.
            3 | 6 => {}
            // Atomic reductions.
            8 => reach.add(operation[2]),
            _ => reach.is_unknown = true,
        }
    }
}
