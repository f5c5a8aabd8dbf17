//! The process tree: reaping, telling whose each process is, and ending them.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet, VecDeque};
use std::io;
use std::rc::Rc;
use std::time::Instant;

use procfs::process::Stat;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use takeback_wire::Limit;

use crate::threads::Faults;

#[derive(Default)]
pub(super) struct Processes {
    kernels: RefCell<HashMap<i32, Rc<Tracked>>>,
    frozen: RefCell<HashSet<i32>>,
    /// A clone can die before we have read its pid.
    unclaimed: RefCell<VecDeque<(i32, WaitStatus, Instant)>>,
    /// How many [`Birth`]s there are.
    births: Cell<usize>,
    /// Those that were not ended with their kernel, as each may be another's clone.
    spared: RefCell<Vec<Process>>,
}

/// Lives from asking a snapshot for a clone until that is tracked. Meanwhile the clone looks like a
/// child of the kernel that took the snapshot, or like a daemon.
pub(super) struct Birth<'a>(&'a Processes);

/// A kernel's process. It leads a session, by which its children are known.
#[derive(Default)]
pub(super) struct Tracked {
    pub pid: i32,
    status: watch::Sender<Option<WaitStatus>>,
    /// Set if the watchdog ended it.
    pub verdict: Cell<Option<Limit>>,
    /// The names of those that the watchdog ended with it.
    pub ended_subprocesses: Cell<Vec<String>>,
    /// The ids of the System V segments that there were when its latest cell began.
    pub earlier_segments: Cell<Option<Vec<u64>>>,
    /// The threads that were found to hang it or to fill its memory.
    pub suspects: Cell<Option<Vec<i32>>>,
    /// A copy of a running cell, for whose memory that cell must not be ended.
    pub is_expendable: Cell<bool>,
    faults: Cell<Faults>,
    is_killed: Cell<bool>,
}

/// A running process, which is to say any but a snapshot.
#[derive(Clone, Debug)]
pub(super) struct Process {
    pub pid: i32,
    pub name: String,
    /// The kernel that it is or descends from. None for a daemon that has left its kernel's session.
    pub kernel: Option<i32>,
    pub session: i32,
    /// In clock ticks since boot.
    pub started: u64,
    /// Its threads, and its children that have ended but not been waited for.
    pub tasks: u64,
    /// Whether its parent is the supervisor.
    pub is_top_level: bool,
    /// Whether it still runs in its parent's memory, as after `vfork`.
    pub borrows_memory: bool,
    pub counters: Counters,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Counters {
    /// The bytes of its resident memory that no file backs.
    pub anonymous: u64,
    pub faults: u64,
    /// The bytes that it has written, to files, pipes or sockets.
    pub written: u64,
    /// The bytes that it has sent on their way to a disk.
    pub stored: u64,
}

impl Processes {
    pub(super) fn start() -> io::Result<Rc<Self>> {
        let processes = Rc::new(Self::default());
        let (reaper, mut children) = (processes.clone(), signal(SignalKind::child())?);
        tokio::task::spawn_local(async move {
            while children.recv().await.is_some() {
                reaper.reap();
            }
        });
        Ok(processes)
    }

    pub(super) fn expect_birth(&self) -> Birth<'_> {
        self.births.update(|count| count + 1);
        Birth(self)
    }

    /// Whether it may turn out to be a kernel, once a snapshot has said so.
    pub(super) fn may_be_newborn(&self, process: &Process) -> bool {
        self.births.get() > 0 && process.may_be_clone()
    }

    /// `born_after` tells this process from an earlier one with the same pid.
    pub(super) fn track_kernel(&self, pid: i32, born_after: Instant) -> Rc<Tracked> {
        let unclaimed = self.unclaimed.borrow();
        let ended = unclaimed.iter().find(|(other, _, at)| *other == pid && *at >= born_after);
        let status = watch::Sender::new(ended.map(|(_, status, _)| *status));
        let tracked = Rc::new(Tracked { pid, status, ..Tracked::default() });
        if ended.is_none() {
            self.kernels.borrow_mut().insert(pid, tracked.clone());
        }
        tracked
    }

    pub(super) fn track_frozen(&self, pid: i32) {
        // If it has been reaped already, its pid will be another's.
        if Pid::from_raw(pid).is_some_and(|pid| rustix::process::test_kill_process(pid).is_ok()) {
            self.frozen.borrow_mut().insert(pid);
        }
    }

