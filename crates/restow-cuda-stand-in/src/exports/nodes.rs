//! The calls that build and change graphs, and that ask about their nodes. A launch runs only the nodes
//! that were captured, with the parameters that they had then.

use std::sync::Arc;

use crate::graphs::Graph;
use crate::handle::Handle;
use crate::nodes::{CHILD, CONDITIONAL, COPY, FILL, KERNEL, Node, OPERATIONS};
use crate::state::{State, call};
use crate::status::{INVALID_VALUE, NOT_SUPPORTED, Outcome, Status, require};

export! {
    cuGraphCreate cuGraphAddNode_v2 cuGraphExecUpdate_v2 cuGraphExecNodeSetParams cuGraphGetNodes
    cuGraphNodeGetType
}

/// A node's handle is its address.
fn handle_of(node: &Arc<Node>) -> Handle {
    Arc::as_ptr(node) as Handle
}

fn find(state: &State, handle: Handle) -> Outcome<&Node> {
    let mut nodes = state.graphs.values().flat_map(|graph| &graph.nodes);
    nodes.find(|node| handle_of(node) == handle).map(|node| &**node).ok_or(INVALID_VALUE)
}

fn add_graph(state: &mut State, graph: Graph) -> Handle {
    let handle = state.new_handle();
    state.graphs.insert(handle, graph);
    handle
}

extern "C" fn cuGraphCreate(graph: &mut Handle, _flags: u32) -> Status {
    call("cuGraphCreate", |state, _| {
        *graph = add_graph(state, Graph::default());
        Ok(())
    })
}

/// Only for fills, child graphs and conditional nodes.
extern "C" fn cuGraphAddNode_v2(
    made: &mut Handle,
    graph: Handle,
    _dependencies: usize,
    _edges: usize,
    _count: usize,
    [kind, _, parameters @ ..]: &mut [usize; 32],
) -> Status {
    call("cuGraphAddNode", |state, _| {
        let node = match *kind as u32 {
            FILL => Node::new(FILL, parameters[..5].to_vec()),
            CHILD => {
                let child = state.graphs.get(&parameters[0]).ok_or(INVALID_VALUE)?.clone();
                Node::new(CHILD, vec![add_graph(state, child)])
            }
            CONDITIONAL => {
                let bodies = (0..parameters[1] >> 32).map(|_| add_graph(state, Graph::default()));
                let node = Node::new(CONDITIONAL, bodies.collect());
                parameters[2] = node.parameters.as_ptr() as usize;
                node
            }
            _ => return Err(NOT_SUPPORTED),
        };
        let node = Arc::new(node);
        *made = handle_of(&node);
        state.graphs.get_mut(&graph).map(|graph| graph.nodes.push(node)).ok_or(INVALID_VALUE)
    })
}

extern "C" fn cuGraphExecUpdate_v2(executable: Handle, graph: Handle, _result: usize) -> Status {
    call("cuGraphExecUpdate", |state, _| {
        let new = state.graphs.get(&graph).ok_or(INVALID_VALUE)?.clone();
        let old = state.graphs.get_mut(&executable).ok_or(INVALID_VALUE)?;
        require(old.nodes.len() == new.nodes.len(), INVALID_VALUE)?;
        (old.commands, old.nodes) = (new.commands, new.nodes);
        Ok(())
    })
}

extern "C" fn cuGraphExecNodeSetParams(_executable: Handle, node: Handle, kind: &u32) -> Status {
    call("cuGraphExecNodeSetParams", |state, _| {
        require(find(state, node)?.kind == *kind, INVALID_VALUE)
    })
}

unsafe extern "C" fn cuGraphGetNodes(
    graph: Handle,
    list: *mut Handle,
    count: &mut usize,
) -> Status {
    call("cuGraphGetNodes", |state, _| {
        let nodes = &state.graphs.get(&graph).ok_or(INVALID_VALUE)?.nodes;
        if !list.is_null() {
            for (index, node) in nodes.iter().take(*count).enumerate() {
                // SAFETY: the caller's list has room for `count` nodes.
                unsafe { list.add(index).write(handle_of(node)) };
            }
        }
        *count = nodes.len();
        Ok(())
    })
}

extern "C" fn cuGraphNodeGetType(node: Handle, kind: &mut u32) -> Status {
    call("cuGraphNodeGetType", |state, _| find(state, node).map(|node| *kind = node.kind))
}

macro_rules! parameters_of {
    ($($name:ident $kind:ident,)+) => {$(
        export!($name);
        unsafe extern "C" fn $name(node: Handle, out: *mut usize) -> Status {
            call(stringify!($name), |state, _| {
                let Node { kind, parameters, .. } = find(state, node)?;
                require(*kind == $kind, INVALID_VALUE)?;
                // SAFETY: the caller gives the struct for this kind of node.
                unsafe { out.copy_from(parameters.as_ptr(), parameters.len()) };
                Ok(())
            })
        }
    )+};
}

parameters_of! {
    cuGraphKernelNodeGetParams_v2 KERNEL,
    cuGraphMemcpyNodeGetParams COPY,
    cuGraphMemsetNodeGetParams FILL,
    cuGraphChildGraphNodeGetGraph CHILD,
    cuGraphBatchMemOpNodeGetParams OPERATIONS,
}
