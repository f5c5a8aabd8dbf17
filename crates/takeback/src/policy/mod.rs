//! The policy as the dispatcher and the proxy use it: its flags, its gate, and asking a person.

pub(crate) mod asking;
mod guard;
mod names;
mod options;

pub(crate) use self::guard::{Guard, Judged, PendingCall};
pub(crate) use self::names::{Signatures, unknown_names};
pub(crate) use self::options::{PolicyOptions, StateDir};
