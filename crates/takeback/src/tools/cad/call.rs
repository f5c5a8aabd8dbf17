//! What each CAD handler is given.

use std::path::PathBuf;
use std::sync::Arc;

use takeback_cad::{Answer, Model, SceneCache};

use crate::tools::{Call, Reply};

/// One call of a CAD tool.
pub(super) struct CadCall {
    pub call: Call,
    pub model: Model,
    pub library: Option<PathBuf>,
    /// Shared by all sessions.
    pub scenes: Arc<SceneCache>,
}

pub(super) fn json_reply<T: serde::Serialize>(answer: Answer<T>) -> Reply {
    Reply::json(&answer.value).with_notes(&answer.notes)
}
