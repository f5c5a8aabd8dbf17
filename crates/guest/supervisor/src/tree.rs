//! How each state in the sandbox came about. An undo moves a branch, and leaves the tree whole.

use std::cell::{Cell, RefCell};
use std::collections::{HashSet, VecDeque};
use std::mem;

use takeback_wire::Node;

/// Of outputs, and again of all the rest, so that outputs never push out the code that a save keeps.
const MAX_BYTES: usize = 16 << 20;

/// It holds no snapshots, which cost memory: the branches keep those that they can go back to.
#[derive(Default)]
pub(crate) struct Tree {
    nodes: RefCell<Nodes>,
    next_id: Cell<u64>,
}

#[derive(Default)]
struct Nodes {
    all: VecDeque<Node>,
    bytes: usize,
    output_bytes: usize,
    /// How many of the oldest have lost their output.
    emptied: usize,
}

impl Tree {
    pub(crate) fn new_id(&self) -> u64 {
        self.next_id.replace(self.next_id.get() + 1)
    }

    /// The oldest nodes make room, so a parent or an output may be missing.
    pub(crate) fn add(&self, node: Node) {
        let Nodes { all, bytes, output_bytes, emptied } = &mut *self.nodes.borrow_mut();
        *bytes += size(&node);
        *output_bytes += node.output.len();
        all.push_back(node);
        while let Some(oldest) = all.pop_front_if(|_| *bytes > MAX_BYTES) {
            *bytes -= size(&oldest);
            *output_bytes -= oldest.output.len();
            *emptied = emptied.saturating_sub(1);
        }
        while *output_bytes > MAX_BYTES {
            *output_bytes -= mem::take(&mut all[*emptied].output).len();
            *emptied += 1;
        }
    }

    /// Takes in the nodes of another sandbox, whose ids were below `next_id`.
    pub(crate) fn replace(&self, nodes: impl Iterator<Item = Node>, next_id: u64) {
        self.nodes.take();
        nodes.for_each(|node| self.add(node));
        self.next_id.update(|own| own.max(next_id));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.nodes.borrow().all.is_empty()
    }

    pub(crate) fn nodes(&self) -> Vec<Node> {
        self.nodes.borrow().all.iter().cloned().collect()
    }

    /// The steps that made these states, oldest first and without their outputs.
    pub(crate) fn leading_to(&self, states: impl IntoIterator<Item = u64>) -> Vec<Node> {
        let (mut wanted, mut found) = (states.into_iter().collect::<HashSet<_>>(), Vec::new());
        for node in self.nodes.borrow().all.iter().rev() {
            if wanted.remove(&node.state) {
                wanted.extend(node.parent);
                found.push(Node { code: node.code.clone(), output: String::new(), ..*node });
            }
        }
        found.reverse();
        found
    }
}

fn size(node: &Node) -> usize {
    size_of::<Node>() + node.code.as_ref().map_or(0, String::len)
}
