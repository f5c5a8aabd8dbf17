//! `health_check`, `repair_hints`, `workflow_hints` and `version`.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use takeback_cad::hints;

use super::call::CadCall;
use crate::tools::Reply;
use crate::tools::core::NoArguments;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Repair {
    error_text: String,
}

pub(super) async fn health_check(cad: CadCall, _: NoArguments) -> anyhow::Result<Reply> {
    Ok(Reply::json(&cad.model.check_health().await))
}

pub(super) async fn repair_hints(
    _: CadCall,
    Repair { error_text }: Repair,
) -> anyhow::Result<Reply> {
    let hints = Some(hints::matching(&error_text)).filter(|hints| !hints.is_empty());
    Ok(Reply::json(&json!({"hints": hints.unwrap_or(vec![hints::NO_MATCH])})))
}

pub(super) async fn workflow_hints(_: CadCall, _: NoArguments) -> anyhow::Result<Reply> {
    Ok(Reply::text(hints::WORKFLOW))
}

pub(super) async fn version(_: CadCall, _: NoArguments) -> anyhow::Result<Reply> {
    Ok(Reply::text(env!("CARGO_PKG_VERSION")))
}
