//! A history of a folder, and restoring it in place, with no privileges or special file system.
//!
//! Tell a [`History`] when each cell begins and ends. It hands out [`Point`]s, and can later take
//! back what one branch has written since a point, leaving everyone else's changes alone.
//!
//! Nothing can intercept a write, so the history holds a copy of every file's current contents
//! (`store`). inotify says where to look (`watch`), `/proc` says which files may be changing
//! through a mapping (`holders`), and `tracker` turns both into a `timeline` of changes. A restore
//! is decided by `plan`, carried out by `restore`, and reversed by `journal` if it is cut short.
//! [`archive`] carries a folder and its history to another sandbox.

#![cfg(target_os = "linux")]

pub mod archive;
mod baseline;
mod history;
mod holders;
mod journal;
mod options;
mod plan;
mod point;
mod report;
mod restore;
mod root;
mod rules;
mod scratch;
mod stamp;
mod state;
mod store;
mod timeline;
mod tracker;
mod watch;

pub use history::History;
pub use options::{Options, SetAside};
pub use point::Point;
pub use report::{Coverage, Difference, Restored, SpaceNeeded};

/// One line of work. It takes back its own changes and no one else's.
pub type Branch = u64;
