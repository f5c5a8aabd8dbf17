//! Keeps a sandbox within its limits of memory, processes and disk, with no control group.
//!
//! An exact measure of shared memory is slow. So the watchdog keeps an upper bound, raised by each
//! page fault since the last measure, and measures again only when that bound passes the limit.
//! It ends only what has grown, so a restored state is never ended for being what it was.

mod disks;
mod sampler;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use rustix::process::Signal;
use takeback_wire::{Limit, Settings};
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep};

use self::sampler::{Owner, Sampler};
use crate::frozen::{Freezer, Frozen};
use crate::memory::{self, Holder, Remedy, Role, Segments};
use crate::processes::{Process, Processes, Tracked, kill};

/// Faster than a few threads can fill memory.
const BYTES_PER_SECOND: f64 = 8e9;
const IDLE_PAUSE: Duration = Duration::from_millis(500);
/// A shorter cell cannot have taken much, and is spared the check at its end.
const SHORT_CELL: Duration = Duration::from_millis(3);
const REPORT_DEADLINE: Duration = Duration::from_secs(1);
const EXIT_DEADLINE: Duration = Duration::from_secs(10);
/// A smaller process hides little memory by forking.
const LARGE_BYTES: u64 = 16 << 20;

pub(crate) struct Watchdog {
    memory_limit: u64,
    processes: Rc<Processes>,
    freezer: Rc<Freezer>,
    segments: Segments,
    sampler: RefCell<Sampler>,
    /// Held from a measure until it has been acted on.
    judging: Mutex<()>,
    /// Held until what is being ended has gone.
    ending: Mutex<()>,
    alert: Notify,
    is_sleeping: Cell<bool>,
    watches: Cell<u32>,
}

/// The watchdog looks often while one of these lives.
pub(crate) struct Watch<'a> {
    watchdog: &'a Watchdog,
    kernel: Option<Rc<Tracked>>,
    began: Instant,
}

impl Watchdog {
    pub(crate) fn start(
        settings: &Settings,
        processes: Rc<Processes>,
        freezer: Rc<Freezer>,
    ) -> Rc<Self> {
        let watchdog = Rc::new(Self {
            memory_limit: settings.limits.memory_bytes,
            processes,
            freezer,
            segments: Segments::open(),
            sampler: Sampler::new(settings).into(),
            judging: Mutex::new(()),
            ending: Mutex::new(()),
            alert: Notify::new(),
            is_sleeping: Cell::new(false),
            watches: Cell::new(0),
        });
        tokio::task::spawn_local(watchdog.clone().run());
        watchdog
    }

