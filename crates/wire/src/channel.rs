//! Messages on a stream: two lengths, then JSON, then a binary blob.

use std::io::{self, Cursor};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};

use crate::{Event, Refusal, Stream};

pub const MAX_JSON_BYTES: usize = 128 << 20;
pub const MAX_BLOB_BYTES: usize = 256 << 20;
const MAX_SMALL_BYTES: usize = 16 << 10;
const READ_BYTES: usize = 1 << 20;

pub struct Channel {
    pub sender: Sender,
    pub receiver: Receiver,
}

impl Channel {
    pub fn new(stream: Stream) -> Self {
        let (reader, writer) = tokio::io::split(stream);
        Self { sender: Sender::new(writer), receiver: Receiver(reader) }
    }
}

pub struct Sender<W = WriteHalf<Stream>> {
    writer: W,
    queued: Cursor<Vec<u8>>,
}

impl<W: AsyncWrite + Unpin> Sender<W> {
    pub fn new(writer: W) -> Self {
        Self { writer, queued: Cursor::default() }
    }

    /// Not safe to cancel if there is a blob.
    pub async fn send(&mut self, message: &impl Serialize, blob: &[u8]) -> io::Result<()> {
        self.queued.get_mut().append(&mut encode(message, blob.len())?);
        self.write(blob).await
    }

    /// Holds a message back until the next write.
    pub fn queue(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.queued.get_mut().append(&mut encode(message, 0)?);
        Ok(())
    }

    /// Writes what is queued, and then these bytes as they are.
    pub async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.writer.write_all_buf(&mut self.queued).await?;
        self.queued = Cursor::default();
        self.writer.write_all(bytes).await?;
        self.writer.flush().await
    }

    /// A host that has left needs no answer, so this cannot fail.
    pub async fn answer(&mut self, result: Result<impl Serialize, Refusal>) {
        let _ = self.send(&result.map_or_else(Event::Refused, Event::Answer), &[]).await;
    }

    pub async fn close(&mut self) -> io::Result<()> {
        self.writer.shutdown().await
    }
}

pub struct Receiver<R = ReadHalf<Stream>>(pub R);

impl<R: AsyncRead + Unpin> Receiver<R> {
    /// Not safe to cancel: part of a message would be lost.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<(T, Vec<u8>)> {
        let (json, blob) = self.lengths().await?;
        let message = serde_json::from_slice(&self.read(json).await?)?;
        Ok((message, self.read(blob).await?))
    }

    /// For what a guest may send unasked, and so on many streams at once.
    pub async fn receive_small<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        match self.lengths().await? {
            (json @ ..=MAX_SMALL_BYTES, 0) => Ok(serde_json::from_slice(&self.read(json).await?)?),
            _ => Err(io::Error::new(io::ErrorKind::InvalidData, "a message is over the limit")),
        }
    }

    /// Throws away all that comes, until the other side closes.
    pub async fn drain(&mut self) -> io::Result<()> {
        tokio::io::copy(&mut self.0, &mut tokio::io::sink()).await.map(drop)
    }

    async fn lengths(&mut self) -> io::Result<(usize, usize)> {
        let mut header = [0; 8];
        self.0.read_exact(&mut header).await?;
        lengths(header)
    }

    /// Memory follows what really arrives, not what the header claims.
    async fn read(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length.min(READ_BYTES)];
        self.0.read_exact(&mut bytes).await?;
        // Not `read_to_end`: on a `Stream` it would zero all of its spare room before every read.
        while bytes.len() < length {
            let start = bytes.len();
            bytes.resize(length.min(start + READ_BYTES), 0);
            self.0.read_exact(&mut bytes[start..]).await?;
        }
        Ok(bytes)
    }
}

/// A message without its blob.
pub fn encode(message: &impl Serialize, blob: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; 8];
    serde_json::to_writer(&mut bytes, message)?;
    let json = bytes.len() - 8;
    check(json, blob)?;
    bytes[..4].copy_from_slice(&(json as u32).to_le_bytes());
    bytes[4..8].copy_from_slice(&(blob as u32).to_le_bytes());
    Ok(bytes)
}

pub fn lengths(header: [u8; 8]) -> io::Result<(usize, usize)> {
    let both = u64::from_le_bytes(header);
    let (json, blob) = (both as u32 as usize, (both >> 32) as usize);
    check(json, blob).map(|()| (json, blob))
}

fn check(json: usize, blob: usize) -> io::Result<()> {
    if json <= MAX_JSON_BYTES && blob <= MAX_BLOB_BYTES {
        return Ok(());
    }
    let (text, data) = (MAX_JSON_BYTES >> 20, MAX_BLOB_BYTES >> 20);
    let message = format!("a message is over the limit of {text} MB of text and {data} MB of data");
    Err(io::Error::new(io::ErrorKind::InvalidData, message))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Outcome;

    async fn receive(bytes: &[u8]) -> io::Result<(Event<Outcome>, Vec<u8>)> {
        Receiver(bytes).receive().await
    }

    #[tokio::test]
    async fn a_huge_length_is_refused_before_any_of_it_is_read() {
        let error = receive(&[0xff; 8]).await.unwrap_err();
        assert!(error.to_string().contains("over the limit"), "{error}");
    }

    #[tokio::test]
    async fn a_damaged_message_is_an_error_or_a_message_and_a_cut_one_is_an_error() {
        let mut whole = Sender::new(Vec::new());
        whole.send(&Event::Answer(Outcome::default()), b"blob").await.unwrap();
        assert_eq!(receive(&whole.writer).await.unwrap().1, b"blob");

        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut bytes = whole.writer.clone();
            assert!(receive(&bytes[..random.usize(..bytes.len())]).await.is_err());
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..bytes.len());
                bytes[at] = random.u8(..);
            }
            if let Ok((_, blob)) = receive(&bytes).await {
                assert!(blob.len() <= 4);
            }
        }
    }
}
