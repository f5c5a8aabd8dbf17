//! Runs and checks cells, and gives them back as one program.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::json;
use takeback_session::{Cause, Failure, Outcome};
use takeback_wire::Place;

use crate::hints;
use crate::model::{Answer, LOOK, Model};

/// The most that a script or a library part may have.
pub const MAX_SOURCE_BYTES: u64 = 1 << 20;

#[derive(Deserialize, Serialize)]
pub struct Program {
    pub script: String,
    pub blocks: usize,
}

impl Model {
    /// The outcome's text is the whole reply. A cell that failed has been taken back.
    pub async fn execute(&self, code: &str) -> anyhow::Result<Outcome> {
        let arguments = json!({"code": code, "allow_all": self.allow_all_imports});
        let (mut outcome, _) = self.run(Place::Transaction, "cells.execute", arguments).await?;
        outcome.text = match &outcome.failure {
            Some(failure) => word_failure(failure, &outcome),
            None => word_success(&outcome.text, outcome.value.as_str().unwrap_or_default()),
        };
        Ok(outcome)
    }

    /// Python reads the bytes, since only it knows a file's `coding` line.
    pub async fn execute_file(&self, path: &str, source: &[u8]) -> anyhow::Result<Outcome> {
        let arguments = json!({"title": path, "source": BASE64_STANDARD.encode(source)});
        self.execute(&self.ask::<String>(LOOK, "check.read_file", arguments).await?.value).await
    }

    pub async fn validate_code(&self, code: &str) -> anyhow::Result<Answer> {
        let arguments = json!({"code": code, "allow_all": self.allow_all_imports});
        self.ask(LOOK, "check.validate_code", arguments).await
    }

    pub async fn program(&self) -> anyhow::Result<Program> {
        Ok(self.ask(LOOK, "script.program", json!({})).await?.value)
    }
}

fn word_success(output: &str, ending: &str) -> String {
    let output = if output.is_empty() { "OK" } else { output };
    if ending.is_empty() {
        output.to_owned()
    } else {
        format!("{}\n{ending}", output.trim_end_matches('\n'))
    }
}

fn word_failure(failure: &Failure, outcome: &Outcome) -> String {
    let error = &failure.error;
    let first = match (failure.cause, error.name.as_str(), error.message.as_str()) {
        _ if failure.timeout.is_some() => {
            format!(
                "Error: ExecutionTimeout: Code exceeded the {}s execution time limit.",
                failure.timeout.unwrap_or_default().as_secs_f64()
            )
        }
        (Cause::Exception, "AssertionError", "") => "Constraint failed".to_owned(),
        (Cause::Exception, "AssertionError", message) => format!("Constraint failed: {message}"),
        (Cause::Exception | Cause::Exit, name, message) => format!("Error: {name}: {message}"),
        (_, name, message) => {
            format!("Error: {name}: {}", failure.summary.as_deref().unwrap_or(message))
        }
    };
    let usual = "last_error shows the variables at the failing line.";
    let hint = hints::matching(&first).first().copied().unwrap_or(usual);
    let parts = [
        Some(first),
        error.line.map(|line| format!("At line {line}:\n{}", error.excerpt)),
        (!outcome.text.is_empty()).then(|| format!("Output so far:\n{}", outcome.text)),
        outcome.restored.as_ref().map(ToString::to_string),
        Some(format!("Hint: {hint}")),
    ];
    let parts = parts.iter().flatten().map(|part| part.strip_suffix('\n').unwrap_or(part));
    parts.collect::<Vec<_>>().join("\n")
}
