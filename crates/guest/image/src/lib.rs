//! Turns a frozen process into pieces and a manifest, and those into a frozen process.
//!
//! Both ways go through the snapshot library's agent, which makes the system calls that it is
//! sent. Everything here blocks. `docs/saved-format.md` describes the format and the method.

#![cfg(target_os = "linux")]

mod agent;
mod conduit;
mod files;
mod format;
mod maps;
mod pieces;
mod plan;
mod processor;
mod restorer;
mod resume;
mod save;
mod surroundings;
mod vdso;

pub use format::{Image, seal};
pub use pieces::{Piece, Sink, Source};
pub use plan::Plan;
pub use processor::Processor;
pub use restorer::Restorer;
pub use resume::resume;
pub use save::save;
pub use surroundings::{Folders, Surroundings};

type Result<T> = std::result::Result<T, takeback_wire::ImageError>;
