//! MCP, as a way to the dispatcher.

mod elicitation;
mod progress;
mod server;
mod stdio;
mod tasks;

pub(crate) use self::server::{MAX_MESSAGE_BYTES, Server};
pub(crate) use self::stdio::serve_stdio;
