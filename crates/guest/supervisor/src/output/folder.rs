//! The files under `/app/.takeback` that hold images and long output, and their disk budget.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

pub(super) const MAX_FILE_BYTES: usize = 16 << 20;
pub(super) const BUDGET_BYTES: usize = 128 << 20;
/// What the smallest file counts for, which bounds their number too.
const MIN_CHARGE_BYTES: u64 = 64 << 10;

#[derive(Clone)]
pub(super) struct Folder(PathBuf);

/// It is removed when dropped, unless a reply has been given its path.
pub(super) struct OutputFile {
    pub file: tempfile::NamedTempFile,
    pub path: String,
    /// The file's own path goes through this, so a folder swapped for a symlink changes nothing.
    _folder: File,
}

impl Folder {
    pub(super) fn of(workspace: &Path) -> Self {
        Self(workspace.join(".takeback"))
    }

    /// `name` starts with a [`new_name`]. The oldest such files make room for it.
    pub(super) fn create(&self, name: &str) -> io::Result<OutputFile> {
        let _ = fs::create_dir(&self.0);
        let folder = self.open()?;
        let through = PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd()));
        let _ = File::create_new(through.join(".gitignore")).and_then(|mut it| it.write(b"*\n"));
        make_room(&through)?;
        let mut builder = tempfile::Builder::new();
        let file = builder.prefix(name).rand_bytes(0).make_in(&through, |at| File::create_new(at));
        // tempfile's errors name the path through /proc.
        let file = file.map_err(|error| error.kind())?;
        Ok(OutputFile {
            file,
            path: self.0.join(name).display().to_string(),
            _folder: folder.into(),
        })
    }

    /// Opens a file that [`Self::create`] made, to add to its end.
    pub(super) fn reopen(&self, path: &str) -> io::Result<File> {
        let name = path.rsplit('/').next().filter(|name| is_ours(name));
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        // A cell may have put a FIFO in its place.
        let flags = flags | OFlags::NONBLOCK;
        let name = name.ok_or(ErrorKind::NotFound)?;
        Ok(rustix::fs::openat(self.open()?, name, flags, Mode::empty())?.into())
    }

    fn open(&self) -> io::Result<OwnedFd> {
        // Without `DIRECTORY`, a FIFO of this name would block for ever.
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        rustix::fs::open(&self.0, flags, Mode::empty()).map_err(|error| {
            let error = io::Error::from(error);
            match error.kind() {
                ErrorKind::NotADirectory => {
                    io::Error::other(format!("{} is not a folder; remove it", self.0.display()))
                }
                _ => error,
            }
        })
    }
}

/// `stem` is `output` or `image`.
pub(super) fn new_name(stem: &str) -> String {
    format!("{stem}-{:08x}", uuid::Uuid::new_v4().as_fields().0)
}

impl OutputFile {
    pub(super) fn keep(mut self) -> String {
        self.file.disable_cleanup(true);
        self.path
    }
}

/// Looks at the folder each time, since other sandboxes and earlier servers write there too.
fn make_room(folder: &Path) -> io::Result<()> {
    let entries = fs::read_dir(folder)?.flatten();
    let mut files: Vec<_> = entries
        .filter(|entry| entry.file_name().to_str().is_some_and(is_ours))
        .filter_map(|entry| {
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len().max(MIN_CHARGE_BYTES), entry.path()))
        })
        .collect();
    files.sort();
    let mut used = MAX_FILE_BYTES as u64;
    for (_, bytes, path) in files.into_iter().rev() {
        used = used.saturating_add(bytes);
        if used > BUDGET_BYTES as u64 {
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}

fn is_ours(name: &str) -> bool {
    let rest = name.strip_prefix("output-").or(name.strip_prefix("image-"));
    let id = rest.and_then(|rest| rest.split_once('.')).map_or("", |(id, _)| id);
    let (id, number) = id.split_once('-').unwrap_or((id, "1"));
    id.len() == 8
        && id.bytes().all(|digit| digit.is_ascii_hexdigit())
        && number.parse::<u32>().is_ok()
}
