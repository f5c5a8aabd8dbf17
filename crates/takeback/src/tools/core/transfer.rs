//! `upload_file` and `download_file`.

use schemars::JsonSchema;
use serde::Deserialize;
use takeback_wire::size;

use crate::tools::{Call, Reply};

#[derive(Deserialize, JsonSchema)]
pub(super) struct Arguments {
    /// Relative to /app.
    relpath: String,
    /// On the host.
    local_path: String,
}

pub(super) async fn upload_file(
    call: Call,
    Arguments { relpath, local_path }: Arguments,
) -> anyhow::Result<Reply> {
    let source = tokio::fs::File::from_std(call.host.files.open(&local_path)?);
    let bytes = call.session.upload(&relpath, source).await?;
    Ok(Reply::text(format!("Uploaded {local_path} to {} ({bytes} bytes).", in_workspace(&relpath))))
}

pub(super) async fn download_file(
    call: Call,
    Arguments { relpath, local_path }: Arguments,
) -> anyhow::Result<Reply> {
    call.host.files.check_target(&local_path)?;
    let mut download = call.session.download(&relpath, 0, None).await?;
    let mut target = call.host.files.replace(&local_path)?;
    let (total, mut received) = (download.info.size, 0);
    while let Some(bytes) = download.next().await? {
        target.write(&bytes)?;
        received += bytes.len() as u64;
        (call.report)(&format!("{} of {} received", size(received), size(total)));
    }
    let written = target.finish()?;
    Ok(Reply::text(format!(
        "Downloaded {} to {} ({total} bytes).",
        in_workspace(&relpath),
        written.display()
    )))
}

pub(super) fn check_upload(call: &Call, arguments: &Arguments) -> anyhow::Result<()> {
    call.host.files.open(&arguments.local_path).map(drop)
}

pub(super) fn check_download(call: &Call, arguments: &Arguments) -> anyhow::Result<()> {
    call.host.files.check_target(&arguments.local_path).map(drop)
}

fn in_workspace(relpath: &str) -> String {
    std::path::Path::new(takeback_sandbox::GUEST_WORKSPACE).join(relpath).display().to_string()
}
