//! Why the store could not do something. Each message is a clause, for the caller to build on.

use std::io;
use std::path::{Path, PathBuf};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a name must be 1 to {longest} bytes long, on one line")]
    BadName { longest: usize },
    #[error("there is no such save")]
    NotFound,
    #[error("it is damaged: {0}")]
    Damaged(String),
    #[error(
        "it has version {0} of the format, which a later release of takeback wrote; use that release"
    )]
    LaterVersion(u32),
    #[error("the sandbox {0}")]
    Guest(&'static str),
    #[error("it is larger than all of --saved-sessions")]
    OverBudget,
    #[error("under 2 GB of the disk that holds '{}' is free", .0.display())]
    LowOnDisk(PathBuf),
    #[error(
        "the disk that holds '{}' is full; make room, or delete a save with `takeback sessions delete`",
        .0.display()
    )]
    DiskFull(PathBuf),
    #[error("'{}' belongs to another user; give --session-store a folder of your own", .0.display())]
    NotOurs(PathBuf),
    #[error("cannot use '{}': {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
}

pub(crate) trait At<T> {
    /// Adds the path that the operation was on.
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Error::DiskFull(path.to_owned())
            }
            _ => Error::Io { path: path.to_owned(), cause },
        })
    }
}
