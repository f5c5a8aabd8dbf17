//! Messages on a stream: two lengths, then JSON, then a binary blob.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};

use super::Stream;

pub const MAX_JSON_BYTES: usize = 128 << 20;
pub const MAX_BLOB_BYTES: usize = 256 << 20;

pub struct Channel {
    pub sender: Sender<WriteHalf<Stream>>,
    pub receiver: Receiver<ReadHalf<Stream>>,
}

impl Channel {
    pub fn new(stream: Stream) -> Self {
        let (reader, writer) = tokio::io::split(stream);
        Self { sender: Sender(writer), receiver: Receiver(reader) }
    }
}

pub struct Sender<W = WriteHalf<Stream>>(W);

impl<W: AsyncWrite + Unpin> Sender<W> {
    pub async fn send(&mut self, message: &impl Serialize, blob: &[u8]) -> io::Result<()> {
        self.0.write_all(&encode(message, blob.len())?).await?;
        self.0.write_all(blob).await?;
        self.0.flush().await
    }
}

pub struct Receiver<R = ReadHalf<Stream>>(R);

impl<R: AsyncRead + Unpin> Receiver<R> {
    /// Not safe to cancel: part of a message would be lost.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<(T, Vec<u8>)> {
        let mut header = [0; 8];
        self.0.read_exact(&mut header).await?;
        let (json, blob) = lengths(header)?;
        let message = serde_json::from_slice(&self.read(json).await?)?;
        Ok((message, self.read(blob).await?))
    }

    /// Memory follows what really arrives, not what the header claims.
    async fn read(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        // Not `read_to_end`: on a `Stream` it would zero all of its spare room before every read.
        while bytes.len() < length {
            let start = bytes.len();
            bytes.resize(length.min(start + (1 << 20)), 0);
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
    let limits =
        format!("{} MB of text and {} MB of data", MAX_JSON_BYTES >> 20, MAX_BLOB_BYTES >> 20);
    Err(io::Error::new(
        io::ErrorKind::InvalidData,
        format!("a message is over the limit of {limits}"),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Event, Outcome};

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
        let mut whole = Sender(Vec::new());
        whole.send(&Event::Answer(Outcome::default()), b"blob").await.unwrap();
        assert_eq!(receive(&whole.0).await.unwrap().1, b"blob");

        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut bytes = whole.0.clone();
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
