//! Sessions, their history and their branches, as the server sees them.
//!
//! The state itself lives in the supervisor. Nothing that comes from there is trusted: messages
//! are bounded, and a guest that stops answering heartbeats is ended.

mod connection;
mod error;
mod exchange;
mod files;
mod job;
mod notes;
mod outcome;
mod owner;
mod pool;
mod registry;
mod resident;
mod sandbox;
mod session;
mod slot;
mod start;
mod streams;
mod wording;

pub use error::{Error, Result};
pub use files::Download;
pub use job::{Event, Interrupter, Running};
pub use outcome::{History, Outcome, Saved, Started};
pub use owner::DEFAULT_SESSION;
pub use pool::{Pool, Usage};
pub use registry::Registry;
pub use resident::Tenant;
pub use sandbox::Launcher;
pub use session::Session;
pub use takeback_wire::{Difference, list, size};
pub use wording::failure::{Cause, Failure};
pub use wording::refusal::{Reason, Refusal};
pub use wording::state::Restored;
