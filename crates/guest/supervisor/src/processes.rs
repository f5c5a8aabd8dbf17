//! The process tree: reaping, telling whose each process is, and ending them.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet, VecDeque};
use std::rc::Rc;
use std::time::Instant;
use std::{fs, io};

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
}

/// A kernel's process. It leads a session, by which its children are known.
pub(super) struct Tracked {
    pub pid: i32,
    status: watch::Sender<Option<WaitStatus>>,
    /// Set if the watchdog ended it.
    pub verdict: Cell<Option<Limit>>,
    /// The threads that were found to hang it or to fill its memory.
    pub suspects: Cell<Option<Vec<i32>>>,
    faults: Cell<Faults>,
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
    pub resident_pages: u64,
    pub faults: u64,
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

    /// `born_after` tells this process from an earlier one with the same pid.
    pub(super) fn track_kernel(&self, pid: i32, born_after: Instant) -> Rc<Tracked> {
        let unclaimed = self.unclaimed.borrow();
        let ended = unclaimed.iter().find(|(other, _, at)| *other == pid && *at >= born_after);
        let status = watch::Sender::new(ended.map(|(_, status, _)| *status));
        let (verdict, suspects, faults) = Default::default();
        let tracked = Rc::new(Tracked { pid, status, verdict, suspects, faults });
        if ended.is_none() {
            self.kernels.borrow_mut().insert(pid, tracked.clone());
        }
        tracked
    }

    pub(super) fn track_frozen(&self, pid: i32) {
        self.frozen.borrow_mut().insert(pid);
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

    pub(super) fn running(&self) -> Vec<Process> {
        let (kernels, frozen) = (self.kernels.borrow(), self.frozen.borrow());
        let ours = children(rustix::process::getpid().as_raw_pid());
        let mut pending: Vec<_> = ours.into_iter().map(|pid| (pid, None)).collect();
        let mut found = Vec::new();
        while let Some((pid, above)) = pending.pop() {
            let Some(mut process) = (!frozen.contains(&pid)).then(|| read(pid)).flatten() else {
                continue;
            };
            process.kernel =
                above.or([pid, process.session].into_iter().find(|id| kernels.contains_key(id)));
            pending.extend(children(pid).into_iter().map(|child| (child, process.kernel)));
            found.push(process);
        }
        found
    }

    /// Kills a kernel and what it started, and returns the names of the latter.
    pub(super) fn end_family(&self, kernel: &Tracked, with_daemons: bool) -> Vec<String> {
        let ended = self.end_where(
            |process| {
                process.pid != kernel.pid
                    && (process.session == kernel.pid
                        || process.kernel.map_or(with_daemons, |owner| owner == kernel.pid))
            },
            || kernel.signal(Signal::KILL),
        );
        ended.into_iter().map(|process| process.name).collect()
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

    /// Does nothing once the process is reaped, when its pid may be another's.
    pub(super) fn signal(&self, signal: Signal) {
        if self.status().is_none() {
            kill(self.pid, signal);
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
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: String =
        tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

/// None for a process that has ended.
fn read(pid: i32) -> Option<Process> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let fields: Vec<&str> = rest.split(' ').collect();
    // Numbered as in proc(5), where the state is the third.
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    if fields.first() == Some(&"Z") && field(20)? <= 1 {
        return None;
    }
    Some(Process {
        pid,
        name: name.to_owned(),
        kernel: None,
        session: field(6)? as i32,
        started: field(22)?,
        resident_pages: field(24)?,
        faults: field(10)?,
    })
}
