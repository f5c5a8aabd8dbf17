//! Files in a session's workspace. They stream, so their size does not matter.

use takeback_wire::{
    CHUNK_BYTES, Chunk, FileInfo, Omitted, OutputPath, Overwrite, Request, Uploaded, size,
};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::exchange::Exchange;
use crate::{Refusal, Result, Session};

pub struct Download {
    pub info: FileInfo,
    exchange: Exchange,
    /// How much more the sandbox may send.
    remaining: u64,
}

impl Session {
    /// Replaces the file only once all of `source` has arrived, and the old one is set aside.
    pub async fn upload(&self, path: &str, source: impl AsyncRead + Unpin) -> Result<Uploaded> {
        self.write_file(path, source, Overwrite::SetAside).await
    }

    pub async fn write_file(
        &self,
        path: &str,
        mut source: impl AsyncRead + Unpin,
        overwrite: Overwrite,
    ) -> Result<Uploaded> {
        let request = Request::Upload { path: path.to_owned(), overwrite };
        let mut exchange = self.request(&request).await?;
        let (mut buffer, mut sent) = (vec![0; CHUNK_BYTES], 0);
        loop {
            let read = source.read(&mut buffer).await;
            let length = read.map_err(|error| {
                Refusal::other(format!("The upload broke off, so {path} is as it was: {error}"))
            })?;
            let chunk = if length == 0 { Chunk::End } else { Chunk::More };
            let sending = exchange.send(&chunk, &buffer[..length]).await;
            // A supervisor that refuses stops reading, and its answer says why.
            if length == 0 || sending.is_err() {
                return exchange.answer().await;
            }
            sent += length as u64;
            (self.report)(&format!("{} sent", size(sent)));
        }
    }

    /// Saves what a reply has no room for, with the sandbox's other long output and within its budget.
    pub async fn save_output(&self, omitted: Omitted, bytes: &[u8]) -> Result<OutputPath> {
        let mut exchange = self.request(&Request::SaveOutput(omitted)).await?;
        // If this fails, the answer says why.
        let _ = exchange.send(&Chunk::End, bytes).await;
        exchange.answer().await
    }

    /// Without a `length`, reads to the end that the file has now.
    pub async fn download(&self, path: &str, offset: u64, length: Option<u64>) -> Result<Download> {
        let request = Request::Download { path: path.to_owned(), offset, length };
        let mut exchange = self.request(&request).await?;
        let info: FileInfo = exchange.answer().await?;
        let remaining = info.size.saturating_sub(offset).min(length.unwrap_or(u64::MAX));
        Ok(Download { info, exchange, remaining })
    }

    pub async fn file_info(&self, path: &str) -> Result<FileInfo> {
        Ok(self.download(path, 0, Some(0)).await?.info)
    }

    /// Up to `limit` paths from the folder `path`, of all that lies under it and is no folder.
    pub async fn list_files(&self, path: &str, limit: usize) -> Result<Vec<String>> {
        let request = Request::List { path: path.to_owned(), limit };
        self.request(&request).await?.answer().await
    }

    /// From now on a restore takes this notebook back only if it is missing or empty.
    pub async fn exempt_file(&self, path: &str) -> Result<()> {
        let request = Request::Exempt { path: path.to_owned() };
        self.request(&request).await?.answer().await
    }

    pub async fn remove_file(&self, path: &str) -> Result<()> {
        let request = Request::Remove { path: path.to_owned() };
        self.request(&request).await?.answer().await
    }
}

impl Download {
    /// None once all of it has come.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        let problem = match self.exchange.receive().await? {
            (Chunk::More, bytes) if (1..=self.remaining).contains(&(bytes.len() as u64)) => {
                self.remaining -= bytes.len() as u64;
                return Ok(Some(bytes));
            }
            (Chunk::End, _) if self.remaining == 0 => return Ok(None),
            (Chunk::Failed(reason), _) => format!("Cannot read the file: {reason}"),
            _ => "The sandbox sent a file of another size than it announced.".to_owned(),
        };
        Err(Refusal::other(problem).into())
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
