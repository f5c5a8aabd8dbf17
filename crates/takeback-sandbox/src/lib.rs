//! Starts the supervisor in a sandbox, and guards the sandbox's network.

mod backend;
pub mod network;

pub use backend::{Backend, Guest, Launched, Report, Request};
