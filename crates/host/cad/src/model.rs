//! The way from the host to the functions in `takeback_cad`.

use std::time::Duration;

use anyhow::{Context, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use takeback_session::{Cause, Outcome, Session};
use takeback_wire::{Call, OnError, Place, Point};

use crate::setup;

/// The geometry in one session, for the length of one tool call.
pub struct Model {
    pub session: Session,
    pub timeout: Duration,
    /// Turns off the check before a cell or a library part runs.
    pub allow_all_imports: bool,
}

/// A result, and what the caller should know beside it, a sentence each.
#[derive(Deserialize)]
pub struct Answer<T = Value> {
    pub value: T,
    pub notes: Vec<String>,
}

/// A copy that changes nothing at all.
pub(crate) const LOOK: Place = Place::Look(Point::Present);
/// A copy that may write temporary files, which OCP needs for meshes and exports.
pub(crate) const COPY: Place = Place::Copy(Point::Present);
/// The live process, as a step that is taken back if it fails.
pub(crate) const STEP: Place = Place::Step(OnError::Rollback);

impl Model {
    pub(crate) async fn ask<T: DeserializeOwned>(
        &self,
        place: Place,
        function: &str,
        arguments: Value,
    ) -> anyhow::Result<Answer<T>> {
        answer_of(self.run(place, function, arguments).await?.0)
    }

    /// Also returns the function's bytes. A failure of the function is left in the outcome.
    pub(crate) async fn run(
        &self,
        place: Place,
        function: &str,
        arguments: Value,
    ) -> anyhow::Result<(Outcome, Vec<u8>)> {
        if let Some(import_error) = self.import_error().await? {
            bail!(import_error);
        }
        let function = format!("{}.{function}", setup::PYTHON_PACKAGE);
        Ok(self.session.call(Call { function, arguments, timeout: self.timeout, place }).await?)
    }

    /// Why there is no build123d in this session, if there is none.
    pub(crate) async fn import_error(&self) -> anyhow::Result<Option<String>> {
        Ok(setup::import_error(&self.session.started().await?.failed_preloads))
    }
}

pub(crate) fn answer_of<T: DeserializeOwned>(outcome: Outcome) -> anyhow::Result<Answer<T>> {
    let Some(failure) = outcome.failure else {
        let Answer { value, notes } =
            serde_json::from_value(outcome.value).context("The sandbox's answer makes no sense")?;
        let notes = notes.iter().take(20).map(|note| format!("{note:.1000}"));
        return Ok(Answer { value, notes: notes.chain(outcome.notes).collect() });
    };
    if failure.error.name == "CadError" && failure.cause == Cause::Exception {
        bail!(failure.error.message);
    }
    let what = failure
        .summary
        .unwrap_or_else(|| format!("{}: {}", failure.error.name, failure.error.message));
    let state = outcome
        .restored
        .map_or("Only this call failed.".to_owned(), |restored| restored.to_string());
    let advice = if matches!(failure.cause, Cause::Timeout | Cause::Hang) {
        " A larger `timeout` may let it finish."
    } else {
        ""
    };
    bail!("{what}\n{state}{advice}")
}
