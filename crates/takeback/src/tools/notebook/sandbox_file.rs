//! A notebook in a workspace that is not on the host, as in a Kubernetes pod.

use std::io::Cursor;
use std::path::Path;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use takeback_notebook::{Error, MAX_NOTEBOOK_BYTES, Result, Stamp, Store};
use takeback_session::{Reason, Session};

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

    fn failed(&self, action: &'static str, error: &takeback_session::Error) -> Error {
        let cause = std::io::Error::other(error.to_string().trim_end_matches('.'));
        Error::Io { action, path: self.shown.clone(), cause }
    }
}

impl Store for SandboxFile {
    fn path(&self) -> &str {
        &self.shown
    }

    fn stamp(&self) -> BoxFuture<'_, Result<Option<Stamp>>> {
        let stamp = |found: takeback_session::Result<_>| match found {
            Ok(info) => Ok(Some(Stamp(format!("{info:?}")))),
            Err(error) if error.reason() == Some(Reason::FileNotFound) => Ok(None),
            Err(error) => Err(self.failed("open", &error)),
        };
        self.session.file_info(&self.relative).map(stamp).boxed()
    }

    fn read(&self) -> BoxFuture<'_, Result<Vec<u8>>> {
        async {
            let download = self
                .session
                .download(&self.relative, 0, None)
                .await
                .map_err(|error| self.failed("read", &error))?;
            if download.info.size > MAX_NOTEBOOK_BYTES {
                return Err(Error::TooLarge { path: self.shown.clone(), size: download.info.size });
            }
            download.into_bytes().await.map_err(|error| self.failed("read", &error))
        }
        .boxed()
    }

    fn replace(
        &self,
        chunks: Vec<Bytes>,
        expected: Option<Stamp>,
    ) -> BoxFuture<'_, Result<Option<Stamp>>> {
        async move {
            if self.stamp().await? != expected {
                return Ok(None);
            }
            let upload = self.session.upload(&self.relative, Cursor::new(chunks.concat()));
            upload.await.map_err(|error| self.failed("save", &error))?;
            self.stamp().await
        }
        .boxed()
    }
}
