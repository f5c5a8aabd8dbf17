//! How a server joins a sandbox that outlives it.
//!
//! The guest's `attach` command says a [`Greeting`], reads a [`Hello`], and passes the key on. The
//! supervisor answers a right key with one empty line, and the rest is the wire protocol.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The variable that tells the supervisor to wait for servers, and on what terms.
pub const RESIDENCY: &str = "TAKEBACK_RESIDENCY";
/// The abstract socket at which it waits.
pub const DOOR: &str = "takeback-supervisor";
/// Where the host's certificates for the package index are put.
pub const CERTIFICATES: &str = "/opt/takeback/python/certificates.pem";

#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub version: String,
    /// Those of the image, and of the operator's patch.
    #[serde(default)]
    pub variables: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub key: String,
    pub certificates: Option<String>,
}
