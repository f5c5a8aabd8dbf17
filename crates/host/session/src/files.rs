//! Files in a session's workspace. They stream, so their size does not matter.

use std::time::Duration;

use takeback_wire::{CHUNK_BYTES, Chunk, FileInfo, Refusal, Request, size};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::timeout_at;

use crate::{Result, Running, Session};

pub struct Download {
    pub info: FileInfo,
    running: Running,
    /// How much more the sandbox may send.
    remaining: u64,
}

impl Session {
    /// Replaces the file only once all of `source` has arrived. Returns the size.
    pub async fn upload(&self, path: &str, mut source: impl AsyncRead + Unpin) -> Result<u64> {
        let request = Request::Upload { path: path.to_owned() };
        let mut running = self.request(&request, Some(Duration::ZERO)).await?;
        let (mut buffer, mut sent) = (vec![0; CHUNK_BYTES], 0);
        loop {
            let read = source.read(&mut buffer).await;
            let length = read.map_err(|error| {
                Refusal::other(format!("The upload broke off, so {path} is as it was: {error}"))
            })?;
            let chunk = if length == 0 { Chunk::End } else { Chunk::More };
            let deadline = running.renew_deadline();
            let sending =
                timeout_at(deadline, running.sender.lock().await.send(&chunk, &buffer[..length]))
                    .await;
            // A supervisor that refuses stops reading, and its answer says why.
            if length == 0 || !matches!(sending, Ok(Ok(()))) {
                return Ok(running.answer().await?.0);
            }
            sent += length as u64;
            (self.report)(&format!("{} sent", size(sent)));
        }
    }

    /// Without a `length`, reads to the end that the file has now.
    pub async fn download(&self, path: &str, offset: u64, length: Option<u64>) -> Result<Download> {
        let request = Request::Download { path: path.to_owned(), offset, length };
        let mut running = self.request(&request, Some(Duration::ZERO)).await?;
        let (info, _): (FileInfo, _) = running.answer().await?;
        let remaining = info.size.saturating_sub(offset).min(length.unwrap_or(u64::MAX));
        Ok(Download { info, running, remaining })
    }

    pub async fn file_info(&self, path: &str) -> Result<FileInfo> {
        Ok(self.download(path, 0, Some(0)).await?.info)
    }

    /// From now on no restore takes this file back, or names it as differing.
    pub async fn exempt_file(&self, path: &str) -> Result<()> {
        let request = Request::Exempt { path: path.to_owned() };
        self.request(&request, Some(Duration::ZERO)).await?.answer().await.map(|((), _)| ())
    }

    pub async fn remove_file(&self, path: &str) -> Result<()> {
        let request = Request::Remove { path: path.to_owned() };
        self.request(&request, Some(Duration::ZERO)).await?.answer().await.map(|((), _)| ())
    }
}

impl Download {
    /// None once all of it has come.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        self.running.renew_deadline();
        match self.running.receive().await? {
            (Chunk::More, bytes) if (1..=self.remaining).contains(&(bytes.len() as u64)) => {
                self.remaining -= bytes.len() as u64;
                Ok(Some(bytes))
            }
            (Chunk::End, _) if self.remaining == 0 => Ok(None),
            (Chunk::Failed(reason), _) => Err(Refusal::other(reason).into()),
            _ => {
                Err(Refusal::other("The sandbox sent a file of another size than it announced.")
                    .into())
            }
        }
    }

    /// Ask for a `length` first, or check `info.size`.
    pub async fn into_bytes(mut self) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        while let Some(bytes) = self.next().await? {
            all.extend(bytes);
        }
        Ok(all)
    }
}
