//! MCP, as a way to the dispatcher.

mod caller;
mod clients;
mod cut;
mod elicitation;
mod pictures;
mod progress;
mod server;
mod stdio;
mod tasks;

pub(crate) use self::server::{MAX_MESSAGE_BYTES, Server};
pub(crate) use self::stdio::serve_stdio;
