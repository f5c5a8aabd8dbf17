use serde_json::Value;

use crate::{Cell, SlideType};

/// One edit to a notebook.
///
/// Cells are named by id, and making a change twice is the same as making it once. So a change can
/// be made again on top of someone else's edit, or after a connection dropped with no answer.
#[derive(Debug, Clone, PartialEq)]
pub enum Change {
    Insert {
        index: usize,
        cell: Cell,
    },
    Remove {
        id: String,
    },
    /// Moves a cell so that it ends up at `index`.
    Move {
        id: String,
        index: usize,
    },
    Source {
        id: String,
        source: String,
    },
    Slide {
        id: String,
        slide_type: Option<SlideType>,
    },
    /// Replaces all of a code cell's outputs.
    Outputs {
        id: String,
        outputs: Vec<Value>,
        execution_count: Option<u64>,
        running: bool,
    },
    /// Replaces one output of an earlier cell, unless that cell has run again or gone since.
    Display {
        id: String,
        execution_count: Option<u64>,
        index: usize,
        output: Value,
    },
    /// Sets a key of the notebook's metadata.
    Metadata {
        key: String,
        value: Value,
    },
}
