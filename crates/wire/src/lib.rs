//! What the server and the supervisor say to each other.
//!
//! One byte stream carries many [`Channel`]s. The server opens one per [`Request`], and reads
//! [`Event`]s from it until the answer. Dropping the channel cancels the request. The supervisor
//! opens one for each network connection that a cell makes.

mod channel;
mod link;
mod outcome;
mod request;
pub mod stdio;

pub use channel::{Channel, MAX_BLOB_BYTES, MAX_JSON_BYTES, Receiver, Sender};
pub use channel::{encode, lengths};
pub use link::{Link, MAX_STREAMS, Side, Stream};
pub use outcome::*;
pub use request::*;
