//! Graphs, and the user objects that live as long as they do.

use std::sync::Arc;

use crate::commands::Command;
use crate::nodes::Node;

/// A graph or an executable one.
#[derive(Clone, Default)]
pub(crate) struct Graph {
    pub(crate) commands: Vec<Command>,
    pub(crate) nodes: Vec<Arc<Node>>,
    pub(crate) objects: Vec<Arc<UserObject>>,
}

pub(crate) struct UserObject {
    pub(crate) destroy: extern "C" fn(usize),
    pub(crate) argument: usize,
}

impl Drop for UserObject {
    fn drop(&mut self) {
        (self.destroy)(self.argument);
    }
}