    pub(super) fn frozen_pids(&self) -> HashSet<i32> {
        self.frozen.borrow().clone()
    }

    pub(super) fn is_frozen(&self, pid: i32) -> bool {
        self.frozen.borrow().contains(&pid)
    }

    pub(super) fn kernel(&self, pid: i32) -> Option<Rc<Tracked>> {
        self.kernels.borrow().get(&pid).cloned()
    }

    /// One that has not been ended yet.
    pub(super) fn expendable(&self) -> Option<i32> {
        let is_it = |it: &&Rc<Tracked>| it.is_expendable.get() && it.verdict.get().is_none();
        self.kernels.borrow().values().find(is_it).map(|kernel| kernel.pid)
    }

    pub(super) fn running(&self) -> Vec<Process> {
        let (kernels, frozen) = (self.kernels.borrow(), self.frozen.borrow());
        let ours = children(rustix::process::getpid().as_raw_pid());
        let mut pending: Vec<(i32, Option<usize>)> =
            ours.into_iter().map(|pid| (pid, None)).collect();
        let (mut found, mut sizes) = (Vec::<Process>::new(), Vec::new());
        while let Some((pid, parent)) = pending.pop() {
            let Some((stat, counters)) = (!frozen.contains(&pid)).then(|| read(pid)).flatten()
            else {
                continue;
            };
            if stat.state == 'Z' && stat.num_threads <= 1 {
                parent.inspect(|parent| found[*parent].tasks += 1);
                continue;
            }
            let leader = [pid, stat.session].into_iter().find(|id| kernels.contains_key(id));
            pending.extend(children(pid).into_iter().map(|child| (child, Some(found.len()))));
            found.push(Process {
                pid,
                kernel: parent.and_then(|parent| found[parent].kernel).or(leader),
                session: stat.session,
                started: stat.starttime,
                tasks: stat.num_threads as u64,
                is_top_level: parent.is_none(),
                // A real fork starts without its parent's pages of files.
                borrows_memory: parent
                    .is_some_and(|parent| sizes[parent] == (stat.vsize, stat.rss)),
                counters,
                name: stat.comm,
            });
            sizes.push((stat.vsize, stat.rss));
        }
        found
    }

    /// Kills a kernel and what it started, and returns the names of the latter.
    pub(super) fn end_family(&self, kernel: &Tracked, with_daemons: bool) -> Vec<String> {
        kernel.is_killed.set(true);
        let ended = self.end_where(
            |process| {
                let is_doomed = !process.is_kernel()
                    && (process.belongs_to(Some(kernel.pid))
                        || (with_daemons && process.belongs_to(None)));
                if is_doomed && self.may_be_newborn(process) {
                    self.spared.borrow_mut().push(process.clone());
                    return false;
                }
                is_doomed
            },
            || kernel.signal(Signal::KILL),
        );
        let names = ended.into_iter().map(|process| process.name);
        kernel.ended_subprocesses.take().into_iter().chain(names).collect()
    }

    /// Waits until the kernels that [`Self::end_family`] has killed so far are gone.
    pub(super) async fn wait_for_killed(&self) {
        let kernels: Vec<_> = self.kernels.borrow().values().cloned().collect();
        for kernel in kernels.iter().filter(|kernel| kernel.is_killed.get()) {
            kernel.exit().await;
        }
    }

    pub(super) fn end_all(&self) {
        self.end_where(
            |_| true,
            || self.frozen.borrow().iter().for_each(|pid| kill(*pid, Signal::KILL)),
        );
    }

    /// Looks again until nothing new turns up, since a process may fork as it is being killed.
    /// `first` runs after the first look, while the tree is still whole.
    pub(super) fn end_where(
        &self,
        chosen: impl Fn(&Process) -> bool,
        first: impl FnOnce(),
    ) -> Vec<Process> {
        let (mut ended, mut seen) = (Vec::new(), HashSet::new());
        let mut running = self.running();
        first();
        for _ in 0..100 {
            running
                .retain(|process| chosen(process) && seen.insert((process.pid, process.started)));
            if running.is_empty() {
                break;
            }
            running.iter().for_each(|process| kill(process.pid, Signal::KILL));
            ended.append(&mut running);
            running = self.running();
        }
        ended
    }

