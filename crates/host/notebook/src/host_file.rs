//! A notebook file on the host, perhaps in a folder that sandboxed code can write.
//!
//! Such code can swap any part of the path for a symbolic link at any moment. So links are resolved
//! once, outside those folders only, and every later access walks the path without following any.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata, TryLockError};
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use async_trait::async_trait;
use bytes::Bytes;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use crate::cell::new_id;
use crate::{Error, MAX_NOTEBOOK_BYTES, Result, Stamp, Store};

/// The file history knows a save from a cell's write by this.
const DRAFT_PREFIX: &str = ".takeback-save-";

/// After this, a lock's holder is taken to be stopped. Its own save will notice ours.
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// Stands in for the lock among this process's sessions, on a file system that has no locks.
static REPLACING: Mutex<()> = Mutex::new(());

#[derive(Clone)]
pub struct HostFile {
    path: Arc<Path>,
    shown: Arc<str>,
}

impl HostFile {
    /// Resolves `path`, which need not exist, refusing links that lie in an `untrusted` folder.
    pub fn new(path: &Path, untrusted: &[PathBuf]) -> Result<Self> {
        let failed = |cause| Error::Io { action: "open", path: path.display().to_string(), cause };
        let untrusted: Vec<_> =
            untrusted.iter().filter_map(|folder| folder.canonicalize().ok()).collect();
        let mut rest = std::path::absolute(path).map_err(failed)?;
        'link: for _ in 0..40 {
            let mut resolved = PathBuf::from("/");
            let mut components = rest.components();
            while let Some(component) = components.next() {
                match component {
                    Component::ParentDir => drop(resolved.pop()),
                    Component::Normal(name) => {
                        let next = resolved.join(name);
                        if let Ok(target) = next.read_link() {
                            if untrusted.iter().any(|folder| resolved.starts_with(folder)) {
                                return Err(Error::Symlink(next.display().to_string()));
                            }
                            rest = resolved.join(target).join(components.as_path());
                            continue 'link;
                        }
                        resolved = next;
                    }
                    _ => {}
                }
            }
            if resolved.file_name().is_none() {
                return Err(failed(Errno::ISDIR.into()));
            }
            let shown = resolved.display().to_string().into();
            return Ok(Self { shown, path: resolved.into() });
        }
        Err(failed(Errno::LOOP.into()))
    }

    /// The path with no links in it.
    pub fn resolved(&self) -> &Path {
        &self.path
    }

    fn name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }

    fn failed(&self, action: &'static str, cause: impl Into<io::Error>) -> Error {
        Error::Io { action, path: self.shown.to_string(), cause: cause.into() }
    }

    /// The file's folder, or nothing if it is missing and is not to be created.
    fn folder(&self, create: bool) -> Result<Option<OwnedFd>> {
        #[cfg(target_os = "linux")]
        let flags = OFlags::PATH | OFlags::DIRECTORY;
        #[cfg(not(target_os = "linux"))]
        let flags = OFlags::DIRECTORY;
        let root = rustix::fs::open("/", flags | OFlags::CLOEXEC, Mode::empty());
        let mut folder = root.map_err(|cause| self.failed("open", cause))?;
        for name in self.path.parent().into_iter().flatten().skip(1) {
            let mut next = self.open_in(&folder, name, flags)?;
            if next.is_none() && create {
                match rustix::fs::mkdirat(&folder, name, Mode::from_raw_mode(0o777)) {
                    Ok(()) | Err(Errno::EXIST) => next = self.open_in(&folder, name, flags)?,
                    Err(cause) => return Err(self.failed("make a folder for", cause)),
                }
            }
            let Some(next) = next else { return Ok(None) };
            folder = next;
        }
        Ok(Some(folder))
    }

    fn open_in(&self, folder: &OwnedFd, name: &OsStr, flags: OFlags) -> Result<Option<OwnedFd>> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        match rustix::fs::openat(folder, name, flags, Mode::empty()) {
            Ok(opened) => Ok(Some(opened)),
            Err(Errno::NOENT) => Ok(None),
            Err(cause) => Err(match rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(status) if FileType::from_raw_mode(status.st_mode).is_symlink() => {
                    Error::Symlink(name.display().to_string())
                }
                _ => self.failed("open", cause),
            }),
        }
    }

    fn file_in(&self, folder: &OwnedFd, name: &OsStr) -> Result<Option<(File, Metadata)>> {
        // Without NONBLOCK, a named pipe in the file's place would hang us.
        let Some(file) = self.open_in(folder, name, OFlags::NONBLOCK)?.map(File::from) else {
            return Ok(None);
        };
        let metadata = file.metadata().map_err(|cause| self.failed("open", cause))?;
        if !metadata.is_file() {
            return Err(self.failed("open", io::Error::other("it is not a regular file")));
        }
        Ok(Some((file, metadata)))
    }

    fn file(&self) -> Result<Option<(File, Metadata)>> {
        self.folder(false)?.map_or(Ok(None), |folder| self.file_in(&folder, self.name()))
    }

    fn read_now(&self) -> Result<Vec<u8>> {
        let (file, metadata) = self.file()?.ok_or_else(|| self.failed("read", Errno::NOENT))?;
        if metadata.len() > MAX_NOTEBOOK_BYTES {
            return Err(Error::TooLarge { path: self.shown.to_string(), size: metadata.len() });
        }
        self.remove_abandoned_drafts();
        let mut bytes = Vec::with_capacity(metadata.len() as usize);
        file.take(MAX_NOTEBOOK_BYTES)
            .read_to_end(&mut bytes)
            .map_err(|cause| self.failed("read", cause))?;
        Ok(bytes)
    }

    fn replace_now(&self, chunks: &[Bytes], expected: Option<&Stamp>) -> Result<Option<Stamp>> {
        let failed = |cause: io::Error| self.failed("save", cause);
        let folder = self.folder(true)?.ok_or_else(|| failed(Errno::NOENT.into()))?;
        let old = self.file_in(&folder, self.name())?;
        if old.as_ref().is_some_and(|(_, metadata)| metadata.permissions().readonly()) {
            return Err(failed(io::Error::other("the file is read-only")));
        }
        let draft = Draft::create(&folder).map_err(failed)?;
        let written =
            draft.fill(chunks, old.as_ref().map(|(_, metadata)| metadata)).map_err(failed)?;

        let _replacing = takeback_shared::lock(&REPLACING);
        let found =
            self.file_in(&folder, self.name())?.map(|(_, metadata)| stamp(&metadata, &metadata));
        if found.as_ref() != expected {
            return Ok(None);
        }
        // A file that does not exist yet cannot be locked.
        let flags = if found.is_none() { RenameFlags::NOREPLACE } else { RenameFlags::empty() };
        match rustix::fs::renameat_with(&folder, &draft.name, &folder, self.name(), flags) {
            Ok(()) => {}
            Err(Errno::EXIST) => return Ok(None),
            // Not every file system knows the flag.
            Err(_) => rustix::fs::renameat(&folder, &draft.name, &folder, self.name())
                .map_err(|cause| failed(cause.into()))?,
        }
        Ok(Some(stamp(&written, &draft.file.metadata().map_err(failed)?)))
    }

    /// A draft that nobody has locked was left by a process that was killed while it saved.
    fn remove_abandoned_drafts(&self) -> Option<()> {
        let folder = self.folder(false).ok()??;
        let listing = self.open_in(&folder, ".".as_ref(), OFlags::DIRECTORY).ok()??;
        for entry in rustix::fs::Dir::new(listing).ok()?.map_while(Result::ok) {
            if let Ok(name) = entry.file_name().to_str()
                && name.starts_with(DRAFT_PREFIX)
                && let Ok(Some((file, metadata))) = self.file_in(&folder, name.as_ref())
                && metadata.len() > 0
                && file.try_lock().is_ok()
            {
                let _ = rustix::fs::unlinkat(&folder, name, AtFlags::empty());
            }
        }
        Some(())
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let file = self.clone();
        let joined = tokio::task::spawn_blocking(move || work(&file)).await;
        joined.map_err(|cause| self.failed("use", cause))?
    }
}

