//! A notebook kept in a file that others may change too.

use std::fs::File;

use async_trait::async_trait;
use bytes::Bytes;

use crate::{Change, Error, MAX_NOTEBOOK_BYTES, Notebook, Result};

const MAX_ATTEMPTS: usize = 50;

/// Differs whenever a file's content may differ.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stamp(pub String);

/// Where a notebook's bytes are: on the host, or in a sandbox that the host cannot see into.
#[async_trait]
pub trait Store: Send + Sync {
    /// The path to show.
    fn path(&self) -> &str;

    /// The file's stamp, or nothing if there is no file.
    async fn stamp(&self) -> Result<Option<Stamp>>;

    /// The whole file, which must be refused if it is over [`MAX_NOTEBOOK_BYTES`].
    async fn read(&self) -> Result<Vec<u8>>;

    /// Makes other takeback servers wait to change the file, for as long as the result is held.
    async fn lock(&self) -> Result<Option<File>> {
        Ok(None)
    }

    /// Replaces the file in one step and gives its new stamp. If its stamp is no longer
    /// `expected`, leaves it alone and gives nothing.
    async fn replace(&self, chunks: Vec<Bytes>, expected: Option<Stamp>) -> Result<Option<Stamp>>;
}

/// A notebook that is saved after each change, and read again whenever someone else has saved it.
pub struct NotebookFile {
    store: Box<dyn Store>,
    notebook: Notebook,
    /// The stamp of the file that `notebook` matches. Nothing, while there is no file.
    stamp: Option<Stamp>,
}

impl NotebookFile {
    /// Opens the notebook, or creates it if the file is missing or blank.
    pub async fn open(store: Box<dyn Store>) -> Result<Self> {
        let stamp = store.stamp().await?;
        let bytes = if stamp.is_some() { store.read().await? } else { Vec::new() };
        let mut file = Self { store, notebook: Notebook::default(), stamp };
        if bytes.trim_ascii().is_empty() {
            file.save().await?;
        } else {
            file.notebook = file.parse(bytes).await?;
        }
        Ok(file)
    }

    pub fn path(&self) -> &str {
        self.store.path()
    }

    /// The notebook as the file now has it. If the file was deleted, as it last had it.
    pub async fn current(&mut self) -> Result<&Notebook> {
        // The stamp is taken first, so a write during the read is noticed the next time.
        let stamp = self.store.stamp().await?;
        if stamp.is_some() && stamp != self.stamp {
            self.notebook = self.parse(self.store.read().await?).await?;
        }
        self.stamp = stamp;
        Ok(&self.notebook)
    }

    /// Makes all the changes and saves, or makes none.
    pub async fn apply(&mut self, changes: &[Change]) -> Result<()> {
        self.write(changes, false).await
    }

    /// Writes the file even if nothing has changed.
    pub async fn save(&mut self) -> Result<()> {
        self.write(&[], true).await
    }

    async fn write(&mut self, changes: &[Change], always: bool) -> Result<()> {
        for _ in 0..MAX_ATTEMPTS {
            let _lock = self.store.lock().await?;
            let mut changed = self.current().await?.clone();
            changes.iter().try_for_each(|change| changed.apply(change))?;
            if !always && self.stamp.is_some() && changed.is_same_as(&self.notebook) {
                return Ok(());
            }
            let chunks = changed.to_chunks();
            let size = chunks.iter().map(|chunk| chunk.len() as u64).sum();
            if size > MAX_NOTEBOOK_BYTES {
                return Err(Error::TooLarge { path: self.path().into(), size });
            }
            if let Some(stamp) = self.store.replace(chunks, self.stamp.clone()).await? {
                (self.notebook, self.stamp) = (changed, Some(stamp));
                return Ok(());
            }
        }
        Err(Error::Contended(self.path().into()))
    }

    async fn parse(&self, bytes: Vec<u8>) -> Result<Notebook> {
        let earlier = self.notebook.clone();
        let parsed =
            tokio::task::spawn_blocking(move || Notebook::parse(&bytes, Some(&earlier))).await;
        let parsed = parsed.unwrap_or_else(|error| Err(error.to_string()));
        parsed.map_err(|reason| Error::Damaged { path: self.path().into(), reason })
    }
}
