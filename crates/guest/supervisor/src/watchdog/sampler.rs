//! Follows who has grown, from counters that are cheap to read.

use std::collections::HashMap;

use procfs::{Current, Meminfo};
use takeback_wire::{Limit, Limits, Settings};

use super::disks::Disks;
use crate::memory::{ALLOWANCE_BYTES, Growth};
use crate::processes::{Counters, Process, ticks_since_boot};

/// A kernel, which stands for all that it has started. None stands for the daemons.
pub(super) type Owner = Option<i32>;

const HUGE_PAGE_BYTES: u64 = 2 << 20;

pub(super) struct Sampler {
    /// No less than the memory in use.
    pub bound: u64,
    /// The lowest that the bound has been since a process was last ended for memory.
    pub floor: u64,
    pub growth: HashMap<i32, Growth>,
    /// Each owner's processes and threads when they were last within the limit, or when it woke.
    pub tasks: HashMap<Owner, u64>,
    /// Whether no process did anything between the last two samples.
    pub is_idle: bool,
    limits: Limits,
    disks: Disks,
    /// By pid and start time.
    seen: HashMap<(i32, u64), Counters>,
    shared_bytes: u64,
}

/// The bound and the growth as a measure began.
pub(super) struct Checkpoint(u64, HashMap<i32, Growth>);

impl Sampler {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            bound: 0,
            floor: 0,
            growth: HashMap::new(),
            tasks: HashMap::from([(None, 0)]),
            disks: Disks::find(settings),
            is_idle: false,
            limits: settings.limits,
            seen: HashMap::new(),
            shared_bytes: shared_bytes(),
        }
    }

    /// Returns an owner that has passed a limit. For memory that takes a measure to tell.
    pub(super) fn sample(&mut self, running: &[Process]) -> Option<(Owner, Limit)> {
        let changes = self.follow_memory(running);
        let writer = self.disks.sample(&changes).and_then(|(pid, bytes)| {
            let writer = running.iter().find(|each| each.pid == pid)?;
            Some((writer.kernel, Limit::DiskReserve { bytes }))
        });
        let count = self.limits.processes;
        self.follow_tasks(running).map(|owner| (owner, Limit::Processes { count })).or(writer)
    }

    pub(super) fn checkpoint(&self) -> Checkpoint {
        Checkpoint(self.bound, self.growth.clone())
    }

    /// Takes in a measure that may be too low by `hidden`. What has grown since it began stays.
    pub(super) fn correct(
        &mut self,
        Checkpoint(bound, growth): Checkpoint,
        total: u64,
        hidden: u64,
    ) {
        self.bound = total + hidden + self.bound.saturating_sub(bound);
        let is_within = total + hidden <= self.limits.memory_bytes;
        for (pid, then) in growth.into_iter().filter(|_| is_within) {
            self.growth.entry(pid).and_modify(|now| {
                *now =
                    Growth { net: now.net - then.net, gross: now.gross.saturating_sub(then.gross) };
            });
        }
    }

    /// Comes after a process was ended for memory. What is still in use is nobody's growth.
    pub(super) fn start_afresh(&mut self) {
        self.floor = self.bound;
        self.growth.clear();
    }

    /// Comes after a kernel's cell, so that the next one is not ended for what this one took.
    pub(super) fn renew_allowances(&mut self, pid: i32) {
        self.disks.forget(pid);
        self.growth.entry(pid).and_modify(|it| it.net = it.net.min(ALLOWANCE_BYTES as i64 / 2));
    }

    /// Whether a measure could find a process to end.
    pub(super) fn may_have_passed_memory(&self) -> bool {
        self.bound > self.limits.memory_bytes + ALLOWANCE_BYTES
            || self.growth.values().any(|growth| growth.net > ALLOWANCE_BYTES as i64)
    }

    pub(super) fn headroom(&self) -> u64 {
        self.limits.memory_bytes.saturating_sub(self.bound).min(self.disks.headroom())
    }

    /// Returns how far each process's counters have risen.
    fn follow_memory(&mut self, running: &[Process]) -> Vec<(i32, Counters)> {
        let now = running.iter().map(|each| ((each.pid, each.started), each.counters));
        let before = std::mem::replace(&mut self.seen, now.collect());
        let mut changes = Vec::new();
        for &Process { pid, started, counters: now, .. } in running {
            let growth = self.growth.entry(pid).or_default();
            let then = before.get(&(pid, started)).copied().unwrap_or_else(|| {
                // What a new process has beyond what its faults brought, it shares with its parent.
                self.bound += now.anonymous.min(now.faults.saturating_mul(HUGE_PAGE_BYTES));
                *growth = Growth::default();
                Counters { anonymous: now.anonymous, ..Counters::default() }
            });
            let change = now.since(then);
            // A huge page is one fault, and a copy on write adds nothing resident.
            let taken = change.anonymous + change.faults * procfs::page_size();
            self.bound += taken;
            growth.net += now.anonymous as i64 - then.anonymous as i64;
            growth.gross += taken + change.written;
            changes.push((pid, change));
        }
        self.is_idle = changes.iter().all(|(_, change)| *change == Counters::default());
        // A write to a memory file causes no fault, and shows only in the whole system's count.
        let shared = shared_bytes();
        self.bound += shared.saturating_sub(std::mem::replace(&mut self.shared_bytes, shared));
        self.floor = self.floor.min(self.bound);
        if self.bound <= self.limits.memory_bytes {
            self.growth.clear();
        }
        changes
    }

    fn follow_tasks(&mut self, running: &[Process]) -> Option<Owner> {
        let mut counts = HashMap::from([(None, 0)]);
        running.iter().for_each(|each| *counts.entry(each.kernel).or_default() += each.tasks);
        let is_within = counts.values().sum::<u64>() <= self.limits.processes.into();
        self.tasks.retain(|owner, _| counts.contains_key(owner));
        // A clone that has run no cell may still be starting its threads, which is no growth.
        let woken_by = ticks_since_boot().saturating_sub(5 * procfs::ticks_per_second());
        for each in running.iter().filter(|each| each.kernel == Some(each.pid)) {
            if each.started < woken_by {
                self.tasks.entry(each.kernel).or_insert(counts[&each.kernel]);
            }
        }
        for (owner, earlier) in &mut self.tasks {
            *earlier = if is_within { counts[owner] } else { counts[owner].min(*earlier) };
        }
        let growth = self.tasks.iter().map(|(owner, earlier)| (counts[owner] - earlier, *owner));
        // A snapshot counts as one until it has reported.
        growth.max().filter(|(growth, _)| *growth > 1).map(|(_, owner)| owner)
    }
}

fn shared_bytes() -> u64 {
    Meminfo::current().ok().and_then(|memory| memory.shmem).unwrap_or(0)
}
