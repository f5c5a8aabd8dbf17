//! `search_library` and `load_part`.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use takeback_cad::Library;

use super::call::CadCall;
use crate::tools::Reply;

const NO_LIBRARY: &str =
    "No part library configured. Start takeback with --library DIR, or set BUILD123D_PART_LIBRARY.";

#[derive(Deserialize, JsonSchema)]
pub(super) struct Search {
    /// Words that must all occur. Empty: every part.
    #[serde(default)]
    query: String,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Load {
    name: String,
    /// A JSON object of the parameters to change.
    #[serde(default = "no_parameters")]
    #[schemars(extend("type" = ["object", "string"]))]
    params: Value,
}

pub(super) async fn search_library(
    cad: CadCall,
    Search { query }: Search,
) -> anyhow::Result<Reply> {
    let Some(library) = library(&cad) else { return Ok(Reply::text(NO_LIBRARY)) };
    let parts = cad.model.search(library, &query).await?;
    if parts.is_empty() {
        return Ok(Reply::text(format!("No parts found matching '{query}'.")));
    }
    Ok(Reply::json(&parts))
}

pub(super) async fn load_part(cad: CadCall, Load { name, params }: Load) -> anyhow::Result<Reply> {
    let Some(library) = library(&cad) else { return Ok(Reply::text(NO_LIBRARY)) };
    let loaded = cad.model.load(library, &name, params).await?;
    Ok(Reply::text(loaded.value).with_notes(&loaded.notes))
}

fn library(cad: &CadCall) -> Option<Library> {
    let folder = cad.library.clone()?;
    let files = cad.call.host.files.only_within(&folder);
    Some(Library { folder, open: Box::new(move |path| files.open(&path.to_string_lossy()).ok()) })
}

fn no_parameters() -> Value {
    json!("")
}