    fn reap(&self) {
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let pid = pid.as_raw_pid();
            if let Some(kernel) = self.kernels.borrow_mut().remove(&pid) {
                kernel.status.send_replace(Some(status));
            } else if !self.frozen.borrow_mut().remove(&pid) {
                let mut unclaimed = self.unclaimed.borrow_mut();
                unclaimed.truncate(255);
                unclaimed.push_front((pid, status, Instant::now()));
            }
        }
    }
}

impl Drop for Birth<'_> {
    fn drop(&mut self) {
        let processes = self.0;
        processes.births.update(|count| count - 1);
        if processes.births.get() == 0 && !processes.spared.borrow().is_empty() {
            let spared = processes.spared.take();
            let is_spared = |process: &Process| {
                spared.iter().any(|it| (it.pid, it.started) == (process.pid, process.started))
            };
            processes.end_where(|process| is_spared(process) && !process.is_kernel(), || {});
        }
    }
}

impl Tracked {
    pub(super) fn status(&self) -> Option<WaitStatus> {
        *self.status.borrow()
    }

    pub(super) async fn exit(&self) {
        let _ = self.status.subscribe().wait_for(Option::is_some).await;
    }

    /// Growth counts from now.
    pub(super) fn note_faults(&self) {
        self.faults.set(Faults::of(self.pid));
    }

    /// Comes just before it is ended for its own growth, while its threads can still be seen.
    pub(super) fn note_grower(&self) {
        let grower = Faults::of(self.pid).fastest_grower(&self.faults.take());
        self.suspects.set(Some(grower.into_iter().collect()));
    }

    pub(super) fn threads(&self) -> u64 {
        stat(self.pid).map_or(0, |stat| stat.num_threads as u64)
    }

    /// Does nothing once the process is reaped, when its pid may be another's.
    pub(super) fn signal(&self, signal: Signal) {
        if self.status().is_none() {
            kill(self.pid, signal);
        }
    }
}

impl Process {
    /// `owner` is a kernel, or None for the daemons. A new clone has yet to leave the session of
    /// the kernel that took its snapshot, and is no part of that one for all that.
    pub(super) fn belongs_to(&self, owner: Option<i32>) -> bool {
        self.kernel == owner || (Some(self.session) == owner && !self.is_kernel())
    }

    /// A snapshot or a clone looks like this until the supervisor has been told its pid.
    pub(super) fn may_be_clone(&self) -> bool {
        self.is_top_level && !self.is_kernel() && self.name.starts_with("takeback-")
    }

    /// True until it has been waited for.
    pub(super) fn exists(&self) -> bool {
        stat(self.pid).is_some_and(|stat| stat.starttime == self.started)
    }

    fn is_kernel(&self) -> bool {
        self.kernel == Some(self.pid)
    }
}

impl Counters {
    pub(super) fn since(self, earlier: Self) -> Self {
        Self {
            anonymous: self.anonymous.saturating_sub(earlier.anonymous),
            faults: self.faults.saturating_sub(earlier.faults),
            written: self.written.saturating_sub(earlier.written),
            stored: self.stored.saturating_sub(earlier.stored),
        }
    }
}

pub(super) fn kill(pid: i32, signal: Signal) {
    if let Some(pid) = Pid::from_raw(pid.max(0)) {
        let _ = rustix::process::kill_process(pid, signal);
    }
}

/// Now, on the clock of [`Process::started`].
pub(super) fn ticks_since_boot() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    let per_second = rustix::param::clock_ticks_per_second();
    now.tv_sec as u64 * per_second + now.tv_nsec as u64 * per_second / 1_000_000_000
}

pub(super) fn children(pid: i32) -> Vec<i32> {
    let tasks = procfs::process::Process::new(pid).and_then(|process| process.tasks());
    let lists = tasks.into_iter().flatten().flatten().flat_map(|task| task.children());
    lists.flatten().map(|child| child as i32).collect()
}

fn stat(pid: i32) -> Option<Stat> {
    procfs::process::Process::new(pid).ok()?.stat().ok()
}

fn read(pid: i32) -> Option<(Stat, Counters)> {
    let process = procfs::process::Process::new(pid).ok()?;
    let (stat, pages) = (process.stat().ok()?, process.statm().ok()?);
    let anonymous = pages.resident.saturating_sub(pages.shared) * procfs::page_size();
    let (written, stored) = process.io().map_or((0, 0), |io| (io.wchar, io.write_bytes));
    let counters = Counters { anonymous, faults: stat.minflt, written, stored };
    Some((stat, counters))
}
