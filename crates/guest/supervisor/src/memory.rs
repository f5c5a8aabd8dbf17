//! Measures a sandbox's memory, and decides what must go when there is too little.

use std::fs;

/// One process's part, in bytes. Files are left out, as the system can drop their pages.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Usage {
    /// Each page divided among those that share it.
    pub proportional: u64,
    pub private: u64,
    /// Shared pages counted in full.
    pub resident: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Running,
    /// A snapshot that is named, or that a branch would fall back on.
    Pinned,
    Automatic,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Holder {
    pub pid: i32,
    pub role: Role,
    pub usage: Usage,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Remedy {
    Drop(i32),
    End(i32),
}

/// `holders` has the snapshots oldest first.
pub(super) fn remedy(holders: &[Holder], limit: u64) -> Option<Remedy> {
    if total(holders) <= limit {
        return None;
    }
    let running = || holders.iter().filter(|holder| holder.role == Role::Running);
    let largest = running().max_by_key(|holder| holder.usage.resident);
    let needed_by = |holder: &Holder| match holder.role {
        Role::Automatic => 0,
        _ if largest.is_some_and(|largest| largest.pid == holder.pid) => holder.usage.resident,
        _ => holder.usage.private,
    };
    // A runaway cell would use up the whole undo history and still have to be ended.
    let dropping_may_help = holders.iter().map(needed_by).sum::<u64>() < limit / 10 * 9;
    let oldest = holders.iter().find(|holder| holder.role == Role::Automatic);
    match oldest.filter(|_| dropping_may_help) {
        Some(oldest) => Some(Remedy::Drop(oldest.pid)),
        None => running()
            .max_by_key(|holder| holder.usage.private)
            .map(|holder| Remedy::End(holder.pid)),
    }
}

pub(super) fn total(holders: &[Holder]) -> u64 {
    holders.iter().map(|holder| holder.usage.proportional).sum()
}

/// Walks the process's page tables, which takes about 10 ms a gigabyte.
pub(super) fn measure(pid: i32, role: Role) -> Usage {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
    if let Some(anonymous) = field(&rollup, "Pss_Anon:") {
        let get = |name| field(&rollup, name).unwrap_or(0);
        let proportional = anonymous + get("Pss_Shmem:") + get("SwapPss:");
        return Usage {
            proportional,
            private: get("Private_Dirty:").min(proportional),
            resident: get("Anonymous:"),
        };
    }
    // Where sharing cannot be seen, count what runs in full and snapshots not at all.
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let resident = field(&status, "RssAnon:")
        .or(field(&status, "VmRSS:"))
        .filter(|_| role == Role::Running)
        .unwrap_or(0);
    Usage { proportional: resident, private: resident, resident }
}

fn field(text: &str, name: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

#[cfg(test)]
mod tests {
    use super::Role::*;
    use super::*;

    fn holders(parts: &[(Role, u64)]) -> Vec<Holder> {
        let holder = |(&(role, size), pid): (&(Role, u64), i32)| Holder {
            pid,
            role,
            usage: Usage { proportional: size, private: size, resident: size },
        };
        parts.iter().zip(1..).map(holder).collect()
    }

    #[test]
    fn nothing_goes_within_the_limit() {
        assert_eq!(remedy(&holders(&[(Automatic, 50), (Running, 50)]), 100), None);
    }

    #[test]
    fn the_oldest_automatic_snapshot_goes_first() {
        let all = holders(&[(Pinned, 10), (Automatic, 20), (Automatic, 50), (Running, 30)]);
        assert_eq!(remedy(&all, 100), Some(Remedy::Drop(2)));
    }

    #[test]
    fn a_pinned_snapshot_never_goes() {
        let all = holders(&[(Pinned, 80), (Running, 5), (Running, 30)]);
        assert_eq!(remedy(&all, 100), Some(Remedy::End(3)));
    }

    #[test]
    fn a_runaway_cell_does_not_cost_a_small_history() {
        let all = holders(&[(Automatic, 2), (Automatic, 2), (Running, 98)]);
        assert_eq!(remedy(&all, 100), Some(Remedy::End(3)));
    }
}
