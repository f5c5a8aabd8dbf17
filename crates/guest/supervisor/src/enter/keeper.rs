//! Waits outside a sandbox, and ends it when the server does, however the server ends.
//!
//! A parent-death signal cannot do this: it comes when the *thread* that started a process ends.
//! The keeper watches the stream instead, whose other end only the server holds.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::FromRawFd;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::check;

/// How long the supervisor has to end by itself once the server has gone.
const GRACE: Duration = Duration::from_secs(1);

/// The same when the server asks for the end. The supervisor has links in the workspace to remove.
const SHORT_GRACE: Duration = Duration::from_millis(250);

pub(super) struct Keeper {
    signals: File,
}

impl Keeper {
    /// Call this before the fork, so that no signal is missed.
    pub(super) fn new() -> io::Result<Self> {
        process::set_child_subreaper(Some(process::getpid()))?;
        let set = set_signal_mask(&[libc::SIGCHLD, libc::SIGTERM, libc::SIGINT, libc::SIGHUP])?;
        // SAFETY: rustix has no signalfd. The set is initialised, and the new descriptor is
        // checked before it is given its only owner.
        let signals = unsafe {
            let descriptor = libc::signalfd(-1, &set, libc::SFD_CLOEXEC);
            check(descriptor)?;
            File::from_raw_fd(descriptor)
        };
        Ok(Self { signals })
    }

    /// In the child: undoes what it inherited of this.
    pub(super) fn leave(self) -> io::Result<()> {
        set_signal_mask(&[]).map(drop)
    }

    pub(super) fn keep(self, supervisor: Pid, scratch: &Path) -> ! {
        // The server must see the stream end when the supervisor does.
        if let Ok(null) = File::options().write(true).open("/dev/null") {
            let _ = rustix::stdio::dup2_stdout(null);
        }
        if let Err(error) = self.wait(supervisor) {
            eprintln!("takeback: cannot watch a sandbox, so it is ended: {error}");
        }
        end_descendants();
        // What is left after a failure is swept by a later server.
        let _ = takeback_shared::entry::remove_entry(scratch);
        std::process::exit(0)
    }

    /// Returns when the supervisor has ended, or should be ended.
    fn wait(&self, supervisor: Pid) -> io::Result<()> {
        let stream = io::stdin();
        let mut deadline: Option<Instant> = None;
        loop {
            let mut watched = vec![PollFd::new(&self.signals, PollFlags::IN)];
            if deadline.is_none() {
                // With no events asked for, only a hang-up is reported, and no input is disturbed.
                watched.push(PollFd::new(&stream, PollFlags::empty()));
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            match poll(&mut watched, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
                Ok(0) => return Ok(()),
                Err(Errno::INTR) => continue,
                result => result?,
            };
            let events =
                |position: usize| watched.get(position).map_or(PollFlags::empty(), PollFd::revents);
            if !events(1).is_empty() {
                deadline = Some(Instant::now() + GRACE);
            }
            if !events(0).is_empty()
                && let Some(grace) = self.grace_after_signal(supervisor)?
            {
                let end = Instant::now() + grace;
                deadline = Some(deadline.map_or(end, |deadline| deadline.min(end)));
            }
        }
    }

    /// Takes one signal. If it asks for the end or tells of the supervisor's, returns the time left.
    fn grace_after_signal(&self, supervisor: Pid) -> io::Result<Option<Duration>> {
        let mut record = [0; size_of::<libc::signalfd_siginfo>()];
        (&self.signals).read_exact(&mut record)?;
        if !record.starts_with(&libc::SIGCHLD.to_ne_bytes()) {
            return Ok(Some(SHORT_GRACE));
        }
        while let Some((child, _)) = process::wait(WaitOptions::NOHANG)? {
            if child == supervisor {
                return Ok(Some(Duration::ZERO));
            }
        }
        Ok(None)
    }
}

/// Orphans come to the keeper, so ending its children until there are none ends everything.
fn end_descendants() {
    while process::wait(WaitOptions::NOHANG).is_ok() {
        let children = children(process::getpid());
        for child in &children {
            let _ = process::kill_process(*child, Signal::KILL);
        }
        for child in children {
            let _ = process::waitpid(Some(child), WaitOptions::empty());
        }
    }
}

fn children(keeper: Pid) -> Vec<Pid> {
    let pid = |text: &str| Pid::from_raw(text.parse().ok()?);
    if let Ok(list) =
        fs::read_to_string(format!("/proc/{0}/task/{0}/children", keeper.as_raw_nonzero()))
    {
        return list.split_whitespace().filter_map(pid).collect();
    }
    // Not every kernel is built with that file.
    let all = procfs::process::all_processes().into_iter().flatten();
    let all = all.filter_map(|process| process.ok()?.stat().ok());
    all.filter(|stat| stat.ppid == keeper.as_raw_pid())
        .filter_map(|stat| Pid::from_raw(stat.pid))
        .collect()
}

fn set_signal_mask(signals: &[i32]) -> io::Result<libc::sigset_t> {
    // SAFETY: the standard library has no signal masks. All zeroes is a valid set, and each call
    // is given pointers to that live value.
    unsafe {
        let mut set = std::mem::zeroed();
        check(libc::sigemptyset(&mut set))?;
        for signal in signals {
            check(libc::sigaddset(&mut set, *signal))?;
        }
        check(libc::sigprocmask(libc::SIG_SETMASK, &set, std::ptr::null_mut()))?;
        Ok(set)
    }
}
