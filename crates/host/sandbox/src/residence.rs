//! Sandboxes that outlive the server that started them, and that any server can join.

use std::time::Duration;

use futures::future::BoxFuture;

use crate::{Launched, Report};

/// A back end's way to find a sandbox again.
pub trait Residence: Send + Sync {
    /// Joins the sandbox at this address, first starting one if there is none. A sandbox ends
    /// itself when no server has asked anything of it for `idle`.
    fn join_or_start<'a>(
        &'a self,
        address: &'a Address,
        idle: Duration,
        report: &'a Report,
    ) -> BoxFuture<'a, anyhow::Result<Resident>>;

    /// The id of the sandbox at this address, if there is one and it answers. An error means
    /// that this cannot be told.
    fn probe<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, anyhow::Result<Option<String>>>;

    /// Ends the sandbox at this address. With an `id`, a successor is spared.
    fn remove<'a>(
        &'a self,
        address: &'a Address,
        id: Option<&'a str>,
    ) -> BoxFuture<'a, anyhow::Result<()>>;

    /// The handle and id of each of an owner's sandboxes.
    fn list<'a>(&'a self, owner: &'a str) -> BoxFuture<'a, anyhow::Result<Vec<(String, String)>>>;
}

/// The place of at most one sandbox. The same handle under another owner is another place.
#[derive(Clone, Debug)]
pub struct Address {
    pub owner: String,
    pub handle: String,
}

/// A connection to a sandbox. Dropping the guard closes the connection and leaves the sandbox.
pub struct Resident {
    /// The same for every server, and new for each sandbox.
    pub id: String,
    pub launched: Launched,
}
