//! Decides each tool call before it runs.
//!
//! A [`Policy`] is a file's rules, and judges a call's arguments with no I/O. A [`Gate`] adds what
//! needs the world: reloading, counters and approvals in a [`Store`], and the audit log.

mod audit;
mod call;
mod condition;
mod gate;
mod paths;
mod policy;
mod re2;
mod read;
mod running;
mod store;
mod watch;

pub use audit::{Outcome, Ticket};
pub use call::{Answer, Arguments, Call, Denial};
pub use condition::differs_only_in_case;
pub use gate::{Clock, Gate, OpenError, Settings, Verdict};
pub use policy::{Format, Mention, Policy};
pub use read::{LoadError, MAX_SIZE, Problem};
pub use store::{Approval, Store, StoreError};
pub use watch::OnLoad;

/// The JSON Schema of both formats, for editors.
pub const SCHEMA: &str = include_str!("../policy.schema.json");
