//! Ties snapshots to places in a notebook.
//!
//! The key of a place stands for all the code above it. A state is marked with a key only if it came
//! from a clean start by running exactly that code, in order, and nothing else.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};
use takeback_notebook::Outline;
use takeback_session::{Error, Result, Session};
use takeback_wire::{History, Label, Point, list};

/// The key of a place with no code above it.
const TOP: &str = "";

/// The keys of the places before and after one cell.
#[derive(Serialize, Deserialize)]
pub(crate) struct CellKeys {
    pub before: String,
    pub after: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Rewound {
    /// The cell to run next.
    pub index: usize,
    pub notes: Vec<String>,
}

impl CellKeys {
    pub(crate) fn below(above: &[Outline], code: &str) -> Self {
        let before = above.iter().fold(TOP.to_owned(), |key, cell| after_cell(&key, cell));
        Self { after: after_code(&before, code), before }
    }

    pub(super) fn starts_at(&self, history: &History) -> bool {
        match self.before.as_str() {
            TOP => history.label == Label::CleanStart,
            key => history.marks.get(key) == Some(&history.state),
        }
    }
}

/// The key of the place before each cell, and of the end.
pub(crate) fn keys(cells: &[Outline]) -> Vec<String> {
    let mut keys = vec![TOP.to_owned()];
    for (index, cell) in cells.iter().enumerate() {
        keys.push(after_cell(&keys[index], cell));
    }
    keys
}

/// Restores the last of these places that has a snapshot, or else the clean start.
pub(crate) async fn rewind(session: &Session, keys: &[String]) -> Result<Rewound> {
    let marks = session.history(false).await?.marks;
    for (index, key) in keys.iter().enumerate().rev().filter(|(_, key)| marks.contains_key(*key)) {
        match session.restore(Point::Mark(key.clone())).await {
            Ok(restored) if !restored.fell_back => {
                return Ok(Rewound { index, notes: losses(&restored.not_restored) });
            }
            // It was dropped to free memory just now, or would not wake.
            Ok(_) | Err(Error::Refused(_)) => {}
            Err(error) => return Err(error),
        }
    }
    let restored = session.restore(Point::CleanStart).await?;
    Ok(Rewound { index: last_at_top(keys), notes: losses(&restored.not_restored) })
}

/// The last of these places that has no code above it.
pub(crate) fn last_at_top(keys: &[String]) -> usize {
    keys.iter().rposition(|key| key == TOP).unwrap_or(0)
}

fn losses(not_restored: &[String]) -> Vec<String> {
    (!not_restored.is_empty())
        .then(|| format!("Not restored: {}.", list(not_restored, "; ")))
        .into_iter()
        .collect()
}

fn after_cell(key: &str, cell: &Outline) -> String {
    after_code(key, if cell.is_code() { &cell.source } else { "" })
}

fn after_code(key: &str, code: &str) -> String {
    if code.trim().is_empty() {
        return key.to_owned();
    }
    let mut hasher = DefaultHasher::new();
    (key, code).hash(&mut hasher);
    format!("{:x}", hasher.finish())
}
