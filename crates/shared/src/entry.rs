//! An entry of the data folder, which the host makes and a sandbox's keeper may remove.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// Removes an entry and its lock file, even if a cell has taken away its permissions.
pub fn remove_entry(path: &Path) -> io::Result<()> {
    remove_tree(path)?;
    fs::remove_file(lock_path(path))
}

pub fn remove_tree(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let mut folders = vec![path.to_owned()];
            while let Some(folder) = folders.pop() {
                fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
                let entries = fs::read_dir(&folder)?.flatten();
                let inner = entries.filter(|entry| entry.file_type().is_ok_and(|t| t.is_dir()));
                folders.extend(inner.map(|entry| entry.path()));
            }
            fs::remove_dir_all(path)
        }
        result => result,
    }
}

pub fn lock_path(path: &Path) -> PathBuf {
    path.with_added_extension("lock")
}
