//! `execute_ipython_cell`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use takeback_session::Error;
use takeback_wire::{self as wire, Cell};

use crate::code::check_size;
use crate::magic::Magic;
use crate::tools::{Call, Reply, Seconds, cell_reply};

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Arguments {
    code: String,
    #[serde(default = "Seconds::of::<120>")]
    timeout: Seconds,
    #[serde(default)]
    on_error: OnError,
}

/// After an exception: keep the cell's effects, take back those in memory, or those and its files.
#[derive(Clone, Copy, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnError {
    #[default]
    Keep,
    Rollback,
    RollbackFiles,
}

pub(crate) async fn execute_ipython_cell(
    call: Call,
    arguments: Arguments,
) -> anyhow::Result<Reply> {
    let Arguments { code, timeout, on_error } = arguments;
    check_size(&code)?;
    // The dispatcher has judged this very call as the magic's tool too.
    if let Some(magic) = Magic::parse(&code) {
        return Ok(cell_reply::structured(Reply::of_magic(match magic.run(&call.session).await {
            Err(Error::Refused(refusal)) => Err(format!("UsageError: {refusal}")),
            result => Ok(result?),
        })));
    }
    let cell =
        Cell { code, timeout: Some(timeout.0), on_error: on_error.into(), ..Cell::default() };
    Ok(cell_reply::ended(call.session.execute(cell).await?))
}

impl From<OnError> for wire::OnError {
    fn from(choice: OnError) -> Self {
        match choice {
            OnError::Keep => Self::Keep,
            OnError::Rollback => Self::Rollback,
            OnError::RollbackFiles => Self::RollbackFiles,
        }
    }
}
