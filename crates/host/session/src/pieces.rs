//! The host's end of a save and of a resume: pieces pass between the guest and a store.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use takeback_wire::saved::{MAX_BATCH, MAX_PIECE_BYTES, Message, Resume, Resumed, Summary};
use takeback_wire::{Channel, Digest, Request, Sender};
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_blocking};

use crate::connection::Connection;
use crate::error::{Error, LinkFailure, Result};
use crate::wording::refusal::Refusal;

/// How many batches the store writes at once.
const MAX_BATCHES: usize = 3;
const PIECES_READ_AHEAD: usize = 8;

/// Takes the pieces of one save. Calls block, and come from several threads at once. The text of
/// an error becomes that of the refusal.
pub trait PieceSink: Send + Sync {
    /// Those that it has become part of the save. The others do only once they are put.
    fn missing(&self, offered: &[Digest]) -> io::Result<Vec<Digest>>;

    /// Checks the bytes against their name.
    fn put(&self, digest: Digest, bytes: &[u8]) -> io::Result<()>;
}

/// Gives the pieces of one save, and no others. It is called as [`PieceSink`] is.
pub trait PieceSource: Send + Sync {
    /// Checks the bytes against their name.
    fn get(&self, digest: Digest) -> io::Result<Vec<u8>>;
}

/// Saves the last finished state of every branch, and with `workspace` a copy of `/app`. It waits
/// for no cell, and dropping it cancels it.
pub(crate) async fn save(
    connection: &Connection,
    workspace: bool,
    sink: Arc<dyn PieceSink>,
) -> Result<Summary> {
    exchange(connection, Request::SaveSession { workspace }, Some(sink), None).await
}

/// Returns whether they all stopped in time.
pub(crate) async fn stop_cells(connection: &Connection, patience: Duration) -> Result<bool> {
    exchange(connection, Request::StopCells { patience }, None, None).await
}

/// For a sandbox that has run nothing. After a failure it is of no further use.
pub(crate) async fn resume(
    connection: &Connection,
    resume: Resume,
    source: Arc<dyn PieceSource>,
) -> Result<Resumed> {
    exchange(connection, Request::ResumeSession(resume), None, Some(source)).await
}

async fn exchange<T: DeserializeOwned>(
    connection: &Connection,
    request: Request,
    sink: Option<Arc<dyn PieceSink>>,
    source: Option<Arc<dyn PieceSource>>,
) -> Result<T> {
    let (Channel { mut sender, mut receiver }, _permit) = connection.open().await.map_err(cut)?;
    let mut puts = JoinSet::new();
    let talk = async {
        sender.send(&request, &[]).await.map_err(cut)?;
        loop {
            match (receiver.receive().await.map_err(cut)?, sink.clone(), &source) {
                ((Message::Offer(offered), _), Some(sink), _) if offered.len() <= MAX_BATCH => {
                    let missing = stored(spawn_blocking(move || sink.missing(&offered)).await)?;
                    sender.send(&missing, &[]).await.map_err(cut)?;
                }
                ((Message::Put(pieces), blob), Some(sink), _) if fits(&pieces, &blob) => {
                    wait_until(MAX_BATCHES - 1, &mut puts).await?;
                    puts.spawn_blocking(move || put(&*sink, &pieces, &blob));
                }
                ((Message::Get(wanted), _), _, Some(source)) if wanted.len() <= MAX_BATCH => {
                    give(source.clone(), wanted, &mut sender).await?;
                }
                ((Message::Answer(answer), _), ..) => {
                    return wait_until(0, &mut puts).await.map(|()| answer);
                }
                ((Message::Refused(refusal), _), ..) => return Err(Error::Refused(refusal.into())),
                _ => return Err(cut(io::ErrorKind::InvalidData.into())),
            }
        }
    };
    connection.while_alive(async { Ok(talk.await) }).await.map_err(cut)?
}

fn fits(pieces: &[(Digest, usize)], blob: &[u8]) -> bool {
    pieces.len() <= MAX_BATCH
        && pieces.iter().all(|&(_, length)| length <= MAX_PIECE_BYTES)
        && pieces.iter().map(|&(_, length)| length).sum::<usize>() == blob.len()
}

fn put(sink: &dyn PieceSink, pieces: &[(Digest, usize)], mut blob: &[u8]) -> io::Result<()> {
    pieces.iter().try_for_each(|&(digest, length)| {
        sink.put(digest, blob.split_off(..length).unwrap_or_default())
    })
}

async fn wait_until(left: usize, puts: &mut JoinSet<io::Result<()>>) -> Result<()> {
    while puts.len() > left
        && let Some(done) = puts.join_next().await
    {
        stored(done)?;
    }
    Ok(())
}

/// One thread reads a little ahead. The allocator can then hand it the memory of pieces that have
/// been sent: after larger batches it gives that back, and each page must be faulted in again.
async fn give(
    source: Arc<dyn PieceSource>,
    wanted: Vec<Digest>,
    sender: &mut Sender,
) -> Result<()> {
    let (read, mut pieces) = mpsc::channel(PIECES_READ_AHEAD);
    let reading = spawn_blocking(move || {
        for digest in wanted {
            if read.blocking_send(source.get(digest)?).is_err() {
                break;
            }
        }
        Ok(())
    });
    while let Some(piece) = pieces.recv().await {
        sender.send(&(), &piece).await.map_err(cut)?;
    }
    stored(reading.await)
}

fn stored<T>(joined: std::result::Result<io::Result<T>, tokio::task::JoinError>) -> Result<T> {
    joined.unwrap_or_else(|error| Err(error.into())).map_err(|error| Refusal::other(error).into())
}

/// Whether the sandbox is lost is for the session's next call to find and report.
fn cut(cause: io::Error) -> Error {
    let cause = LinkFailure::guests_fault(&cause).unwrap_or(LinkFailure::Cut);
    Refusal::other(format!("The connection to the sandbox failed: {cause}.")).into()
}
