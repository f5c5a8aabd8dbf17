//! Looks inside a running cell.

use std::time::Duration;

use takeback_wire::Operation;

use crate::error::{Error, Result};
use crate::session::Session;
use crate::wording::evaluation::Evaluation;

impl Session {
    /// Evaluates in a throw-away copy of the running cell, or of the present state if none runs.
    /// It needs no turn.
    pub async fn evaluate(&self, expression: &str, timeout: Duration) -> Result<Evaluation> {
        let operation = Operation::Evaluate { expression: expression.to_owned(), timeout };
        match self.operate::<takeback_wire::Evaluation>(operation).await {
            Ok(evaluation) => Ok(evaluation.into()),
            Err(Error::Refused(refusal)) => Ok(refusal.into()),
            Err(error) => Err(error),
        }
    }
}
