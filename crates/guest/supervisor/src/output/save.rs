//! Saves what the host must leave out of a reply, beside the output that was cut here.

use std::io::{self, Write};
use std::path::Path;

use takeback_wire::{Channel, Chunk, Omitted, OutputPath};

use super::folder::{Folder, MAX_FILE_BYTES, new_name};
use super::images::extension;

pub(crate) async fn save(workspace: &Path, omitted: Omitted, mut channel: Channel) {
    let Ok((Chunk::End, bytes)) = channel.receiver.receive().await else { return };
    let saved = write(&Folder::of(workspace), omitted, &bytes);
    let saved = saved.unwrap_or_else(|error| OutputPath::NotSaved { error: error.to_string() });
    channel.sender.answer(Ok(saved)).await;
}

fn write(folder: &Folder, omitted: Omitted, bytes: &[u8]) -> io::Result<OutputPath> {
    let (name, kept) = match omitted {
        Omitted::MoreText { path } => {
            folder.reopen(&path)?.write_all(bytes)?;
            return Ok(OutputPath::All { path });
        }
        Omitted::Text => {
            (format!("{}.txt", new_name("output")), &bytes[..bytes.len().min(MAX_FILE_BYTES)])
        }
        Omitted::Image => (format!("{}.{}", new_name("image"), extension(bytes)), bytes),
    };
    let file = folder.create(&name)?;
    file.file.as_file().write_all(kept)?;
    let path = file.keep();
    Ok(if kept.len() == bytes.len() {
        OutputPath::All { path }
    } else {
        OutputPath::Start { path, bytes: kept.len() }
    })
}
