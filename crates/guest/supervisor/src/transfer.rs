//! Streams files into and out of the workspace.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};

use super::context::Context;
use super::workspace::{Replacement, Workspace};
use takeback_wire::{Access, CHUNK_BYTES, Channel, Chunk, Event, FileInfo, Refusal};

pub(super) async fn upload(context: &Context, path: &str, mut channel: Channel) {
    let result = match context.workspace.replace(path) {
        Ok(replacement) => receive(context, path, replacement, &mut channel)
            .await
            .map_err(|error| Refusal::io(Access::Write, path, &error)),
        Err(refusal) => Err(refusal),
    };
    channel.sender.answer(result).await;
}

pub(super) async fn remove(context: &Context, path: String, mut channel: Channel) {
    let (name, workspace) =
        (context.workspace.relative(&path), Workspace::clone(&context.workspace));
    let result = context.files.write_from_outside(name, move || workspace.remove(&path)).await;
    channel.sender.answer(result).await;
}

pub(super) async fn list(context: &Context, path: String, limit: usize, mut channel: Channel) {
    let workspace = Workspace::clone(&context.workspace);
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

async fn receive(
    context: &Context,
    path: &str,
    mut replacement: Replacement,
    channel: &mut Channel,
) -> io::Result<u64> {
    let mut size = 0;
    loop {
        match channel.receiver.receive().await? {
            (Chunk::More, bytes) => {
                replacement.file.write_all(&bytes)?;
                size += bytes.len() as u64;
            }
            (Chunk::End, _) => {
                let name = context.workspace.relative(path);
                return context
                    .files
                    .write_from_outside(name, || replacement.finish())
                    .await
                    .map(|()| size);
            }
            (Chunk::Failed(reason), _) => return Err(io::Error::other(reason)),
        }
    }
}

/// Sends the file as long as it was at the start, however it grows.
async fn send(
    file: &File,
    mut offset: u64,
    length: Option<u64>,
    channel: &mut Channel,
) -> io::Result<()> {
    let found = file.metadata()?;
    let modified_nanoseconds =
        found.mtime().saturating_mul(1_000_000_000).saturating_add(found.mtime_nsec());
    let info = FileInfo { size: found.len(), modified_nanoseconds, inode: found.ino() };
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