#[async_trait]
impl Store for HostFile {
    fn path(&self) -> &str {
        &self.shown
    }

    async fn stamp(&self) -> Result<Option<Stamp>> {
        Ok(self.file()?.map(|(_, metadata)| stamp(&metadata, &metadata)))
    }

    async fn read(&self) -> Result<Vec<u8>> {
        self.blocking(Self::read_now).await
    }

    async fn lock(&self) -> Result<Option<File>> {
        let deadline = Instant::now() + LOCK_TIMEOUT;
        while let Some((file, locked)) = self.file()?.filter(|_| Instant::now() < deadline) {
            match file.try_lock() {
                // The last holder may have put a new file in this one's place.
                Ok(()) if self.file()?.is_some_and(|(_, now)| now.ino() == locked.ino()) => {
                    return Ok(Some(file));
                }
                Err(TryLockError::Error(_)) => break,
                _ => tokio::time::sleep(Duration::from_millis(2)).await,
            }
        }
        Ok(None)
    }

    async fn replace(&self, chunks: Vec<Bytes>, expected: Option<Stamp>) -> Result<Option<Stamp>> {
        self.blocking(move |file| file.replace_now(&chunks, expected.as_ref())).await
    }
}

/// The next version of the file, under a name of its own until it is complete.
struct Draft<'a> {
    folder: &'a OwnedFd,
    name: OsString,
    file: File,
}

impl<'a> Draft<'a> {
    fn create(folder: &'a OwnedFd) -> io::Result<Self> {
        let name = OsString::from(format!("{DRAFT_PREFIX}{}", new_id()));
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file =
            File::from(rustix::fs::openat(folder, &name, flags, Mode::from_raw_mode(0o666))?);
        // Where the file system has no locks, no draft is ever taken for abandoned.
        let _ = file.try_lock();
        Ok(Self { folder, name, file })
    }

    fn fill(&self, chunks: &[Bytes], like: Option<&Metadata>) -> io::Result<Metadata> {
        if let Some(like) = like {
            // Only root may give a file away, and only root needs to.
            let _ = fchown(&self.file, Some(like.uid()), Some(like.gid()));
            self.file.set_permissions(PermissionsExt::from_mode(like.mode() & 0o777))?;
        }
        let mut writer = BufWriter::with_capacity(1 << 16, &self.file);
        chunks.iter().try_for_each(|chunk| writer.write_all(chunk))?;
        writer.flush()?;
        // File times tick coarsely. With an exact one, a write within the same tick still shows.
        let _ = self.file.set_modified(SystemTime::now());
        self.file.sync_data()?;
        self.file.metadata()
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        let _ = rustix::fs::unlinkat(self.folder, &self.name, AtFlags::empty());
    }
}

/// A rename moves the change time, so that alone may come from a later look at the file.
fn stamp(content: &Metadata, inode: &Metadata) -> Stamp {
    let times = (content.mtime(), content.mtime_nsec(), inode.ctime(), inode.ctime_nsec());
    Stamp(format!("{} {} {times:?}", content.ino(), content.len()))
}
