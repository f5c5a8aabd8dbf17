//! How a server joins a sandbox that outlives it.
//!
//! The guest's `attach` command says a [`Greeting`], reads a [`Join`], and passes the key on. The
//! supervisor answers a right key with one empty line, and the rest is the wire protocol.
//! All this comes before the versions are compared, so it must stay as it is in every version.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The variable that tells the supervisor to wait for servers, and holds the [`Residency`].
pub const RESIDENCY: &str = "TAKEBACK_RESIDENCY";
/// The abstract socket at which it waits.
pub const SOCKET: &str = "takeback-supervisor";
/// Where the host's certificates for the package index are put.
pub const CERTIFICATES: &str = "/opt/takeback/python/certificates.pem";

#[derive(Serialize, Deserialize)]
pub struct Residency {
    #[serde(rename = "door")]
    pub socket: String,
    /// SHA-256, in hexadecimal.
    pub key_digest: String,
    /// Without one, the sandbox ends when its first connection does.
    pub idle: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub struct Greeting {
    /// Those of the image, and of the operator's patch.
    pub variables: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub struct Join {
    pub key: String,
    pub certificates: Option<String>,
}
