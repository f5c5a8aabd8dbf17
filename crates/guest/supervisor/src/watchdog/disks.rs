//! Finds a process that keeps writing to a disk that is nearly full.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use takeback_wire::Settings;

use crate::processes::Counters;

/// Unless that is more than a third of the most that has been free.
const DEFAULT_RESERVE_BYTES: u64 = 512 << 20;
/// What a cell may write however full the disk is, so that it can work and clear up.
const ALLOWANCE_BYTES: u64 = 8 << 20;

pub(super) struct Disks {
    reserve: Option<u64>,
    all: Vec<Disk>,
}

#[derive(Default)]
struct Disk {
    path: PathBuf,
    free: u64,
    peak: u64,
    /// Since the reserve was reached: what each process has written, and the most that was free.
    writers: HashMap<i32, (u64, u64)>,
}

impl Disks {
    pub(super) fn find(settings: &Settings) -> Self {
        let named = ["TMPDIR", "HOME"].into_iter().filter_map(|it| settings.environment.get(it));
        let mut paths: Vec<PathBuf> = named.map(PathBuf::from).collect();
        paths.push(settings.workspace.clone());
        // Only a sandbox with a file tree of its own can tell which other folders were shared.
        if rustix::process::getpid().is_init() {
            let mounts = procfs::process::Process::myself().and_then(|us| us.mountinfo());
            let writable = mounts.into_iter().flatten().filter(|mount| {
                let is_under = |top: &&str| mount.mount_point.starts_with(top);
                mount.mount_options.contains_key("rw")
                    && !["/dev", "/proc", "/sys"].iter().any(is_under)
            });
            paths.extend(writable.map(|mount| mount.mount_point));
        }
        let mut devices = HashSet::new();
        paths.retain(|path| path.metadata().is_ok_and(|found| devices.insert(found.dev())));
        let all = paths.into_iter().map(|path| Disk { path, ..Disk::default() }).collect();
        Self { reserve: settings.limits.disk_reserve_bytes, all }
    }

    /// Takes what each process has done since the last call. Returns one to end, and the reserve.
    pub(super) fn sample(&mut self, changes: &[(i32, Counters)]) -> Option<(i32, u64)> {
        let mut culprit = None;
        for disk in &mut self.all {
            let Ok(state) = rustix::fs::statfs(&disk.path) else { continue };
            let free = state.f_bavail.saturating_mul(state.f_bsize as u64);
            let before = std::mem::replace(&mut disk.free, free);
            disk.peak = disk.peak.max(free);
            let reserve = disk.reserve(self.reserve);
            let is_running = |pid: &i32| changes.iter().any(|(other, _)| other == pid);
            disk.writers.retain(|pid, _| free < reserve && is_running(pid));
            if free >= reserve {
                continue;
            }
            let mut largest = ALLOWANCE_BYTES;
            for (pid, change) in changes {
                let is_in_memory = state.f_type as u64 == libc::TMPFS_MAGIC as u64;
                let bytes = if is_in_memory { change.written } else { change.stored };
                let (written, high) = disk.writers.entry(*pid).or_insert((0, before));
                (*written, *high) = (*written + bytes, free.max(*high));
                // Writing does no harm unless the free space falls, and another may cause that.
                if bytes > 0 && *written > largest && *high - free > ALLOWANCE_BYTES {
                    (largest, culprit) = (*written, Some((*pid, reserve)));
                }
            }
        }
        culprit
    }

    pub(super) fn forget(&mut self, pid: i32) {
        for disk in &mut self.all {
            disk.writers.remove(&pid);
        }
    }

    /// How much can be written before any reserve is reached.
    pub(super) fn headroom(&self) -> u64 {
        let guarded = self.all.iter().filter(|disk| disk.peak > ALLOWANCE_BYTES);
        let rooms = guarded.map(|disk| disk.free.saturating_sub(disk.reserve(self.reserve)));
        rooms.min().unwrap_or(u64::MAX)
    }
}

impl Disk {
    fn reserve(&self, chosen: Option<u64>) -> u64 {
        chosen.unwrap_or(DEFAULT_RESERVE_BYTES.min(self.peak / 3))
    }
}
