//! Measures a sandbox's memory, and decides what must go when there is too little.

mod segments;

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use procfs::process::{MMapPath, MemoryMap, Process};

pub(crate) use self::segments::Segments;

/// How far a process may grow while memory is full. Without it not even `del x` could run.
pub(crate) const ALLOWANCE_BYTES: u64 = 8 << 20;
/// How far memory may pass the limit while no process is seen to grow.
const MAX_EXCESS_BYTES: u64 = 32 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Holder {
    pub pid: i32,
    pub role: Role,
    pub usage: Usage,
    pub growth: Growth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Running,
    /// A snapshot that is named, or that a branch would fall back on.
    Pinned,
    Automatic,
}

/// One process's part, in bytes. Files on a disk are left out, as the system can drop their pages.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    /// Each page divided among those that share it.
    pub proportional: u64,
    pub private: u64,
    /// Shared pages counted in full.
    pub resident: u64,
}

/// What a process has done since the sandbox was last within its limit, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Growth {
    /// The change in its resident size.
    pub net: i64,
    /// Its faults and writes, which also cover copies on write and shared memory.
    pub gross: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Remedy {
    Drop(i32),
    End(i32),
}

impl Holder {
    pub(crate) fn new(pid: i32, role: Role) -> Self {
        Self { pid, role, usage: Usage::default(), growth: Growth::default() }
    }
}

/// `holders` has the snapshots oldest first. `floor` is what stayed in use after the last process
/// was ended: ending another for that would free nothing.
pub(crate) fn remedy(holders: &[Holder], limit: u64, floor: u64) -> Option<Remedy> {
    let used = total(holders);
    if used <= limit {
        return None;
    }
    let of = |role| holders.iter().filter(move |holder| holder.role == role);
    let kept = || of(Role::Running).chain(of(Role::Pinned));
    let shared = kept().map(|holder| holder.usage.resident.saturating_sub(holder.usage.private));
    let needed = kept().map(|holder| holder.usage.private).sum::<u64>() + shared.max().unwrap_or(0);
    let needed = needed.max(kept().map(|holder| holder.usage.proportional).sum());
    let oldest = of(Role::Automatic).next().map(|oldest| Remedy::Drop(oldest.pid));
    // A runaway cell would use up the whole undo history and still have to be ended.
    if oldest.is_some() && needed < limit / 10 * 9 {
        return oldest;
    }
    let grower = of(Role::Running).max_by_key(|holder| holder.growth.net)?;
    if grower.growth.net > ALLOWANCE_BYTES as i64 {
        return Some(Remedy::End(grower.pid));
    }
    let excess = used.saturating_sub(limit.max(floor));
    if excess <= MAX_EXCESS_BYTES {
        return None;
    }
    if of(Role::Automatic).map(|holder| holder.usage.private).sum::<u64>() > excess / 2 {
        return oldest;
    }
    let blame = |Holder { usage, growth, .. }: &&Holder| {
        (growth.gross.min(usage.proportional), usage.private)
    };
    of(Role::Running).max_by_key(blame).map(|holder| Remedy::End(holder.pid))
}

/// What would stay in use if the automatic snapshots were dropped, at most.
pub(crate) fn needed(holders: &[Holder]) -> u64 {
    let automatic = holders.iter().filter(|holder| holder.role == Role::Automatic);
    total(holders).saturating_sub(automatic.map(|holder| holder.usage.private).sum())
}

pub(crate) fn total(holders: &[Holder]) -> u64 {
    holders.iter().map(|holder| holder.usage.proportional).sum()
}

/// Walks each process's page tables, which takes about 10 ms a gigabyte. Those that have ended by
/// the end are left out, as the later ones were charged for the pages that they shared.
pub(crate) fn measure(mut holders: Vec<Holder>, segment_bytes: u64) -> Vec<Holder> {
    let mut counted = HashSet::new();
    // A memory file is charged to an automatic snapshot only if dropping that would free it.
    for is_automatic in [false, true] {
        let wanted = |holder: &&mut Holder| (holder.role == Role::Automatic) == is_automatic;
        for holder in holders.iter_mut().rev().filter(wanted) {
            holder.usage.add(memory_files(holder.pid, &mut counted));
        }
    }
    let is_counted = |mapping: &MemoryMap| match &mapping.pathname {
        MMapPath::Vsys(_) => segment_bytes > 0,
        MMapPath::Path(path) => {
            path.to_string_lossy().starts_with("/memfd:") && counted.contains(&mapping.inode)
        }
        _ => false,
    };
    let has_shared = segment_bytes > 0 || !counted.is_empty();
    for Holder { pid, role, usage, .. } in &mut holders {
        let files = usage.proportional;
        *usage = mappings(*pid, *role, has_shared.then_some(&is_counted)).unwrap_or_default();
        usage.add(files);
    }
    let size = |pid| Process::new(pid).and_then(|process| process.statm()).map(|pages| pages.size);
    holders.retain(|holder| size(holder.pid).is_ok_and(|size| size > 0));
    holders
}

