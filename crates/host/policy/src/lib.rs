//! Decides each tool call before it runs.
//!
//! A [`Policy`] is a file's rules, and judges a call's arguments with no I/O. A [`Gate`] adds what
//! needs the world: reloading, counters and approvals in a [`Store`], and the audit log.

mod audit;
mod call;
mod condition;
mod exposure;
mod gate;
mod policy;
mod re2;
mod read;
mod store;
mod watch;

pub use audit::{Outcome, Ticket};
pub use call::{Arguments, Call, Denial};
pub use condition::differs_only_in_case;
pub use gate::{Answer, Clock, Gate, OnLoad, OpenError, Settings, Verdict};
pub use policy::{Format, Mention, Policy};
pub use read::{LoadError, MAX_DEPTH, MAX_SIZE, Problem};
pub use store::{Approval, Store, StoreError};

/// The JSON Schema of both formats, for editors.
pub const SCHEMA: &str = include_str!("../policy.schema.json");
