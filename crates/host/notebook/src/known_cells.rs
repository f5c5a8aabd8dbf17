//! What an agent has been told about a notebook, so that its indexes never hit another cell.

use std::collections::HashMap;

use crate::{Change, Error, Outline, Result};

/// The cells as the agent last listed them, with its own changes made on top.
#[derive(Debug)]
pub struct KnownCells {
    /// The id that the agent expects at each index, where it expects one.
    ids: Vec<Option<String>>,
    /// The source that it has seen or written, by id.
    sources: HashMap<String, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    KeepSource,
    /// The source will be gone, so the agent must have seen it as it is now.
    DiscardSource,
}

impl KnownCells {
    pub fn new(cells: &[Outline]) -> Self {
        Self {
            ids: cells.iter().map(|cell| Some(cell.id.clone())).collect(),
            sources: cells.iter().map(|cell| (cell.id.clone(), cell.source.clone())).collect(),
        }
    }

    /// The cell at `index` among the present `cells`, if that is the one that the agent means.
    pub fn find(&mut self, cells: &[Outline], index: i64, intent: Intent) -> Result<Outline> {
        let position = usize::try_from(index).unwrap_or(usize::MAX);
        let expected = self.ids.get(position).cloned().flatten();
        let seen = expected.as_ref().and_then(|id| self.sources.get(id));
        let cell = cells.get(position);
        let is_as_seen = cell.is_some_and(|cell| seen == Some(&cell.source));
        if let Some(id) = &expected
            && cell.is_none_or(|cell| cell.id != *id)
        {
            if let Some(now) = cells.iter().position(|cell| cell.id == *id) {
                // The error tells the agent this one index. Its others stay stale.
                self.pad(now + 1);
                self.ids[now] = expected;
                return Err(Error::CellMoved { index, now });
            }
            // A cell that differs only by a new id is the same: before format 4.5 none is stored.
            if !is_as_seen || self.sources.contains_key(&cells[position].id) {
                return Err(Error::CellRemoved(index));
            }
        }
        let cell = cell.ok_or(Error::Index { index, count: cells.len() })?;
        match intent {
            Intent::DiscardSource if seen.is_none() => Err(Error::CellUnseen(index)),
            Intent::DiscardSource if !is_as_seen => Err(Error::CellEdited(position)),
            _ => Ok(cell.clone()),
        }
    }

    /// Takes in the agent's own change to the cell that is, or was, at `index`.
    pub fn record(&mut self, change: &Change, index: usize) {
        self.pad(index + 1);
        match change {
            Change::Insert { cell, .. } => {
                self.ids.insert(index, Some(cell.id().into()));
                self.sources.insert(cell.id().into(), cell.source().into());
            }
            Change::Remove { id, .. } => {
                self.ids.remove(index);
                self.sources.remove(id);
            }
            Change::Move { index: to, .. } => {
                let id = self.ids.remove(index);
                self.pad(*to);
                self.ids.insert(*to, id);
            }
            Change::Source { id, source, .. } => {
                self.ids[index] = Some(id.clone());
                self.sources.insert(id.clone(), source.clone());
            }
            _ => {}
        }
    }

    /// For a reply that gives present indexes without sources. The agent may then mean either cell.
    pub fn forget_stale_indexes(&mut self, cells: &[Outline]) {
        for (index, expected) in self.ids.iter_mut().enumerate() {
            expected.take_if(|id| {
                let seen = self.sources.get(id);
                cells.get(index).is_none_or(|cell| cell.id != *id && seen != Some(&cell.source))
            });
        }
    }

    fn pad(&mut self, length: usize) {
        self.ids.resize(self.ids.len().max(length), None);
    }
}
