//! How a history is set up.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use takeback_shared::set_aside::Originals;

/// Keeps copies where no cell can change them, and returns their folder once they are on the disk.
pub type SetAside = Arc<dyn Fn(Originals) -> io::Result<PathBuf> + Send + Sync>;

pub struct Options {
    /// The most bytes of file contents to keep.
    pub budget: u64,
    /// The most inotify watches to use. Folders beyond that are listed after every cell.
    pub watches: usize,
    /// Lists the processes that may have files open or mapped.
    pub processes: Box<dyn Fn() -> Vec<i32> + Send>,
    pub set_aside: SetAside,
}

impl Options {
    /// Takes at most half of the user's inotify watches.
    pub fn new(
        budget: u64,
        set_aside: SetAside,
        processes: impl Fn() -> Vec<i32> + Send + 'static,
    ) -> Self {
        let allowed = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches");
        let allowed = allowed.ok().and_then(|text| text.trim().parse::<usize>().ok());
        Self {
            budget,
            watches: allowed.map_or(usize::MAX, |allowed| allowed / 2),
            processes: Box::new(processes),
            set_aside,
        }
    }
}
