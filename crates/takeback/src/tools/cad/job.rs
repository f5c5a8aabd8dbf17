//! One call of a CAD tool, and its way to the functions in `takeback_kernel.cad`.

use std::sync::Arc;

use anyhow::{Context, bail};
use serde::de::DeserializeOwned;
use serde_json::Value;
use takeback_wire::{self as wire, Cause, Outcome, Place, Point};

use super::{Cad, setup};
use crate::tools::{Call, Reply, Seconds};

pub(super) struct Job {
    pub call: Call,
    pub cad: Arc<Cad>,
    pub timeout: Seconds,
}

/// A copy that changes nothing at all.
pub(super) const LOOK: Place = Place::Look(Point::Present);
/// A copy that may write temporary files, which OCP needs for meshes and exports.
pub(super) const COPY: Place = Place::Copy(Point::Present);
/// The live process, as a step that is taken back if it fails.
pub(super) const STEP: Place = Place::Step(wire::OnError::Rollback);

impl Job {
    /// Replies with what the function returns, as JSON.
    pub(super) async fn report(
        &self,
        place: Place,
        function: &str,
        arguments: Value,
    ) -> anyhow::Result<Reply> {
        Ok(Reply::json(&self.ask::<Value>(place, function, arguments).await?))
    }

    pub(super) async fn ask<T: DeserializeOwned>(
        &self,
        place: Place,
        function: &str,
        arguments: Value,
    ) -> anyhow::Result<T> {
        Ok(self.fetch(place, function, arguments).await?.0)
    }

    /// Also returns the function's bytes.
    pub(super) async fn fetch<T: DeserializeOwned>(
        &self,
        place: Place,
        function: &str,
        arguments: Value,
    ) -> anyhow::Result<(T, Vec<u8>)> {
        let (outcome, bytes) = self.run(place, function, arguments).await?;
        Ok((value_of(outcome)?, bytes))
    }

    /// A failure of the function is left in the outcome.
    pub(super) async fn run(
        &self,
        place: Place,
        function: &str,
        arguments: Value,
    ) -> anyhow::Result<(Outcome, Vec<u8>)> {
        if let Some(trouble) = self.trouble().await? {
            bail!(trouble);
        }
        let call = wire::Call {
            function: format!("cad.{function}"),
            arguments,
            timeout: self.timeout.0,
            place,
        };
        Ok(self.call.session.call(call).await?)
    }

    /// Why there is no build123d in this session, if there is none.
    pub(super) async fn trouble(&self) -> anyhow::Result<Option<String>> {
        Ok(setup::trouble(&self.call.session.started().await?.failed_preloads))
    }
}

pub(super) fn value_of<T: DeserializeOwned>(outcome: Outcome) -> anyhow::Result<T> {
    let Some(failure) = outcome.failure else {
        return serde_json::from_value(outcome.value)
            .context("The sandbox's answer makes no sense");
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
