//! A policy file that is read again when it changes.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::read::read_file;
use crate::{LoadError, Policy};

/// Sees each version of the policy as it comes into force.
pub type OnLoad = Box<dyn Fn(&Policy) + Send>;

/// Each use costs one `stat`. Unlike a watcher, that follows renames and swapped symlinks, works on
/// any file system, and is never late.
pub(crate) struct Watched {
    path: PathBuf,
    policy: Arc<Policy>,
    /// What was last read, good or bad, so that each bad edit is logged once.
    content: Option<Vec<u8>>,
    /// Absent while the file is too young for its times to show a further edit.
    trusted: Option<Stamp>,
    /// A pipe can be read only once.
    is_file: bool,
    on_load: OnLoad,
}

impl Watched {
    pub(crate) fn load(path: &Path, on_load: OnLoad) -> Result<Self, LoadError> {
        let content = read_file(path)?;
        let policy = Arc::new(parse(path, &content)?);
        let is_file = path.is_file();
        on_load(&policy);
        Ok(Self {
            path: path.into(),
            policy,
            content: Some(content),
            trusted: None,
            is_file,
            on_load,
        })
    }

    pub(crate) fn current(&mut self) -> Arc<Policy> {
        let stamp = Stamp::of(&self.path);
        if self.is_file && (stamp.is_none() || stamp != self.trusted) {
            self.trusted = stamp.filter(Stamp::is_settled);
            if let Err(error) = self.reload() {
                tracing::error!("{error}\nThe last good policy stays in force.");
            }
        }
        self.policy.clone()
    }

    fn reload(&mut self) -> Result<(), LoadError> {
        let content = read_file(&self.path);
        if content.as_ref().ok() == self.content.as_ref() {
            return Ok(());
        }
        self.content = None;
        self.policy = Arc::new(parse(&self.path, self.content.insert(content?))?);
        tracing::info!("Reloaded the policy {}", self.path.display());
        (self.on_load)(&self.policy);
        Ok(())
    }
}

fn parse(path: &Path, content: &[u8]) -> Result<Policy, LoadError> {
    Policy::parse(content).map_err(|problems| LoadError::Invalid(path.into(), problems))
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    size: u64,
    changed: SystemTime,
    inode: u64,
}

impl Stamp {
    /// The coarsest clock among file systems.
    const RESOLUTION: Duration = Duration::from_secs(2);

    fn of(path: &Path) -> Option<Self> {
        let metadata = fs::metadata(path).ok()?;
        // Unlike the modification time, the change time is not carried over by `cp -p`.
        #[cfg(unix)]
        let (changed, inode) = {
            use std::os::unix::fs::MetadataExt;
            let since =
                Duration::new(metadata.ctime().try_into().ok()?, metadata.ctime_nsec() as u32);
            (SystemTime::UNIX_EPOCH + since, metadata.ino())
        };
        #[cfg(not(unix))]
        let (changed, inode) = (metadata.modified().ok()?, 0);
        Some(Self { size: metadata.len(), changed, inode })
    }

    fn is_settled(&self) -> bool {
        self.changed.elapsed().is_ok_and(|age| age > Self::RESOLUTION)
    }
}
