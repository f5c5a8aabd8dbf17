//! Finds the files that processes hold open for writing.
//!
//! A write through a mapping raises no inotify event, so these are checked after every cell.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::root::Root;
use crate::stamp::{Inode, Stamp};

/// May include files outside `root`.
pub(crate) fn held_for_writing(root: &Root, processes: &[i32]) -> HashSet<Inode> {
    let mut held = mapped_for_writing(root, processes);
    for process in processes {
        for entry in fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten() {
            // The link's own mode shows how the descriptor was opened.
            if entry.metadata().is_ok_and(|link| link.mode() & 0o200 != 0) {
                held.extend(rustix::fs::stat(entry.path()).map(|stat| Stamp::from(stat).inode));
            }
        }
    }
    held
}

pub(crate) fn mapped_for_writing(root: &Root, processes: &[i32]) -> HashSet<Inode> {
    let mut held = HashSet::new();
    for process in processes {
        let maps = fs::read(format!("/proc/{process}/maps")).unwrap_or_default();
        for (inode, path) in maps.split(|&byte| byte == b'\n').filter_map(shared_mapping) {
            // The path is no use once it is unlinked; the numbers are none on Btrfs and overlays.
            held.insert(inode);
            let named = path.strip_prefix(&root.path).ok().and_then(|path| root.stamp(path).ok());
            held.extend(named.map(|stamp| stamp.inode));
        }
    }
    held
}

/// Reads a line such as `7f00-7f10 rw-s 00000000 fe:00 1234    /app/data.bin`. The `procfs` crate
/// would give up on the whole file at one path that is not UTF-8.
fn shared_mapping(line: &[u8]) -> Option<(Inode, &Path)> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let [_, b'w', _, b's'] = fields.nth(1)? else { return None };
    let (major, minor) = str::from_utf8(fields.nth(1)?).ok()?.split_once(':')?;
    let [major, minor] = [major, minor].map(|number| u32::from_str_radix(number, 16).ok());
    let number = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
    let path = Path::new(OsStr::from_bytes(fields.next()?.trim_ascii_start()));
    Some(((rustix::fs::makedev(major?, minor?), number), path))
}
