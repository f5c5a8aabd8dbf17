//! Every message that crosses between the host and the guest.
//!
//! One byte stream carries many [`Channel`]s. The host opens one for a [`Request`], and reads
//! [`Event`]s from it until the answer. Work in a branch is a job, which has a log of events that
//! any number of channels can watch. Each stream that the guest opens starts with a [`Header`].
//!
//! The only prose here is that of the user's own exceptions and of the operating system's errors.

pub mod attach;
mod channel;
pub mod clock;
mod detached;
mod failure;
mod files;
mod format;
mod header;
mod image;
mod link;
mod note;
mod outcome;
mod output;
pub mod plan;
mod refusal;
mod request;
pub mod saved;
pub mod set_aside;
mod state;
pub mod stdio;

pub use channel::{Channel, MAX_BLOB_BYTES, MAX_JSON_BYTES, Receiver, Sender, encode, lengths};
pub use detached::*;
pub use failure::*;
pub use files::*;
pub use format::{list, size};
pub use header::*;
pub use image::*;
pub use link::{Link, MAX_STREAMS, Side, Stream};
pub use note::*;
pub use outcome::*;
pub use output::*;
pub use refusal::*;
pub use request::*;
pub use saved::Digest;
pub use state::*;

/// Raise it with any change to a message. Version 0 had no [`Hello`].
pub const VERSION: u32 = 2;
