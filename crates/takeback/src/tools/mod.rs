//! The toolsets. A tool's handler parses its arguments, calls one thing, and words the reply.

pub(crate) mod cad;
mod call;
pub(crate) mod cell_reply;
pub(crate) mod core;
pub(crate) mod long_cell;
mod loose;
pub(crate) mod notebook;
mod notebook_flags;
mod reply;
mod tool;
mod toolbox;

pub(crate) use self::call::{Admit, AdmitAs, Call, Host};
pub(crate) use self::reply::Reply;
pub(crate) use self::tool::{Effect, Seconds, SessionUse, Tool, Wait, Work};
pub(crate) use self::toolbox::{DELETE_FILE, Document, Toolbox, UnknownTool};
