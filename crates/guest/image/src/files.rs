//! Files that an image must hold itself: deleted ones, those in memory, and temporary ones.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{MemfdFlags, SeekFrom, Timespec, Timestamps};
use takeback_wire::ImageError;
use takeback_wire::saved::MAX_PIECE_BYTES;

use crate::Result;
use crate::format::{FileKind, KeptFile, Name};
use crate::pieces::{self, Source, Writer};
use crate::surroundings::Folders;

impl KeptFile {
    /// An empty one, for a path as `/proc` shows it.
    pub(crate) fn new(shown: &Path, kind: FileKind) -> Self {
        let path = Name::of(without_mark(shown).unwrap_or(shown));
        Self { path, kind, size: 0, mode: 0o600, modified: (0, 0), contents: Vec::new() }
    }

    pub(crate) fn read(&mut self, file: &File, writer: &mut Writer) -> Result<()> {
        const SIZE: u64 = MAX_PIECE_BYTES as u64;
        let found = file.metadata()?;
        (self.size, self.mode) = (found.len(), found.mode() & 0o777);
        self.modified = (found.mtime(), found.mtime_nsec());
        let mut start = 0;
        while start < self.size {
            start = match rustix::fs::seek(file, SeekFrom::Data(start)) {
                Ok(data) if data < self.size => data / SIZE * SIZE,
                Ok(_) | Err(rustix::io::Errno::NXIO) => break,
                Err(_) => start,
            };
            let bytes = read_padded(file, start, SIZE.min(self.size - start))?;
            if !pieces::is_zeros(&bytes) {
                self.contents.push(writer.put(start, bytes)?);
            }
            start += SIZE;
        }
        Ok(())
    }

    /// Makes it again. A temporary file goes to `path`, unless one is there: it is then None.
    pub(crate) fn write(
        &self,
        path: &Path,
        folders: &Folders,
        source: Source,
    ) -> Result<Option<File>> {
        let failed = |error: io::Error| ImageError::File {
            path: path.display().to_string(),
            error: error.to_string(),
        };
        let file = match self.kind {
            FileKind::Memory => Some(in_memory(path)),
            FileKind::Deleted => Some(tempfile::tempfile_in(&folders.temporary)),
            FileKind::Temporary if !folders.is_temporary(path) => None,
            FileKind::Temporary => {
                let _ = path.parent().map(fs::create_dir_all);
                let created = File::create_new(path);
                Some(created).filter(|it| {
                    !it.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists)
                })
            }
        };
        let file = file.transpose().map_err(failed)?;
        let written = self.contents.iter().try_for_each(|extent| {
            let bytes = pieces::take(source, extent)?;
            file.iter().try_for_each(|file| file.write_all_at(&bytes, extent.0)).map_err(failed)
        });
        let Some(file) = file else { return written.map(|()| None) };
        let finished = written.and_then(|()| self.set_attributes(&file).map_err(failed));
        if finished.is_err() && self.kind == FileKind::Temporary {
            // The next try would take it for the whole file.
            let _ = fs::remove_file(path);
        }
        finished.map(|()| Some(file))
    }

    fn set_attributes(&self, file: &File) -> io::Result<()> {
        file.set_len(self.size)?;
        file.set_permissions(Permissions::from_mode(self.mode & 0o777))?;
        let time = Timespec { tv_sec: self.modified.0, tv_nsec: self.modified.1 };
        Ok(rustix::fs::futimens(file, &Timestamps { last_access: time, last_modification: time })?)
    }
}

impl FileKind {
    /// Of a file that has no name, by the path that `/proc` shows.
    pub(crate) fn of_unnamed(shown: &Path, folders: &Folders) -> Self {
        let starts = ["/memfd:", "/dev/zero", "/SYSV", "["].map(str::as_bytes);
        let is_memory = starts.iter().any(|start| shown.as_os_str().as_bytes().starts_with(start));
        if is_memory || shown.starts_with(&folders.shared_memory) {
            Self::Memory
        } else {
            Self::Deleted
        }
    }
}

/// An empty file that `/proc` shows by this path, so that reports go on naming it.
pub(crate) fn in_memory(path: &Path) -> io::Result<File> {
    const MAX_NAME_BYTES: usize = 249;
    let name = path.as_os_str().as_bytes();
    let name = name.strip_prefix(b"/memfd:").unwrap_or(name);
    let name = match name.len().checked_sub(MAX_NAME_BYTES) {
        Some(excess @ 1..) => [b"/", &name[excess + 1..]].concat(),
        _ => name.to_vec(),
    };
    Ok(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?.into())
}

/// The path that a deleted file had.
pub(crate) fn without_mark(shown: &Path) -> Option<&Path> {
    let path = shown.as_os_str().as_bytes().strip_suffix(b" (deleted)")?;
    Some(OsStr::from_bytes(path).as_ref())
}

/// Past the end of the file it gives zeros, as a mapping's last page does.
pub(crate) fn read_padded(file: &File, start: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    match file.read_exact_at(&mut bytes, start) {
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
        _ => Ok(bytes),
    }
}

/// A cell may have put a pipe in its place, which must not keep us waiting.
pub(crate) fn open_plain(path: &Path) -> io::Result<File> {
    use rustix::fs::{Mode, OFlags};
    let file =
        File::from(rustix::fs::open(path, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::ErrorKind::InvalidInput.into()) }
}
