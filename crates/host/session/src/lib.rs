//! Sessions, their history and their branches, as the server sees them.
//!
//! The state itself lives in the supervisor. Nothing that comes from there is trusted: messages
//! are bounded, and a guest that stops answering heartbeats is ended.

mod archive;
mod branch;
mod changes;
mod connection;
mod error;
mod evaluate;
mod exchange;
mod execution;
mod files;
mod job;
mod last_cells;
mod launch;
mod long_cells;
mod notes;
mod owner;
mod persistent;
mod pieces;
mod pool;
mod queue;
mod registry;
mod resuming;
mod sandbox;
mod saver;
mod saving;
mod session;
mod slot;
mod spec;
mod storage;
mod streams;
pub mod wording;

pub use archive::{Archive, Handles};
pub use branch::DEFAULT_SESSION;
pub use error::{Error, LinkFailure, Result};
pub use execution::Execution;
pub use files::Download;
pub use job::{Event, Interrupter, Running};
pub use persistent::Tenant;
pub use pieces::{PieceSink, PieceSource};
pub use pool::{Pool, Usage};
pub use queue::{RunningOn, Turn};
pub use registry::Registry;
pub use session::Session;
pub use spec::Spec;
pub use storage::Storage;
pub use wording::evaluation::Evaluation;
pub use wording::failure::{Cause, Failure};
pub use wording::files::{file_name, no_history, set_aside_note};
pub use wording::outcome::Outcome;
pub use wording::refusal::{Reason, Refusal};
pub use wording::state::Restored;