    /// Comes before the kernel with this pid is given a command.
    pub(crate) fn watch(&self, pid: i32) -> Watch<'_> {
        self.watches.update(|count| count + 1);
        if self.is_sleeping.get() {
            self.alert.notify_one();
        }
        let kernel = self.processes.kernel(pid);
        if let Some(kernel) = &kernel {
            self.sampler.borrow_mut().tasks.entry(Some(pid)).or_insert_with(|| kernel.threads());
            kernel.earlier_segments.set(Some(self.segments.ids()));
        }
        Watch { watchdog: self, kernel, began: Instant::now() }
    }

    /// A new clone needs the pids and the memory of what is being ended.
    pub(crate) async fn wait_for_room(&self) {
        drop(self.ending.lock().await);
    }

    /// No less than the memory in use.
    pub(crate) fn bound(&self) -> u64 {
        self.sample();
        self.sampler.borrow().bound
    }

    pub(crate) async fn measure(&self) -> Vec<Holder> {
        // A throw-away copy that exits meanwhile would spoil the measure, and each one is slow.
        let _ = tokio::time::timeout(REPORT_DEADLINE, self.processes.wait_for_killed()).await;
        let _judging = self.judging.lock().await;
        for _ in 0..2 {
            if let (holders, true) = self.measure_once().await {
                return holders;
            }
            sleep(Duration::from_millis(10)).await;
        }
        self.measure_once().await.0
    }

    async fn run(self: Rc<Self>) {
        loop {
            self.enforce().await;
            if self.watches.get() == 0 && self.sampler.borrow().is_idle {
                self.is_sleeping.set(true);
                let _ = tokio::time::timeout(IDLE_PAUSE, self.alert.notified()).await;
                self.is_sleeping.set(false);
            }
            let seconds = self.sampler.borrow().headroom() as f64 / BYTES_PER_SECOND;
            sleep(Duration::from_secs_f64(seconds.clamp(0.005, 0.1))).await;
        }
    }

    fn sample(&self) -> Option<(Owner, Limit)> {
        self.sampler.borrow_mut().sample(&self.processes.running())
    }

    async fn enforce(&self) {
        let _judging = self.judging.lock().await;
        if let Some((owner, limit)) = self.sample() {
            return self.end(owner, limit).await;
        }
        while self.sampler.borrow().bound > self.memory_limit {
            let (holders, _) = self.measure_once().await;
            let floor = self.sampler.borrow().floor;
            match memory::remedy(&holders, self.memory_limit, floor) {
                None => return,
                Some(_) if self.processes.expendable().is_some() => {
                    let limit = Limit::Memory { bytes: self.memory_limit };
                    self.end(self.processes.expendable(), limit).await;
                }
                Some(Remedy::Drop(pid)) => {
                    let is_it = |it: &Rc<Frozen>| it.pid() == Some(pid) && it.is_automatic();
                    self.freezer.all().into_iter().filter(is_it).for_each(|it| discard(&it));
                }
                Some(Remedy::End(pid)) => {
                    let running = self.processes.running();
                    let Some(culprit) = running.iter().find(|each| each.pid == pid) else { return };
                    self.processes.kernel(pid).inspect(|kernel| kernel.note_grower());
                    self.end(culprit.kernel, Limit::Memory { bytes: self.memory_limit }).await;
                    self.measure_once().await;
                    return self.sampler.borrow_mut().start_afresh();
                }
            }
        }
    }

    /// Also says whether the result is exact. Processes are read one by one, so one that comes or
    /// goes meanwhile takes a share of the others' pages, and the result is then too low.
    async fn measure_once(&self) -> (Vec<Holder>, bool) {
        let running = self.processes.running();
        let (sharers, earlier) = (self.sharers(&running), self.sampler.borrow().checkpoint());
        let mut all = self.snapshots();
        let none_is_exiting = all.len() == self.processes.frozen_pids().len();
        let with_memory = running.iter().filter(|each| !each.borrows_memory);
        all.extend(with_memory.map(|each| Holder::new(each.pid, Role::Running)));
        let (count, segment_bytes) = (all.len(), self.segments.bytes());
        let measured = tokio::task::spawn_blocking(move || memory::measure(all, segment_bytes));
        let mut holders = measured.await.unwrap_or_default();
        let (running, snapshots) = (self.processes.running(), self.snapshots());
        // A cell that has ended meanwhile has pinned one snapshot, and let go of another.
        holders.retain_mut(|holder| {
            let snapshot = snapshots.iter().find(|snapshot| snapshot.pid == holder.pid);
            holder.role = snapshot.map_or(holder.role, |snapshot| snapshot.role);
            snapshot.is_some() || holder.role == Role::Running
        });
        let is_exact =
            none_is_exiting && holders.len() == count && sharers == self.sharers(&running);

        let sampler = &mut *self.sampler.borrow_mut();
        sampler.sample(&running);
        for holder in &mut holders {
            holder.growth = sampler.growth.get(&holder.pid).copied().unwrap_or_default();
        }
        let largest = holders.iter().map(|holder| holder.usage.resident).max().unwrap_or(0);
        let mut unowned = Holder::new(0, Role::Pinned);
        unowned.usage.add(segment_bytes);
        // Whoever shares them unseen, all the pages of one process are in use.
        unowned.usage.proportional += largest.saturating_sub(memory::total(&holders));
        holders.push(unowned);
        sampler.correct(earlier, memory::total(&holders), if is_exact { 0 } else { largest });
        (holders, is_exact)
    }

    /// Until one has exited, its share of the pages hides them from a measure.
    async fn wait_for_dropped_snapshots(&self) {
        let began = Instant::now();
        while self.freezer.all().len() < self.processes.frozen_pids().len()
            && began.elapsed() < REPORT_DEADLINE
        {
            sleep(Duration::from_millis(2)).await;
        }
    }

    fn snapshots(&self) -> Vec<Holder> {
        let holder = |frozen: Rc<Frozen>| {
            let role = if frozen.is_automatic() { Role::Automatic } else { Role::Pinned };
            Some(Holder::new(frozen.pid()?, role))
        };
        self.freezer.all().into_iter().filter_map(holder).collect()
    }

    fn sharers(&self, running: &[Process]) -> BTreeSet<i32> {
        let large = running.iter().filter(|each| each.counters.anonymous >= LARGE_BYTES);
        large.map(|each| each.pid).chain(self.processes.frozen_pids()).collect()
    }

    async fn end(&self, owner: Owner, limit: Limit) {
        tracing::debug!("Ending {owner:?}, which has passed the limit {limit:?}");
        let _ending = self.ending.lock().await;
        let kernel = owner.and_then(|pid| self.processes.kernel(pid));
        if let Some(kernel) = &kernel {
            kernel.verdict.set(Some(limit));
            // From here on it starts no process, and no snapshot.
            kernel.signal(Signal::STOP);
        }
        let is_member = |each: &Process| each.belongs_to(owner);
        let members = || self.processes.running().into_iter().filter(is_member);
        // The snapshot of a cell that has been answered must get its moment to report.
        let clones: Vec<_> = members().filter(Process::may_be_clone).map(|it| it.pid).collect();
        let began = Instant::now();
        let is_doomed = |each: &Process| {
            is_member(each)
                && !self.processes.may_be_newborn(each)
                && (clones != [each.pid] || began.elapsed() > REPORT_DEADLINE)
        };
        let ended = self.processes.end_where(is_doomed, || {});
        if let Some(kernel) = &kernel {
            let subprocesses = ended.iter().filter(|each| each.pid != kernel.pid);
            kernel.ended_subprocesses.set(subprocesses.map(|each| each.name.clone()).collect());
        }
        while (ended.iter().any(Process::exists) || members().next().is_some())
            && began.elapsed() < EXIT_DEADLINE
        {
            sleep(Duration::from_millis(2)).await;
            self.processes.end_where(is_doomed, || {});
        }
        if let Some(earlier) = kernel.and_then(|kernel| kernel.earlier_segments.take()) {
            self.segments.remove_new_orphans(&earlier);
        }
    }
}

