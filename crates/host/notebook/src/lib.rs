//! Jupyter notebooks, with no knowledge of MCP or of takeback's sessions.
//!
//! A [`Document`] is a notebook that can be read and changed: a [`NotebookFile`] in some
//! [`Store`], or a [`live::Room`] shared with JupyterLab. A [`Recorder`] turns the [`Event`]s of a
//! running cell into its outputs. [`kernel`] is the other side: it serves Jupyter's front ends.

mod cell;
mod change;
mod document;
mod error;
mod event;
mod file;
mod host_file;
pub mod kernel;
mod known_cells;
pub mod live;
mod notebook;
mod python_json;
mod recorder;
mod stream_text;

pub use cell::{Cell, CellType, Image, Outline, SlideType};
pub use change::Change;
pub use document::Document;
pub use error::{Error, Result};
pub use event::{Bundle, Event};
pub use file::{NotebookFile, Stamp, Store};
pub use host_file::HostFile;
pub use known_cells::{Intent, KnownCells};
pub use notebook::{Info, Notebook};
pub use recorder::{Displays, Recorder};

/// The largest notebook that is opened or saved.
pub const MAX_NOTEBOOK_BYTES: u64 = 512 << 20;
