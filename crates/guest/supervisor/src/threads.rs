//! What `/proc` shows of a kernel's threads: which keeps it from answering, or fills its memory.

use std::collections::HashMap;
use std::time::Duration;

use procfs::process::{Process, Task};

/// Each thread's page faults, and its clock ticks in the operating system's code.
#[derive(Default)]
pub(crate) struct Faults(HashMap<i32, [u64; 2]>);

impl Faults {
    pub(crate) fn of(pid: i32) -> Self {
        Self(each_thread(pid, |task| task.stat().ok().map(|stat| [stat.minflt, stat.stime])))
    }

    /// The thread that has spent the longest on getting new memory since `earlier`. Counting
    /// faults would not do, as one brings either a small page or 512 times as much.
    pub(crate) fn fastest_grower(&self, earlier: &Self) -> Option<i32> {
        const MICROSECONDS_FOR_A_HUGE_PAGE: u64 = 200;
        let tick = 1_000_000 / procfs::ticks_per_second();
        let microseconds = |tid: &i32| {
            let (now, then) = (self.0[tid], earlier.0.get(tid).copied().unwrap_or_default());
            let [faults, ticks] = [0, 1].map(|index| now[index].saturating_sub(then[index]));
            faults + (ticks * tick).min(faults * MICROSECONDS_FOR_A_HUGE_PAGE)
        };
        self.0.keys().copied().max_by_key(microseconds)
    }
}

/// The threads that may hold the GIL that the main thread waits for, or else the main thread.
/// `could_sleep` says to go on looking though no thread is running, and may then find none.
///
/// A thread that waits for the GIL wakes every 5 ms to ask for it. One that keeps it never waits.
pub(crate) async fn blockers(pid: i32, could_sleep: bool) -> Vec<i32> {
    let look = || {
        each_thread(pid, |task| {
            let status = task.status().ok()?;
            Some((status.state.starts_with('R'), status.voluntary_ctxt_switches?))
        })
    };
    let (first, mut running) = (look(), Vec::new());
    for round in 1..=40 {
        if first.len() < 2 {
            return vec![pid];
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
        let now = look();
        let waits = |tid: &i32| Some(now.get(tid)?.1.saturating_sub(first.get(tid)?.1));
        // A page fault or a stop signal counts as a wait too.
        let few = waits(&pid).unwrap_or(0) / 10;
        let never_waits =
            |tid: &i32| *tid != pid && now[tid].0 && waits(tid).is_some_and(|count| count <= few);
        running = now.keys().copied().filter(never_waits).collect();
        match waits(&pid).unwrap_or(0) {
            _ if running.is_empty() && !could_sleep => return vec![pid],
            ..2 if round >= 6 => return vec![pid],
            60.. => break,
            _ => {}
        }
    }
    running
}

/// The processor time that its main thread has used.
pub(crate) fn time_computed(pid: i32) -> Duration {
    let stat = Process::new(pid).and_then(|process| process.task_main_thread()?.stat());
    let ticks = stat.map_or(0, |stat| stat.utime + stat.stime);
    Duration::from_millis(ticks * 1000 / procfs::ticks_per_second())
}

/// How many times its threads have written to a file or a pipe.
pub(crate) fn writes(pid: i32) -> Option<u64> {
    Some(Process::new(pid).ok()?.io().ok()?.syscw)
}

fn each_thread<T>(pid: i32, read: impl Fn(&Task) -> Option<T>) -> HashMap<i32, T> {
    let tasks = Process::new(pid).and_then(|process| process.tasks());
    let tasks = tasks.into_iter().flatten().flatten();
    tasks.filter_map(|task| Some((task.tid, read(&task)?))).collect()
}
