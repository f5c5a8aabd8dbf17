//! The guest's end of the channel on which pieces go to the host and come back.

use std::collections::HashSet;
use std::io;
use std::time::{Duration, Instant};

use serde::Serialize;
use takeback_files::archive::PieceSink;
use takeback_wire::saved::{MAX_BATCH, Message, SaveError};
use takeback_wire::{Channel, Digest, Refusal, encode};
use tokio::sync::{mpsc, oneshot};

use super::manifest::{Blob, Document};
use super::on_thread;
use crate::image::Piece;
use crate::sandbox::Sandbox;
use crate::stored::{QUEUED_PIECES, Spool};

const BATCH_BYTES: usize = 2 << 20;
const BLOB_PIECE_BYTES: usize = 256 << 10;
/// What was asked for must be read, even if the one who wanted it has failed.
const PIECES_PER_REQUEST: usize = 256;
/// For this long after a call has begun, a save works for only a twentieth of the time.
const BUSY: Duration = Duration::from_millis(500);
const REST_PER_WORK: u32 = 19;
const MAX_REST: Duration = Duration::from_millis(250);

pub(super) struct Host<'a> {
    channel: Channel,
    sandbox: &'a Sandbox,
    /// The pieces that are in the save so far.
    saved: HashSet<Digest>,
    began: Instant,
    rested: Instant,
}

/// Asks which of some pieces the host lacks.
type Question = (Vec<Digest>, oneshot::Sender<HashSet<Digest>>);

/// Reaches the host from a thread that may block.
pub(super) struct Remote {
    pieces: mpsc::Sender<Piece>,
    questions: mpsc::Sender<Question>,
}

impl<'a> Host<'a> {
    pub(super) fn new(channel: Channel, sandbox: &'a Sandbox) -> Self {
        let began = Instant::now();
        Self { channel, sandbox, saved: HashSet::new(), began, rested: began }
    }

    pub(super) async fn answer(mut self, result: Result<impl Serialize, Refusal>) {
        let message = result.map_or_else(Message::Refused, Message::Answer);
        let _ = self.channel.sender.send(&message, &[]).await;
    }

    /// The others become part of the save.
    pub(super) async fn missing(&mut self, digests: &[Digest]) -> Result<HashSet<Digest>, Refusal> {
        let new: HashSet<Digest> =
            digests.iter().copied().filter(|digest| !self.saved.contains(digest)).collect();
        let mut missing = HashSet::new();
        for batch in Vec::from_iter(new.iter().copied()).chunks(MAX_BATCH) {
            self.send(Message::Offer(batch.to_vec())).await?;
            missing.extend(self.channel.receiver.receive::<Vec<Digest>>().await.map_err(cut)?.0);
        }
        self.saved.extend(new.difference(&missing));
        Ok(missing)
    }

    pub(super) async fn put(&mut self, mut pieces: Vec<Piece>) -> Result<(), Refusal> {
        let digests: Vec<Digest> = pieces.iter().map(|piece| piece.digest).collect();
        let mut missing = self.missing(&digests).await?;
        pieces.retain(|piece| missing.remove(&piece.digest));
        if !pieces.is_empty() {
            let listed = pieces.iter().map(|piece| (piece.digest, piece.bytes.len())).collect();
            let length = pieces.iter().map(|piece| piece.bytes.len()).sum();
            let head = encode(&Message::<()>::Put(listed), length).map_err(cut)?;
            for bytes in [&head].into_iter().chain(pieces.iter().map(|piece| &piece.bytes)) {
                self.channel.sender.write(bytes).await.map_err(cut)?;
            }
            self.saved.extend(digests);
        }
        self.give_way().await;
        Ok(())
    }

    /// Returns their digests.
    pub(super) async fn put_all(
        &mut self,
        mut pieces: mpsc::Receiver<Piece>,
    ) -> Result<Vec<Digest>, Refusal> {
        let mut digests = Vec::new();
        while let Some(first) = pieces.recv().await {
            let batch = batch(first, &mut pieces);
            digests.extend(batch.iter().map(|piece| piece.digest));
            self.put(batch).await?;
        }
        Ok(digests)
    }

