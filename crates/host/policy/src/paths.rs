//! The files of a gate: how they are made, named and kept from cells.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};

/// One name for a file, however it was given. A pipe keeps the name that it came by.
pub(crate) fn full_path(path: &Path) -> String {
    let full = path.canonicalize().or_else(|_| std::path::absolute(path));
    full.as_deref().unwrap_or(path).display().to_string()
}

pub(crate) fn create_private_folder(path: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

/// A new file is its owner's alone.
pub(crate) fn open_to_append(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.create(true).append(true).open(path)
}

/// It is an error if the way to the path leads through a symlink in one of the resolved folders.
pub(crate) fn check_symlinks(path: &Path, folders: &[PathBuf]) -> io::Result<()> {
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

fn walk(path: &Path, folders: &[PathBuf], links_left: u8) -> io::Result<()> {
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
    Ok(())
}
