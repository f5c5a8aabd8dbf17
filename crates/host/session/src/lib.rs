//! Sessions, their history and their branches, as the server sees them.
//!
//! The state itself lives in the supervisor. Nothing that comes from there is trusted: messages
//! are bounded, and deadlines are enforced from this side too.

mod error;
mod files;
mod pool;
mod registry;
mod resident;
mod sandbox;
mod session;
mod slot;
mod start;

pub use error::{Error, Result};
pub use files::Download;
pub use pool::{Pool, Usage};
pub use registry::{DEFAULT_SESSION, Registry};
pub use resident::Tenant;
pub use sandbox::Launcher;
pub use session::{Interrupter, Running, Session};
pub use takeback_wire;
