//! The kernel's side of Jupyter's messaging protocol, over ZeroMQ.
//!
//! [`serve`] does the sockets, signatures, status messages and aborts. An [`Engine`] does the rest.

mod connection;
mod message;
mod serve;

pub use connection::Connection;
pub use message::Request;
pub(crate) use message::header;
pub use serve::{Engine, Publisher, serve};
