//! A notebook in a workspace that is not on the host, as in a Kubernetes pod.

use std::io::Cursor;
use std::path::Path;

use async_trait::async_trait;
use bytes::Bytes;
use takeback_notebook::{Error, MAX_NOTEBOOK_BYTES, Result, Stamp, Store};
use takeback_session::{Reason, Session};
use takeback_wire::{FileInfo, Overwrite};

pub(super) struct SandboxFile {
    session: Session,
    relative: String,
    shown: String,
}

impl SandboxFile {
    pub(super) fn new(session: Session, relative: &Path) -> Self {
        let relative = relative.display().to_string();
        Self { session, shown: format!("/app/{relative}"), relative }
    }

    async fn info(&self) -> Result<Option<FileInfo>> {
        match self.session.file_info(&self.relative).await {
            Err(error) if error.reason() == Some(Reason::FileNotFound) => Ok(None),
            found => found.map(Some).map_err(|error| self.failed("open", &error)),
        }
    }

    fn failed(&self, action: &'static str, error: &takeback_session::Error) -> Error {
        let cause = std::io::Error::other(error.to_string().trim_end_matches('.'));
        Error::Io { action, path: self.shown.clone(), cause }
    }
}

#[async_trait]
impl Store for SandboxFile {
    fn path(&self) -> &str {
        &self.shown
    }

    async fn stamp(&self) -> Result<Option<Stamp>> {
        Ok(self.info().await?.map(stamp))
    }

    async fn read(&self) -> Result<Vec<u8>> {
        let failed = |error: takeback_session::Error| self.failed("read", &error);
        let download = self.session.download(&self.relative, 0, None).await.map_err(failed)?;
        if download.info.size > MAX_NOTEBOOK_BYTES {
            return Err(Error::TooLarge { path: self.shown.clone(), size: download.info.size });
        }
        download.into_bytes().await.map_err(failed)
    }

    async fn replace(&self, chunks: Vec<Bytes>, expected: Option<Stamp>) -> Result<Option<Stamp>> {
        let found = self.info().await?;
        if found.map(stamp) != expected {
            return Ok(None);
        }
        let (bytes, overwrite) = (Cursor::new(chunks.concat()), Overwrite::IfUnchanged(found));
        match self.session.write_file(&self.relative, bytes, overwrite).await {
            Ok(saved) => Ok(Some(stamp(saved.info))),
            Err(error) if error.reason() == Some(Reason::FileChanged) => Ok(None),
            Err(error) => Err(self.failed("save", &error)),
        }
    }
}

fn stamp(info: FileInfo) -> Stamp {
    Stamp(format!("{info:?}"))
}
