//! The nodes of graphs, as the driver describes them to a caller who asks.

use std::ffi::c_void;

use crate::handle::Handle;

/// The values of `CUgraphNodeType`.
pub(crate) const KERNEL: u32 = 0;
pub(crate) const COPY: u32 = 1;
pub(crate) const FILL: u32 = 2;
pub(crate) const CHILD: u32 = 4;
pub(crate) const OPERATIONS: u32 = 12;
pub(crate) const CONDITIONAL: u32 = 13;

pub(crate) struct Node {
    pub(crate) kind: u32,
    /// The struct of parameters that cuda.h gives for its kind.
    pub(crate) parameters: Vec<usize>,
    /// The lists that `parameters` point to.
    _lists: Vec<Vec<usize>>,
}

impl Node {
    pub(crate) fn new(kind: u32, parameters: Vec<usize>) -> Self {
        Self { kind, parameters, _lists: Vec::new() }
    }

    /// # Safety
    /// `values` point to parameters of these sizes.
    pub(crate) unsafe fn kernel(
        function: Handle,
        sizes: &[usize],
        values: *const *const c_void,
    ) -> Self {
        let copy = |(index, &size): (usize, &usize)| {
            let mut words = vec![0_usize; size.div_ceil(8)];
            // SAFETY: the caller's promise.
            unsafe { words.as_mut_ptr().cast::<c_void>().copy_from(*values.add(index), size) };
            words
        };
        let mut lists: Vec<_> = sizes.iter().enumerate().map(copy).collect();
        let pointers: Vec<_> = lists.iter().map(|list| list.as_ptr() as usize).collect();
        let parameters = vec![function, 0, 0, 0, 0, pointers.as_ptr() as usize, 0, 0, 0];
        lists.push(pointers);
        Self { kind: KERNEL, parameters, _lists: lists }
    }

    /// A copy between unified addresses.
    pub(crate) fn copy(target: usize, source: usize, size: usize) -> Self {
        let operand = |address| [0, 0, 0, 0, 4, 0, address, 0, 0, 0, 0];
        Self::new(COPY, [&operand(source)[..], &operand(target), &[size, 1, 1]].concat())
    }

    pub(crate) fn fill(target: usize, byte: u8, size: usize) -> Self {
        Self::new(FILL, vec![target, 0, usize::from(byte) | 1 << 32, size, 1])
    }

    /// One wait for a word of 32 bits.
    pub(crate) fn gate(word: usize, value: u32) -> Self {
        let list = vec![1, word, value as usize, 0, 0, 0];
        Self {
            kind: OPERATIONS,
            parameters: vec![0, 1, list.as_ptr() as usize, 0],
            _lists: vec![list],
        }
    }

    /// Its child graph, or its conditional graphs.
    pub(crate) fn graphs(&self) -> &[Handle] {
        if matches!(self.kind, CHILD | CONDITIONAL) { &self.parameters } else { &[] }
    }
}
