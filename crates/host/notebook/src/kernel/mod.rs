//! The kernel's side of Jupyter's messaging protocol, over ZeroMQ.
//!
//! [`serve`] does the sockets, signatures, status messages and aborts. An [`Engine`] does the rest.

mod connection;
mod message;
mod serve;

pub use connection::Connection;
pub use message::Message;
pub(crate) use message::header;
pub use serve::{Engine, Publisher, serve};

/// Our name in `kernel_info_reply`, and our key in a kernel spec's or a request's metadata.
pub const IMPLEMENTATION: &str = "takeback";

/// The path and the source of each Python module that answers a front end from inside a sandbox.
pub fn python_modules() -> [(String, String); 2] {
    [
        ("__init__", include_str!("../../python/takeback_jupyter/__init__.py")),
        ("payloads", include_str!("../../python/takeback_jupyter/payloads.py")),
    ]
    .map(|(name, source)| (format!("takeback_jupyter/{name}.py"), source.to_owned()))
}
