//! One way to read and change a notebook, whether it is a file or is open in JupyterLab.

use crate::live::Room;
use crate::{Cell, Change, Error, Info, NotebookFile, Outline, Result};

pub enum Document {
    File(NotebookFile),
    Live(Room),
}

impl Document {
    pub fn path(&self) -> &str {
        match self {
            Self::File(file) => file.path(),
            Self::Live(room) => room.path(),
        }
    }

    pub async fn info(&mut self) -> Result<Info> {
        match self {
            Self::File(file) => {
                let notebook = file.current().await?;
                // We sign nothing, so Jupyter trusts the file only while it has no rich output.
                let mut outputs = notebook.cells().flat_map(Cell::outputs);
                Ok(Info {
                    cell_count: notebook.cells().len(),
                    metadata: notebook.metadata().clone(),
                    modified: false,
                    trusted: outputs.all(|output| output.get("data").is_none()),
                })
            }
            Self::Live(room) => Ok(room.current().await?.info()),
        }
    }

    pub async fn cell_count(&mut self) -> Result<usize> {
        match self {
            Self::File(file) => Ok(file.current().await?.cells().len()),
            Self::Live(room) => Ok(room.current().await?.cell_count()),
        }
    }

    pub async fn outline(&mut self) -> Result<Vec<Outline>> {
        match self {
            Self::File(file) => Ok(file.current().await?.cells().map(Cell::outline).collect()),
            Self::Live(room) => Ok(room.current().await?.outline()),
        }
    }

    /// The cell at `index`, or an error that gives the valid range.
    pub async fn cell(&mut self, index: i64) -> Result<Cell> {
        let position = usize::try_from(index).unwrap_or(usize::MAX);
        let (cell, count) = match self {
            Self::File(file) => {
                let notebook = file.current().await?;
                (notebook.cells().nth(position).cloned(), notebook.cells().len())
            }
            Self::Live(room) => {
                let shared = room.current().await?;
                (shared.cell(position), shared.cell_count())
            }
        };
        cell.ok_or(Error::Index { index, count })
    }

    pub async fn apply(&mut self, changes: &[Change]) -> Result<()> {
        match self {
            Self::File(file) => file.apply(changes).await,
            Self::Live(room) => room.apply(changes).await,
        }
    }

    pub async fn save(&mut self) -> Result<()> {
        match self {
            Self::File(file) => file.save().await,
            Self::Live(room) => room.save().await,
        }
    }
}
