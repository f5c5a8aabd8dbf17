//! Our files, when they lie in a folder that cells can write to.
//!
//! The sandbox protects such a file by mounting over it. That does not work on a symlink, and it
//! does not carry over to a new file that takes the old one's name.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

/// Whether the path lies in one of the resolved folders. It is an error if the way to it leads
/// through a symlink in one.
pub(crate) fn is_exposed(path: &Path, folders: &[PathBuf]) -> io::Result<bool> {
    walk(&std::path::absolute(path)?, folders, MAX_LINKS)
}

/// Whether the path no longer leads to the open file.
#[cfg(unix)]
pub(crate) fn is_replaced(file: &File, path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let identity = |metadata: std::fs::Metadata| (metadata.dev(), metadata.ino());
    path.metadata().map(identity).ok() != file.metadata().map(identity).ok()
}

#[cfg(not(unix))]
pub(crate) fn is_replaced(_: &File, path: &Path) -> bool {
    !path.exists()
}

const MAX_LINKS: u8 = 8;

fn walk(path: &Path, folders: &[PathBuf], links_left: u8) -> io::Result<bool> {
    let is_inside = |path: &Path| {
        let existing = path.ancestors().find_map(|outer| outer.canonicalize().ok());
        existing.is_some_and(|path| folders.iter().any(|folder| path.starts_with(folder)))
    };
    for (link, parent) in path.ancestors().zip(path.ancestors().skip(1)) {
        let Ok(target) = link.read_link() else { continue };
        if is_inside(parent) || links_left == 0 {
            let link = link.display();
            return Err(io::Error::other(format!("a cell could replace the symlink {link}")));
        }
        walk(&parent.join(target), folders, links_left - 1)?;
    }
    Ok(is_inside(path))
}