    pub(super) async fn put_blob(&mut self, bytes: &[u8]) -> Result<Blob, Refusal> {
        let mut blob = Blob::new();
        for bytes in bytes.chunks(BLOB_PIECE_BYTES) {
            let digest = Digest::of(bytes);
            self.put(vec![Piece { digest, bytes: bytes.to_vec() }]).await?;
            blob.push(digest);
        }
        Ok(blob)
    }

    /// Runs `work` on a thread, and passes on what it puts and asks.
    pub(super) async fn serve<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Remote) -> T + Send + 'static,
    ) -> (T, Result<(), Refusal>) {
        let ((pieces, mut to_put), (questions, mut asked)) =
            (mpsc::channel(QUEUED_PIECES), mpsc::channel::<Question>(1));
        let serving = async move {
            loop {
                tokio::select! {
                    biased;
                    Some(first) = to_put.recv() => self.put(batch(first, &mut to_put)).await?,
                    Some((digests, answer)) = asked.recv() => {
                        let _ = answer.send(self.missing(&digests).await?);
                    }
                    else => return Ok(()),
                }
            }
        };
        tokio::join!(on_thread(move || work(&mut Remote { pieces, questions })), serving)
    }

    /// Sends the pieces in order, for as long as they are taken. `spool` may have some of them.
    pub(super) async fn get(
        &mut self,
        wanted: &[Digest],
        spool: Option<&Spool>,
        to: mpsc::Sender<Vec<u8>>,
    ) -> Result<(), Refusal> {
        let holder = |digest: &Digest| spool.filter(|spool| spool.has(digest));
        for batch in wanted.chunks(PIECES_PER_REQUEST).take_while(|_| !to.is_closed()) {
            let asked = batch.iter().copied().filter(|digest| holder(digest).is_none());
            self.send(Message::Get(asked.collect())).await?;
            let mut failure = Ok(());
            for digest in batch {
                let piece = match holder(digest) {
                    Some(spool) => spool.read(digest),
                    None => Ok(self.channel.receiver.receive::<()>().await.map_err(cut)?.1),
                };
                match piece {
                    Ok(piece) if failure.is_ok() => drop(to.send(piece).await),
                    piece => failure = failure.and(piece.map(drop)),
                }
            }
            failure?;
        }
        Ok(())
    }

    pub(super) async fn get_blob(&mut self, blob: &[Digest]) -> Result<Vec<u8>, Refusal> {
        let (sender, mut pieces) = mpsc::channel(blob.len().max(1));
        self.get(blob, None, sender).await?;
        Ok(std::iter::from_fn(|| pieces.try_recv().ok()).collect::<Vec<_>>().concat())
    }

    pub(super) async fn get_document<T: Document>(
        &mut self,
        blob: &[Digest],
    ) -> Result<T, Refusal> {
        Ok(T::parse(&self.get_blob(blob).await?)?)
    }

    async fn send(&mut self, message: Message<()>) -> Result<(), Refusal> {
        self.channel.sender.send(&message, &[]).await.map_err(cut)
    }

    /// Calls share the processors, this thread and the stream with a save. Whoever makes pieces
    /// rests too, as its queue is then full.
    async fn give_way(&mut self) {
        let latest_call = self.sandbox.latest_job.get();
        if latest_call.is_some_and(|call| call > self.began && call.elapsed() < BUSY) {
            tokio::time::sleep(MAX_REST.min(self.rested.elapsed() * REST_PER_WORK)).await;
        }
        self.rested = Instant::now();
    }
}

impl PieceSink for Remote {
    fn missing(&mut self, digests: Vec<Digest>) -> io::Result<HashSet<Digest>> {
        let (answer, answered) = oneshot::channel();
        let _ = self.questions.blocking_send((digests, answer));
        answered.blocking_recv().map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn put(&mut self, digest: Digest, bytes: Vec<u8>) -> io::Result<()> {
        let sent = self.pieces.blocking_send(Piece { digest, bytes });
        sent.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

/// Adds those that are waiting, so that they share one round trip.
fn batch(first: Piece, pieces: &mut mpsc::Receiver<Piece>) -> Vec<Piece> {
    let (mut bytes, mut batch) = (first.bytes.len(), vec![first]);
    while bytes < BATCH_BYTES
        && batch.len() < MAX_BATCH
        && let Ok(next) = pieces.try_recv()
    {
        bytes += next.bytes.len();
        batch.push(next);
    }
    batch
}

fn cut(_: io::Error) -> Refusal {
    SaveError::Interrupted.into()
}
