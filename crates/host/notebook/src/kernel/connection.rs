use std::path::Path;

use serde::Deserialize;

use crate::{Error, Result};

/// The connection file that Jupyter hands to a kernel.
#[derive(Deserialize)]
pub struct Connection {
    transport: String,
    ip: String,
    #[serde(default)]
    signature_scheme: String,
    pub(super) key: String,
    pub(super) shell_port: u16,
    pub(super) control_port: u16,
    pub(super) stdin_port: u16,
    pub(super) iopub_port: u16,
    pub(super) hb_port: u16,
}

impl Connection {
    pub fn read(path: &Path) -> Result<Self> {
        let failed = |reason: String| {
            Error::Kernel(format!("the connection file {}: {reason}", path.display()))
        };
        let bytes = std::fs::read(path).map_err(|error| failed(error.to_string()))?;
        let connection: Self =
            serde_json::from_slice(&bytes).map_err(|error| failed(error.to_string()))?;
        let scheme = connection.signature_scheme.as_str();
        if !connection.key.is_empty() && !matches!(scheme, "" | "hmac-sha256") {
            return Err(failed(format!("it asks for {scheme}, and only hmac-sha256 is known")));
        }
        Ok(connection)
    }

    pub(super) fn endpoint(&self, port: u16) -> String {
        match (self.transport.as_str(), self.ip.as_str()) {
            ("ipc", path) => format!("ipc://{path}-{port}"),
            (transport, "*") => format!("{transport}://0.0.0.0:{port}"),
            (transport, ip) => format!("{transport}://{ip}:{port}"),
        }
    }
}
