//! Tells the sandbox's processes from the host's.

use std::{fs, io};

use rustix::io::Errno;

use super::call::Answer;

const MAX_ANCESTORS: usize = 4096;

#[derive(Clone, Copy)]
pub(super) struct Processes {
    /// It adopts orphans, so all that cells start descends from it.
    pub supervisor: i32,
}

impl Processes {
    /// Lets a call reach only the cells' own processes. No other exists, as in a namespace.
    pub(super) fn judge(self, number: libc::c_long, [a, b, c]: [i32; 3]) -> io::Result<Answer> {
        let process_or_group = |id: i32| match id {
            ..0 => self.has_group(id.saturating_neg()),
            _ => id == 0 || self.has(id),
        };
        let is_inside = match (number, a) {
            (libc::SYS_kill, _) => process_or_group(a),
            (libc::SYS_fcntl, _) => process_or_group(c),
            // These name a process, a group, or else all that a user runs.
            (libc::SYS_setpriority, 0) | (libc::SYS_ioprio_set, 1) => b == 0 || self.has(b),
            (libc::SYS_setpriority, 1) | (libc::SYS_ioprio_set, 2) => b == 0 || self.has_group(b),
            (libc::SYS_setpriority | libc::SYS_ioprio_set, _) => return Err(Errno::PERM.into()),
            _ => self.has(a),
        };
        if is_inside { Ok(Answer::Proceed) } else { Err(Errno::SRCH.into()) }
    }

    /// Whether a thread or process descends from the supervisor.
    pub(super) fn has(self, id: i32) -> bool {
        let mut ancestor = id;
        for _ in 0..MAX_ANCESTORS {
            ancestor = match status(ancestor, "PPid:") {
                Some(parent) if parent == self.supervisor => return true,
                Some(parent @ 2..) => parent,
                // That ancestor has just ended, and its children have a new parent.
                None if ancestor != id => id,
                _ => return false,
            };
        }
        false
    }

    /// The sandbox shares no session with the host, so no group either, and one member tells.
    fn has_group(self, group: i32) -> bool {
        let is_member = |id: &i32| status(*id, "NSpgid:") == Some(group);
        let all = fs::read_dir("/proc").into_iter().flatten().flatten();
        let all = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        std::iter::once(group).chain(all).filter(is_member).any(|id| self.has(id))
    }
}

/// The process that a thread belongs to.
pub(super) fn process_of(thread: u32) -> Option<i32> {
    status(thread as i32, "Tgid:")
}

/// A cell may give its process a name that is not text, which procfs would not read.
fn status(id: i32, field: &str) -> Option<i32> {
    let status = fs::read(format!("/proc/{id}/status")).ok()?;
    let mut lines = status.split(|byte| *byte == b'\n');
    let value = lines.find_map(|line| line.strip_prefix(field.as_bytes()))?;
    str::from_utf8(value).ok()?.split_whitespace().next()?.parse().ok()
}
