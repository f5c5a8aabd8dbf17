//! Puts the guest's typed outcomes into words. Nothing else does.

pub(crate) mod evaluation;
pub(crate) mod failure;
pub(crate) mod files;
pub(crate) mod image;
pub(crate) mod note;
pub(crate) mod outcome;
pub(crate) mod refusal;
pub mod running;
pub(crate) mod save;
pub(crate) mod saves;
pub(crate) mod state;

pub use note::failed_preload;
pub use outcome::last_error;
pub use save::left_out;
pub use saves::server;
pub use state::{label, saved, snapshot_error};
