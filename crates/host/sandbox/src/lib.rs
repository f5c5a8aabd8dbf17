//! Starts the supervisor in a sandbox, and guards the sandbox's network.

mod backend;
mod command;
mod data;
mod docker;
#[cfg(target_os = "linux")]
mod enter;
mod guest;
mod index;
mod kubernetes;
#[cfg(target_os = "linux")]
mod local;
pub mod network;
mod plan;
mod protect;
mod python;
mod residence;
mod settings;
mod variables;
mod watch;

pub use backend::{Backend, Guest, Launched, Report, Request};
pub use data::DataFolder;
pub use docker::{DEFAULT_BASE, DEFAULT_TAG, Docker, build_image, read_dependencies};
#[cfg(target_os = "linux")]
pub use enter::{enter, proxy_listener};
pub use index::PackageIndex;
#[cfg(target_os = "linux")]
pub use kubernetes::attach;
pub use kubernetes::{Cluster, Kubernetes, PodSettings};
#[cfg(target_os = "linux")]
pub use local::{Local, Unconfined};
pub use residence::{Address, Residence, Resident};
pub use settings::{Bind, Settings};
pub use variables::{parse_variable, read_variables};

/// Where a sandbox with a file tree of its own sees its workspace.
pub const GUEST_WORKSPACE: &str = "/app";