impl Usage {
    pub(crate) fn add(&mut self, unshared: u64) {
        self.proportional += unshared;
        self.private += unshared;
        self.resident += unshared;
    }
}

/// The size of the files from `memfd_create` that it has open, and whose inodes are not `counted`.
fn memory_files(pid: i32, counted: &mut HashSet<u64>) -> u64 {
    // `Process::fd` takes four system calls for each descriptor, where one will do.
    let links = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let is_memfd = |target: PathBuf| target.to_string_lossy().starts_with("/memfd:");
    let links = links.map(|link| link.path()).filter(|link| link.read_link().is_ok_and(is_memfd));
    let files = links.flat_map(fs::metadata);
    files.filter(|file| counted.insert(file.ino())).map(|file| file.blocks() * 512).sum()
}

fn mappings(
    pid: i32,
    role: Role,
    is_counted: Option<&impl Fn(&MemoryMap) -> bool>,
) -> Option<Usage> {
    let process = Process::new(pid).ok()?;
    let field = |mapping: &MemoryMap, name| mapping.extension.map.get(name).copied();
    let rollup = process.smaps_rollup().ok().and_then(|mut all| all.memory_map_rollup.0.pop());
    let Some(rollup) = rollup.filter(|rollup| field(rollup, "Pss_Anon").is_some()) else {
        // Where sharing cannot be seen, count what runs in full and snapshots not at all.
        let pages = process.statm().ok().filter(|_| role == Role::Running)?;
        let resident = pages.resident.saturating_sub(pages.shared) * procfs::page_size();
        return Some(Usage { proportional: resident, private: resident, resident });
    };
    let get = |name| field(&rollup, name).unwrap_or(0);
    let mut shared = get("Pss_Shmem");
    if let Some(is_counted) = is_counted.filter(|_| shared > 1 << 20) {
        let counted = process.smaps().into_iter().flatten().filter(|mapping| is_counted(mapping));
        shared = shared.saturating_sub(counted.filter_map(|each| field(&each, "Pss")).sum());
    }
    let proportional = get("Pss_Anon") + shared + get("SwapPss");
    let private = get("Private_Dirty").min(proportional);
    Some(Usage { proportional, private, resident: get("Anonymous") })
}

#[cfg(test)]
mod tests {
    use super::Role::*;
    use super::*;

    /// Each part has a size and its net growth, in MB. The limit is 1,000.
    fn remedy_for(parts: &[(Role, u64, i64)], floor: u64) -> Option<Remedy> {
        let holder = |(&(role, size, growth), pid): (&(Role, u64, i64), i32)| {
            let mut holder = Holder::new(pid, role);
            holder.usage.add(size << 20);
            Holder { growth: Growth { net: growth << 20, gross: 0 }, ..holder }
        };
        remedy(&parts.iter().zip(1..).map(holder).collect::<Vec<_>>(), 1000 << 20, floor << 20)
    }

    #[test]
    fn nothing_goes_within_the_limit() {
        assert_eq!(remedy_for(&[(Automatic, 500, 0), (Running, 500, 500)], 0), None);
    }

    #[test]
    fn the_oldest_automatic_snapshot_goes_first_and_a_pinned_one_never() {
        let all = [(Pinned, 100, 0), (Automatic, 200, 0), (Automatic, 500, 0), (Running, 300, 50)];
        assert_eq!(remedy_for(&all, 0), Some(Remedy::Drop(2)));
        assert_eq!(remedy_for(&[(Pinned, 800, 0), (Running, 300, 50)], 0), Some(Remedy::End(2)));
    }

    #[test]
    fn the_one_that_grows_is_ended_and_a_small_history_stays() {
        let all = [(Automatic, 20, 0), (Running, 700, 0), (Running, 300, 50)];
        assert_eq!(remedy_for(&all, 0), Some(Remedy::End(3)));
    }

    #[test]
    fn what_does_not_grow_has_room_to_free_memory() {
        assert_eq!(remedy_for(&[(Pinned, 1000, 0), (Running, 10, 1)], 0), None);
        assert_eq!(remedy_for(&[(Pinned, 1500, 0), (Running, 10, 1)], 1500), None);
        assert_eq!(remedy_for(&[(Pinned, 1500, 0), (Running, 90, 1)], 1500), Some(Remedy::End(2)));
    }
}
