//! Streams files into and out of the workspace.

use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use takeback_shared::replace::Replacement;
use takeback_shared::set_aside::Original;
use takeback_wire::{
    Access, CHUNK_BYTES, Channel, Chunk, Event, FileInfo, Overwrite, Refusal, Uploaded,
};

use super::context::Context;
use super::files::SetAside;
use super::workspace::Workspace;

pub(super) async fn upload(
    context: &Context,
    path: &str,
    overwrite: Overwrite,
    channel: &mut Channel,
) -> Result<Uploaded, Refusal> {
    let cannot = |error: io::Error| Refusal::io(Access::Write, path, &error);
    let replacement = context.workspace.replace(path)?;
    loop {
        match channel.receiver.receive().await.map_err(cannot)? {
            (Chunk::More, bytes) => replacement.file().write_all(&bytes).map_err(cannot)?,
            (Chunk::End, _) => break,
            (Chunk::Failed(reason), _) => return Err(cannot(io::Error::other(reason))),
        }
    }
    let (name, set_aside) = (context.workspace.relative(path), context.files.set_aside.clone());
    let work = context
        .files
        .write_from_outside(name.clone(), move || finish(replacement, name, overwrite, &set_aside));
    work.await.map_err(cannot)?.ok_or_else(|| Refusal::FileChanged { path: path.to_owned() })
}

pub(super) async fn remove(context: &Context, path: String, mut channel: Channel) {
    let (name, workspace) = (context.workspace.relative(&path), context.workspace.clone());
    let result = context.files.write_from_outside(name, move || workspace.remove(&path)).await;
    channel.sender.answer(result).await;
}

pub(super) async fn list(context: &Context, path: String, limit: usize, mut channel: Channel) {
    let workspace = context.workspace.clone();
    let listed = tokio::task::spawn_blocking(move || workspace.list(&path, limit)).await;
    channel.sender.answer(listed.unwrap_or(Err(Refusal::Cancelled))).await;
}

pub(super) async fn download(
    workspace: &Workspace,
    path: &str,
    offset: u64,
    length: Option<u64>,
    mut channel: Channel,
) {
    let file = match workspace.open(path) {
        Ok(file) => file,
        Err(refusal) => return channel.sender.answer(Err::<(), _>(refusal)).await,
    };
    if let Err(error) = send(&file, offset, length, &mut channel).await {
        let _ = channel.sender.send(&Chunk::Failed(error.to_string()), &[]).await;
    }
}

/// Blocks. None if the target is not the file that `overwrite` expects.
fn finish(
    new: Replacement,
    name: PathBuf,
    overwrite: Overwrite,
    keep: &SetAside,
) -> io::Result<Option<Uploaded>> {
    let old = match overwrite {
        Overwrite::SetAside => new.displaced()?,
        Overwrite::IfUnchanged(old) if old == new.old_metadata().map(file_info) => None,
        Overwrite::IfUnchanged(_) => return Ok(None),
    };
    let kept = old.map(|old| keep(&mut std::iter::once(Ok((name.clone(), Original::File(old))))));
    let cannot = |error| io::Error::other(format!("it could not be set aside: {error}"));
    let set_aside = kept.transpose().map_err(cannot)?.map(|folder| folder.join(name));
    let info = file_info(new.file().metadata()?);
    new.finish().map(|()| Some(Uploaded { info, set_aside }))
}

fn file_info(found: Metadata) -> FileInfo {
    let modified_nanoseconds =
        found.mtime().saturating_mul(1_000_000_000).saturating_add(found.mtime_nsec());
    FileInfo { size: found.len(), modified_nanoseconds, inode: found.ino() }
}

/// Sends the file as long as it was at the start, however it grows.
async fn send(
    file: &File,
    mut offset: u64,
    length: Option<u64>,
    channel: &mut Channel,
) -> io::Result<()> {
    let info = file_info(file.metadata()?);
    channel.sender.send(&Event::Answer(info), &[]).await?;
    let end = offset.saturating_add(length.unwrap_or(u64::MAX)).min(info.size);
    let mut buffer = vec![0; CHUNK_BYTES];
    while offset < end {
        let chunk = &mut buffer[..(end - offset).min(CHUNK_BYTES as u64) as usize];
        file.read_exact_at(chunk, offset).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => io::Error::other("it shrank while it was being read"),
            _ => error,
        })?;
        channel.sender.send(&Chunk::More, chunk).await?;
        offset += chunk.len() as u64;
    }
    channel.sender.send(&Chunk::End, &[]).await
}
