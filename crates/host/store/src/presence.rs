//! Which servers are stopping, and so about to write saves that are worth waiting for.
//!
//! A server holds one lock while it runs and another while it serves. The second may be held by the
//! process that its client started. Killing that process then shows at once that the server is
//! stopping, however long the server itself takes to notice.

use std::fs::File;
use std::path::{Path, PathBuf};

use crate::disk::{self, Held};
use crate::error::{At, Result};

const RUNNING: &str = "running";
const SERVING: &str = "serving";

/// The servers that share a store, each known by an id of its own choice.
#[derive(Clone)]
pub struct Servers {
    pub(crate) folder: PathBuf,
}

pub struct Serving {
    _held: Held,
}

pub struct Running {
    _held: Held,
}

impl Servers {
    pub fn serving(&self, id: &str) -> Result<Serving> {
        Ok(Serving { _held: self.hold(id, SERVING)? })
    }

    /// Comes after [`Self::serving`].
    pub fn running(&self, id: &str) -> Result<Running> {
        Ok(Running { _held: self.hold(id, RUNNING)? })
    }

    /// Has the same effect as dropping its [`Serving`], whichever process holds that.
    pub fn stop_serving(&self, id: &str) {
        let _ = disk::remove(&self.path(id, SERVING));
    }

    /// Returns once the holder of its [`Serving`] has let go or ended.
    pub fn wait_while_serving(&self, id: &str) {
        let _ = File::open(self.path(id, SERVING)).and_then(|file| file.lock_shared());
    }

    pub fn is_stopping(&self, id: &str) -> bool {
        !is_held(&self.path(id, SERVING)) && is_held(&self.path(id, RUNNING))
    }

    pub fn stopping(&self) -> Vec<String> {
        let files = disk::files_in(&self.folder, RUNNING).unwrap_or_default();
        let ids = files.iter().filter_map(|path| path.file_stem()?.to_str());
        ids.filter(|id| self.is_stopping(id)).map(str::to_owned).collect()
    }

    /// Removes what killed servers have left.
    pub(crate) fn sweep(&self) {
        for path in disk::entries(&self.folder).unwrap_or_default() {
            // Shared, or others would take this for the server's own lock.
            if let Ok(file) = File::open(&path)
                && file.try_lock_shared().is_ok()
            {
                let _ = disk::remove(&path);
            }
        }
    }

    fn hold(&self, id: &str, role: &str) -> Result<Held> {
        disk::make_folder(&self.folder).at(&self.folder)?;
        Held::take(&self.path(id, role)).at(&self.folder)
    }

    fn path(&self, id: &str, role: &str) -> PathBuf {
        self.folder.join(format!("{id}.{role}"))
    }
}

fn is_held(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| disk::was_granted(file.try_lock_shared()).ok() == Some(false))
}
