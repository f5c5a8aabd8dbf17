//! `execute`, `execute_file` and `validate_code`.

use schemars::JsonSchema;
use serde::Deserialize;
use takeback_cad::MAX_SOURCE_BYTES;
use takeback_session::Outcome;

use super::call::{CadCall, json_reply};
use super::location::Location;
use crate::code::check_size;
use crate::tools::Reply;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Code {
    code: String,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct File {
    /// In the workspace if relative, else on the host.
    path: String,
}

pub(super) async fn execute(cad: CadCall, Code { code }: Code) -> anyhow::Result<Reply> {
    check_size(&code)?;
    cad.model.execute(&code).await.map(reply)
}

pub(super) async fn execute_file(cad: CadCall, File { path }: File) -> anyhow::Result<Reply> {
    let source = Location::of(&cad.call, &path).await?.read(&cad.call, MAX_SOURCE_BYTES).await?;
    cad.model.execute_file(&path, &source).await.map(reply)
}

pub(super) async fn validate_code(cad: CadCall, Code { code }: Code) -> anyhow::Result<Reply> {
    check_size(&code)?;
    cad.model.validate_code(&code).await.map(json_reply)
}

fn reply(Outcome { text, failure, images, cut, notes, .. }: Outcome) -> Reply {
    let reply = if failure.is_some() { Reply::error(text) } else { Reply::text(text) };
    reply.with_cut(cut).with_images(images).with_notes(&notes)
}
