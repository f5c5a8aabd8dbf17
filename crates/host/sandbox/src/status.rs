//! Reads the line with which the guest says whether its walls stand.

use anyhow::{Context, bail};
use takeback_wire::plan::Status;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

const MAX_LINE_BYTES: u64 = 64 << 10;

/// The machine refuses namespaces, so other walls may do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Refused(pub String);

/// Waits for the first line, and fails unless it is `Ready`.
pub(crate) async fn ready(output: &mut (impl AsyncBufRead + Unpin)) -> anyhow::Result<()> {
    let mut line = Vec::new();
    output.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await?;
    parse(&line)
}

pub(crate) fn parse(line: &[u8]) -> anyhow::Result<()> {
    match serde_json::from_slice(line).ok().context("the sandbox did not start")? {
        Status::Ready => Ok(()),
        Status::Refused(reason) => Err(Refused(reason).into()),
        Status::Failed(reason) => bail!("cannot start the sandbox: {reason}"),
    }
}
