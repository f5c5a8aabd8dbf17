//! Starts the supervisor in a sandbox, and guards the sandbox's network.

mod backend;
mod command;
mod data;
#[cfg(target_os = "linux")]
mod enter;
mod guest;
mod index;
#[cfg(target_os = "linux")]
mod local;
pub mod network;
mod protect;
#[cfg(target_os = "linux")]
mod python;
mod settings;

pub use backend::{Backend, Guest, Launched, Report, Request};
pub use data::DataFolder;
#[cfg(target_os = "linux")]
pub use enter::enter;
pub use index::PackageIndex;
#[cfg(target_os = "linux")]
pub use local::{Local, Unconfined};
pub use settings::{Bind, Settings};

/// Where a sandbox with a file tree of its own sees its workspace.
pub const GUEST_WORKSPACE: &str = "/app";
