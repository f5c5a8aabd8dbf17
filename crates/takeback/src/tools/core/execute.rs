//! `execute_ipython_cell`.

use anyhow::ensure;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use takeback_wire::{self as wire, Cell};

use crate::tools::{Call, Reply, Seconds};

const MAX_CODE_BYTES: usize = 4 << 20;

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
    let cell =
        Cell { code, timeout: Some(timeout.0), on_error: on_error.into(), ..Cell::default() };
    Ok(Reply::of_cell(call.session.execute(cell).await?))
}

pub(crate) fn check_size(code: &str) -> anyhow::Result<()> {
    let limit = MAX_CODE_BYTES >> 20;
    ensure!(
        code.len() <= MAX_CODE_BYTES,
        "The code is over the limit of {limit} MB. Send large data with upload_file."
    );
    Ok(())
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
