//! Which paths get special treatment.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// takeback's own folder, at the top of the workspace.
pub(crate) const OWN_FOLDER: &str = ".takeback";

/// A folder that holds one of these is a Python environment.
pub(crate) const ENVIRONMENT_MARKERS: [&str; 2] = ["pyvenv.cfg", "conda-meta"];

/// Deeper folders have no history. A scan holds one descriptor and stack frame for each level.
const MAX_DEPTH: usize = 100;

/// Paths that the history never looks at: takeback's own, and what Jupyter writes while cells run.
pub(crate) fn is_invisible(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    path == Path::new(OWN_FOLDER) || is_temporary(path) || name.starts_with(b".jupyter_ystore.db")
}

/// Whether takeback is writing this file, and will rename or remove it.
pub(crate) fn is_temporary(path: &Path) -> bool {
    path.file_name().unwrap_or_default().as_bytes().starts_with(b".takeback-")
}

/// Whether this is the name under which the notebook tools write a notebook, before they rename it.
pub(crate) fn is_notebook_draft(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b".takeback-save-")
}

/// Folders whose existence is recorded, and whose contents are not.
pub(crate) fn is_opaque(folder: &Path) -> bool {
    let name = folder.file_name().and_then(OsStr::to_str);
    matches!(name, Some("site-packages" | "dist-packages" | "node_modules" | ".ipynb_checkpoints"))
        || folder.components().count() > MAX_DEPTH
}

/// Paths that are restored like any other, but are not worth a mention.
pub(crate) fn is_cache(path: &Path) -> bool {
    path.iter().any(|part| part == "__pycache__")
}

/// The database that `path` is a SQLite or DuckDB journal of, or else `path` itself.
pub(crate) fn database_of(path: &Path) -> &Path {
    let bytes = path.as_os_str().as_bytes();
    ["-wal", "-shm", "-journal", ".wal"]
        .iter()
        .find_map(|suffix| bytes.strip_suffix(suffix.as_bytes()))
        .filter(|stem| !stem.is_empty() && !stem.ends_with(b"/"))
        .map_or(path, |stem| Path::new(OsStr::from_bytes(stem)))
}
