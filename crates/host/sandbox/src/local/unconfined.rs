//! `--sandbox none`.

use anyhow::ensure;
use futures::future::BoxFuture;
use takeback_wire::plan::Walls;

use super::host::Host;
use crate::{Backend, LaunchRequest, Launched, Settings};

/// Runs cells with all the rights of the server. They still get a package layer, home folder and
/// environment of their own, and still end with the server.
pub struct Unconfined {
    host: Host,
}

impl Unconfined {
    pub fn new(settings: Settings) -> anyhow::Result<Self> {
        ensure!(
            settings.binds.is_empty(),
            "--container-bind needs a sandbox; with --sandbox none, cells see the host's own paths"
        );
        Ok(Self { host: Host::new(settings)? })
    }
}

impl Backend for Unconfined {
    fn launch(&self, request: LaunchRequest) -> BoxFuture<'_, anyhow::Result<Launched>> {
        Box::pin(async move {
            let environment = &self.host.environment(&request).await?;
            let folders = self.host.folders(&request, environment)?;
            let walls = Walls::None { scratch: folders.scratch.path().to_owned() };
            self.host.launch_in_place(environment, folders, walls).await
        })
    }

    fn caveat(&self) -> Option<String> {
        Some("none: cells have all of your own access to files and the network".into())
    }
}
