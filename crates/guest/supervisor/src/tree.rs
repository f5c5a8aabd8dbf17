//! How each state in the sandbox came about. An undo moves a branch, and leaves the tree whole.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use takeback_wire::Node;

const MAX_BYTES: usize = 16 << 20;

/// It holds no snapshots, which cost memory: the branches keep those that they can go back to.
#[derive(Default)]
pub(crate) struct Tree {
    nodes: RefCell<VecDeque<Node>>,
    bytes: Cell<usize>,
    next_id: Cell<u64>,
}

impl Tree {
    pub(crate) fn new_id(&self) -> u64 {
        self.next_id.replace(self.next_id.get() + 1)
    }

    /// The oldest nodes make room, so a parent may be missing.
    pub(crate) fn add(&self, node: Node) {
        let mut nodes = self.nodes.borrow_mut();
        self.bytes.update(|bytes| bytes + size(&node));
        nodes.push_back(node);
        while let Some(oldest) = nodes.pop_front_if(|_| self.bytes.get() > MAX_BYTES) {
            self.bytes.update(|bytes| bytes - size(&oldest));
        }
    }

    pub(crate) fn nodes(&self) -> Vec<Node> {
        self.nodes.borrow().iter().cloned().collect()
    }
}

fn size(node: &Node) -> usize {
    size_of::<Node>() + node.code.as_ref().map_or(0, String::len) + node.output.len()
}
