//! What a cell prints and shows.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// One output of a cell, as Jupyter has them. An error is in the [`Outcome`](crate::Outcome).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Output {
    Stream { stderr: bool, text: String },
    Result { data: Bundle, metadata: Bundle, execution_count: Option<u32> },
    Display { data: Bundle, metadata: Bundle, display_id: Option<String> },
    Update { data: Bundle, metadata: Bundle, display_id: Option<String> },
    Clear { wait: bool },
}

/// Keyed by MIME type. Binary data is in base64.
pub type Bundle = Map<String, Value>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Image {
    pub mime_type: String,
    pub base64: String,
}
