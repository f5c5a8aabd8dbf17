//! Keeps a sandbox within its memory and process limits, with no need of a control group.
//!
//! An exact measure of shared memory is slow. So the watchdog keeps an upper bound, raised by each
//! page fault since the last measure, and measures again only when that bound passes the limit.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use rustix::process::Signal;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::frozen::Freezer;
use super::memory::{self, Holder, Remedy, Role};
use super::processes::{Process, Processes};
use takeback_wire::{Limit, Limits};

/// Faster than a few threads can fill memory.
const BYTES_PER_SECOND: f64 = 8e9;
const IDLE_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Watchdog {
    limits: Limits,
    processes: Rc<Processes>,
    freezer: Rc<Freezer>,
    bound: Cell<u64>,
    /// Each process's resident pages and faults at the last look.
    seen: RefCell<HashMap<i32, (u64, u64)>>,
    alert: Notify,
    is_dozing: Cell<bool>,
    cells_running: Cell<u32>,
}

/// The watchdog looks often while one of these lives.
pub(super) struct Vigil<'a>(&'a Watchdog);

impl Watchdog {
    pub(super) fn start(
        limits: Limits,
        processes: Rc<Processes>,
        freezer: Rc<Freezer>,
    ) -> Rc<Self> {
        let watchdog = Rc::new(Self {
            limits,
            processes,
            freezer,
            bound: Cell::new(0),
            seen: RefCell::default(),
            alert: Notify::new(),
            is_dozing: Cell::new(false),
            cells_running: Cell::new(0),
        });
        tokio::task::spawn_local(watchdog.clone().watch());
        watchdog
    }

    pub(super) fn vigil(&self) -> Vigil<'_> {
        self.cells_running.set(self.cells_running.get() + 1);
        if self.is_dozing.get() {
            self.alert.notify_one();
        }
        Vigil(self)
    }

    /// No less than the memory in use.
    pub(super) fn bound(&self) -> u64 {
        self.raise_bound(&self.processes.running());
        self.bound.get()
    }

    pub(super) async fn measure(&self) -> Vec<Holder> {
        let running = self.processes.running();
        self.raise_bound(&running);
        let snapshots = self.freezer.all().into_iter().filter_map(|frozen| {
            Some((
                frozen.pid()?,
                if frozen.is_automatic() { Role::Automatic } else { Role::Pinned },
            ))
        });
        let all: Vec<_> =
            snapshots.chain(running.iter().map(|process| (process.pid, Role::Running))).collect();
        let holder = |(pid, role)| Holder { pid, role, usage: memory::measure(pid, role) };
        let measured = tokio::task::spawn_blocking(move || all.into_iter().map(holder).collect());
        let holders: Vec<Holder> = measured.await.unwrap_or_default();
        self.bound.set(memory::total(&holders));
        holders
    }

    async fn watch(self: Rc<Self>) {
        loop {
            let running = self.processes.running();
            let growth = self.raise_bound(&running);
            if running.len() > self.limits.processes as usize {
                self.end_most_numerous(&running);
            } else if self.bound.get() > self.limits.memory_bytes && self.enforce_memory().await {
                continue;
            }
            if self.cells_running.get() == 0 && growth == 0 {
                self.is_dozing.set(true);
                let _ = tokio::time::timeout(IDLE_PAUSE, self.alert.notified()).await;
                self.is_dozing.set(false);
            }
            let headroom = self.limits.memory_bytes.saturating_sub(self.bound.get());
            sleep(Duration::from_secs_f64((headroom as f64 / BYTES_PER_SECOND).clamp(0.005, 0.1)))
                .await;
        }
    }

    fn raise_bound(&self, running: &[Process]) -> u64 {
        let now =
            running.iter().map(|process| (process.pid, (process.resident_pages, process.faults)));
        let before = self.seen.replace(now.collect());
        let pages = |process: &Process| {
            let (resident, faults) = before.get(&process.pid).copied().unwrap_or_default();
            // A huge page is one fault, and a copy on write adds nothing resident.
            process.resident_pages.saturating_sub(resident) + process.faults.saturating_sub(faults)
        };
        let growth = running.iter().map(pages).sum::<u64>() * rustix::param::page_size() as u64;
        self.bound.set(self.bound.get() + growth);
        growth
    }

    /// Returns whether it freed anything.
    async fn enforce_memory(&self) -> bool {
        let holders = self.measure().await;
        match memory::remedy(&holders, self.limits.memory_bytes) {
            None => return false,
            Some(Remedy::Drop(pid)) => {
                let all = self.freezer.all().into_iter();
                all.filter(|frozen| frozen.pid() == Some(pid) && frozen.is_automatic())
                    .for_each(|frozen| frozen.release());
                wait_until(|| !self.processes.is_frozen(pid)).await;
            }
            Some(Remedy::End(pid)) => {
                let Some(culprit) =
                    self.processes.running().into_iter().find(|process| process.pid == pid)
                else {
                    return true;
                };
                self.processes.kernel(pid).inspect(|kernel| kernel.note_grower());
                self.end_owner(culprit.kernel, Limit::Memory { bytes: self.limits.memory_bytes });
                wait_until(|| memory::measure(pid, Role::Running).resident == 0).await;
            }
        }
        self.measure().await;
        true
    }

    fn end_most_numerous(&self, running: &[Process]) {
        let mut counts = HashMap::new();
        running.iter().for_each(|process| *counts.entry(process.kernel).or_insert(0) += 1);
        if let Some((kernel, _)) = counts.into_iter().max_by_key(|(_, count)| *count) {
            self.end_owner(kernel, Limit::Processes { count: self.limits.processes });
        }
    }

    fn end_owner(&self, kernel: Option<i32>, verdict: Limit) {
        match kernel.and_then(|pid| self.processes.kernel(pid)) {
            Some(kernel) => {
                kernel.verdict.set(Some(verdict));
                kernel.signal(Signal::STOP);
                self.processes.end_family(&kernel, false);
            }
            None => drop(self.processes.end_where(|process| process.kernel.is_none(), || {})),
        }
    }
}

impl Drop for Vigil<'_> {
    fn drop(&mut self) {
        self.0.cells_running.set(self.0.cells_running.get() - 1);
    }
}

/// Memory that is being freed must not be counted against a second process.
async fn wait_until(is_free: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(2);
    while !is_free() && Instant::now() < deadline {
        sleep(Duration::from_millis(2)).await;
    }
}