impl Watch<'_> {
    /// Returns whether the kernel has been ended for passing a limit. A cell can do that between
    /// two samples, and `after`, its snapshot, must not then become the state to go back to.
    pub(crate) async fn finish(self, after: Option<&Rc<Frozen>>) -> bool {
        let (Self { watchdog, .. }, Some(kernel)) = (&self, &self.kernel) else { return false };
        if self.began.elapsed() >= SHORT_CELL {
            let has_too_many = matches!(watchdog.sample(), Some((_, Limit::Processes { .. })));
            if has_too_many || watchdog.sampler.borrow().may_have_passed_memory() {
                let _pin = after.map(|after| after.pin());
                if let Some(after) = after {
                    let _ = after.ready().await;
                }
                watchdog.wait_for_dropped_snapshots().await;
                watchdog.enforce().await;
            }
        }
        watchdog.sampler.borrow_mut().renew_allowances(kernel.pid);
        let is_ended = kernel.verdict.get().is_some();
        after.filter(|_| is_ended).inspect(|after| discard(after));
        is_ended
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        self.watchdog.watches.update(|count| count - 1);
    }
}

fn discard(frozen: &Frozen) {
    // Left to itself, it would free its memory at a low priority.
    frozen.pid().inspect(|pid| kill(*pid, Signal::KILL));
    frozen.release();
}
