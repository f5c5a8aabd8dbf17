use serde_json::Value;

use crate::{Cell, Error, Result, SlideType};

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
    /// Refused if the cell's source is no longer `expected`.
    Remove {
        id: String,
        expected: String,
    },
    /// Moves a cell so that it ends up at `index`.
    Move {
        id: String,
        index: usize,
    },
    /// Refused if the cell's source is no longer `expected`.
    Source {
        id: String,
        expected: String,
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

impl Change {
    /// Refuses to discard someone else's edit. `find` gives a cell's index and source by its id.
    pub(crate) fn check(&self, find: impl FnOnce(&str) -> Option<(usize, String)>) -> Result<()> {
        let (id, allowed) = match self {
            Self::Remove { id, expected } => (id, [expected, expected]),
            Self::Source { id, expected, source } => (id, [expected, source]),
            _ => return Ok(()),
        };
        match find(id) {
            Some((index, found)) if !allowed.contains(&&found) => Err(Error::CellEdited(index)),
            _ => Ok(()),
        }
    }
}
