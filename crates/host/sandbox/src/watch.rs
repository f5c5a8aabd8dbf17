//! Notices when a protected file is replaced.
//!
//! When the host renames another file over one that is covered, as editors do, Linux takes the
//! cover away in every sandbox.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use tokio::task::JoinHandle;

use crate::protect::Cover;

const INTERVAL: Duration = Duration::from_millis(20);

/// Covers, and the files that they named before they were mounted.
pub(crate) struct Watched(Vec<(Cover, Option<Identity>)>);

/// Ends the watch when dropped.
pub(crate) struct Watch(Option<JoinHandle<()>>);

/// An inode's number, which is soon reused, and its time of birth.
type Identity = (u64, Option<SystemTime>);

impl Watched {
    pub(crate) fn new(covers: &[Cover]) -> Self {
        // Only root changes the system's own folders, which would give every sandbox a watch.
        let covers = covers.iter().filter(|cover| !cover.guest.starts_with("/usr"));
        Self(covers.map(|cover| (cover.clone(), identity(&cover.host))).collect())
    }

    /// Calls `react` with the covers that are lost, each time some are.
    pub(crate) fn start<F: Future<Output = anyhow::Result<()>> + Send>(
        mut self,
        mut react: impl FnMut(Vec<Cover>) -> F + Send + 'static,
    ) -> Watch {
        if self.0.is_empty() {
            return Watch(None);
        }
        Watch(Some(tokio::spawn(async move {
            loop {
                tokio::time::sleep(INTERVAL).await;
                let lost = self.lost();
                if !lost.is_empty()
                    && let Err(error) = react(lost).await
                {
                    tracing::error!("cannot protect a replaced file: {error:#}");
                }
            }
        })))
    }

    fn lost(&mut self) -> Vec<Cover> {
        let mut lost = Vec::new();
        for (cover, known) in &mut self.0 {
            let present = identity(&cover.host);
            if std::mem::replace(known, present) != present && present.is_some() {
                lost.push(cover.clone());
            }
        }
        lost
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.iter().for_each(JoinHandle::abort);
    }
}

fn identity(path: &Path) -> Option<Identity> {
    path.symlink_metadata().ok().map(|file| (file.ino(), file.created().ok()))
}
