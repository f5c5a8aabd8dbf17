//! Starts the supervisor in a sandbox, and guards the sandbox's network.

mod backend;
mod command;
mod data;
mod docker;
mod guest;
mod index;
mod kubernetes;
#[cfg(target_os = "linux")]
mod local;
pub mod network;
mod protect;
mod python;
mod settings;
mod status;
mod variables;

pub use backend::{
    Address, Backend, Guest, HardLimits, LaunchRequest, Launched, Report, Residence, Resident,
};
pub use data::{DataFolder, keep_environment};
pub use docker::{DEFAULT_BASE, DEFAULT_TAG, Docker, build_image, read_dependencies, run_command};
pub use index::PackageIndex;
pub use kubernetes::{Cluster, Kubernetes, PodSettings};
#[cfg(target_os = "linux")]
pub use local::{Local, Unconfined};
pub use protect::check_shared_folders;
pub use settings::{Bind, Settings};
pub use variables::{parse_variable, read_variables};

/// Where a sandbox with a file tree of its own sees its workspace.
pub const GUEST_WORKSPACE: &str = "/app";
