//! Sends copies of files to someone who keeps them where no cell can change them.
//!
//! Both ends block, so each needs a thread of its own beside the runtime that drives the stream.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use takeback_shared::set_aside::{Batch, Original, Originals, lacking_space};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Handle;

use crate::{CHUNK_BYTES, Receiver, Sender};

/// The answer to `End` is the folder that holds the copies, or the operating system's error.
#[derive(Debug, Serialize, Deserialize)]
pub enum Part {
    /// The blob is its path. Its `Bytes` follow.
    File {
        mode: u32,
        modified: Option<Duration>,
    },
    Bytes,
    /// The blob is its path.
    Symlink {
        target: OsString,
    },
    End,
}

/// Returns the folder that holds the copies, once they are on the disk.
pub fn send(
    runtime: &Handle,
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    originals: Originals,
) -> io::Result<PathBuf> {
    let mut sender = Sender::new(&mut stream);
    let mut send = |part: Part, blob: &[u8]| runtime.block_on(sender.send(&part, blob));
    let mut buffer = vec![0; CHUNK_BYTES];
    for original in originals {
        let (path, original) = original?;
        let path = path.as_os_str().as_bytes();
        match original {
            Original::Symlink(target) => send(Part::Symlink { target: target.into() }, path)?,
            Original::File(file) => {
                let found = file.metadata()?;
                let modified = found.modified()?.duration_since(UNIX_EPOCH).ok();
                send(Part::File { mode: found.mode(), modified }, path)?;
                // A file that is still being written must not keep this going for ever.
                let mut file = file.take(found.len());
                while let length @ 1.. = file.read(&mut buffer)? {
                    send(Part::Bytes, &buffer[..length])?;
                }
            }
        }
    }
    send(Part::End, &[])?;
    let answer: Result<PathBuf, String> = runtime.block_on(Receiver(stream).receive_small())?;
    answer.map_err(io::Error::other)
}

/// Keeps what [`send`] sends in a new folder under `home`: all of it, or none. However much
/// is sent, it does not fill the disk.
pub fn receive(
    runtime: &Handle,
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    home: &Path,
) -> io::Result<()> {
    let mut receiver = Receiver(&mut stream);
    let kept = keep(home, || runtime.block_on(receiver.receive()));
    runtime.block_on(async {
        Sender::new(&mut stream).send(&kept.map_err(|error| error.to_string()), &[]).await?;
        // After a failure the sender is still sending, and reads the answer only at the end.
        Receiver(stream).drain().await
    })
}

fn keep(
    home: &Path,
    mut receive: impl FnMut() -> io::Result<(Part, Vec<u8>)>,
) -> io::Result<PathBuf> {
    let (mut batch, disk) = (Batch::new(home)?, File::open(home)?);
    let mut next = || match receive()? {
        (_, blob) if lacking_space(&disk, blob.len() as u64) > 0 => {
            Err(ErrorKind::StorageFull.into())
        }
        message => io::Result::Ok(message),
    };
    let mut message = next()?;
    loop {
        let (part, blob) = message;
        let path = Path::new(OsStr::from_bytes(&blob));
        message = match part {
            Part::File { mode, modified } => {
                let modified = modified.and_then(|time| UNIX_EPOCH.checked_add(time));
                // In a container, cells may read it as another user.
                batch.add_file(path, mode | 0o044, modified, |file| {
                    loop {
                        match next()? {
                            (Part::Bytes, bytes) => file.write_all(&bytes)?,
                            other => return Ok(other),
                        }
                    }
                })?
            }
            Part::Symlink { target } => {
                batch.add_symlink(path, target.as_ref())?;
                next()?
            }
            Part::Bytes => return Err(ErrorKind::InvalidData.into()),
            Part::End => return batch.finish(),
        };
    }
}
