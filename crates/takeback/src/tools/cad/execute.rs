//! `execute`, `execute_file` and `validate_code`.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use takeback_wire::{Cause, Failure, Outcome, Place};

use super::job::{Job, LOOK};
use super::location::Location;
use super::{hints, source};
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

pub(super) async fn execute(job: Job, Code { code }: Code) -> anyhow::Result<Reply> {
    check_size(&code)?;
    let arguments = json!({"code": code, "allow_all": job.cad.allow_all_imports});
    let (outcome, _) = job.run(Place::Transaction, "cells.execute", arguments).await?;
    let text = match &outcome.failure {
        Some(failure) => word_failure(failure, &outcome, job.timeout.0),
        None => word_success(&outcome.text, outcome.value.as_str().unwrap_or_default()),
    };
    Ok(Reply::text(text).with_images(outcome.images).with_notes(&outcome.notes))
}

pub(super) async fn execute_file(job: Job, File { path }: File) -> anyhow::Result<Reply> {
    let bytes = Location::of(&job.call, &path).await?.read(&job.call, source::MAX_BYTES).await?;
    execute(job, Code { code: source::decode(&bytes) }).await
}

pub(super) async fn validate_code(job: Job, Code { code }: Code) -> anyhow::Result<Reply> {
    check_size(&code)?;
    let arguments = json!({"code": code, "allow_all": job.cad.allow_all_imports});
    job.report(LOOK, "check.validate_code", arguments).await
}

fn word_success(output: &str, ending: &str) -> String {
    let output = if output.is_empty() { "OK" } else { output };
    if ending.is_empty() {
        output.to_owned()
    } else {
        format!("{}\n{ending}", output.trim_end_matches('\n'))
    }
}

fn word_failure(failure: &Failure, outcome: &Outcome, timeout: Duration) -> String {
    let error = &failure.error;
    let first = match (failure.cause, error.name.as_str(), error.message.as_str()) {
        (Cause::Timeout | Cause::Hang, ..) => {
            format!(
                "Error: ExecutionTimeout: Code exceeded the {}s execution time limit.",
                timeout.as_secs_f64()
            )
        }
        (Cause::Exception, "AssertionError", "") => "Constraint failed".to_owned(),
        (Cause::Exception, "AssertionError", message) => format!("Constraint failed: {message}"),
        (Cause::Exception | Cause::Exit, name, message) => format!("Error: {name}: {message}"),
        (_, name, message) => {
            format!("Error: {name}: {}", failure.summary.as_deref().unwrap_or(message))
        }
    };
    let hint = hints::matching(&first).first().map(|hint| format!("Hint: {hint}"));
    let parts = [
        Some(first),
        error.line.map(|line| format!("At line {line}:\n{}", error.excerpt)),
        (!outcome.text.is_empty()).then(|| format!("Output so far:\n{}", outcome.text)),
        outcome.restored.as_ref().map(ToString::to_string),
        hint.or_else(|| {
            Some("Hint: last_error shows the variables at the failing line.".to_owned())
        }),
    ];
    parts
        .iter()
        .flatten()
        .map(|part| part.strip_suffix('\n').unwrap_or(part))
        .collect::<Vec<_>>()
        .join("\n")
}
