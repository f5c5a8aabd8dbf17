//! `upload_file` and `download_file`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;
use takeback_session::set_aside_note;
use takeback_wire::{Uploaded, size};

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
    let Uploaded { info, set_aside } = call.session.upload(&relpath, source).await?;
    let (target, bytes) = (in_workspace(&relpath), info.size);
    Ok(reply(format!("Uploaded {local_path} to {target} ({bytes} bytes)."), set_aside))
}

pub(super) async fn download_file(
    call: Call,
    Arguments { relpath, local_path }: Arguments,
) -> anyhow::Result<Reply> {
    call.host.files.check_target(&local_path)?;
    let mut download = call.session.download(&relpath, 0, None).await?;
    let mut target = call.host.files.replace(&local_path)?;
    if let Some(workspace) = call.session.host_workspace().await? {
        target.share_copy(&workspace, call.session.set_aside_folder().await?);
    }
    let (total, mut received) = (download.info.size, 0);
    while let Some(bytes) = download.next().await? {
        target.write(&bytes)?;
        received += bytes.len() as u64;
        (call.report)(&format!("{} of {} received", size(received), size(total)));
    }
    let written = target.finish().await?;
    let (source, target) = (in_workspace(&relpath), written.path.display());
    Ok(reply(format!("Downloaded {source} to {target} ({total} bytes)."), written.set_aside))
}

pub(super) fn check_upload(call: &Call, arguments: &Arguments) -> anyhow::Result<()> {
    call.host.files.open(&arguments.local_path).map(drop)
}

pub(super) fn check_download(call: &Call, arguments: &Arguments) -> anyhow::Result<()> {
    call.host.files.check_target(&arguments.local_path).map(drop)
}

fn reply(text: String, set_aside: Option<PathBuf>) -> Reply {
    Reply::text(
        text + &set_aside.map(|copy| format!("\n{}", set_aside_note(&copy))).unwrap_or_default(),
    )
}

fn in_workspace(relpath: &str) -> String {
    std::path::Path::new(takeback_sandbox::GUEST_WORKSPACE).join(relpath).display().to_string()
}
