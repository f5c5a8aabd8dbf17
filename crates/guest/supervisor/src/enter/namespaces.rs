//! Makes the namespaces, and gives up all power over them.

use std::fs;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::Context;
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{self, Resource, Rlimit};
use rustix::thread::{self, UnshareFlags};
use rustix::time::ClockId;
use takeback_wire::plan::{GUEST_ID, Step, USER};

use super::{Refused, check, mounts};

/// Once its ids have wrapped around, Linux does not hand out the lowest ones again.
const RESERVED_PIDS: u32 = 300;

/// Enters a user namespace, and makes the next child the first process of a pid namespace.
pub(super) fn create() -> anyhow::Result<()> {
    let (user, group) = (process::geteuid().as_raw(), process::getegid().as_raw());
    unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWPID)
        .context(Refused("make a user namespace"))?;
    fs::write("/proc/self/setgroups", "deny")
        .and_then(|()| fs::write("/proc/self/uid_map", format!("{GUEST_ID} {user} 1")))
        .and_then(|()| fs::write("/proc/self/gid_map", format!("{GUEST_ID} {group} 1")))
        .context(Refused("map ids in a user namespace"))?;
    // Not every kernel has this namespace. A resume then mends the deadlines that it can find.
    let _ = keep_time_across_boots();
    Ok(())
}

/// In that child: makes the other namespaces and fills them.
pub(super) fn furnish(
    scratch: &Path,
    steps: &[Step],
    processes: u32,
    is_root: bool,
) -> anyhow::Result<()> {
    separate()?;
    limit_processes(processes, is_root).context("cannot limit the number of processes")?;
    mounts::build(&scratch.join("root"), steps, is_root)
}

/// Makes the other namespaces, and leaves them empty.
pub(super) fn separate() -> anyhow::Result<()> {
    let others = UnshareFlags::NEWNS | UnshareFlags::NEWNET | UnshareFlags::NEWIPC;
    unshare(others | UnshareFlags::NEWUTS).context(Refused("make namespaces"))?;
    // This one only hides the names of the host's control groups, and not every kernel has it.
    let _ = unshare(UnshareFlags::NEWCGROUP);
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .context(Refused("mount in a user namespace"))?;
    rustix::system::sethostname(USER.as_bytes())?;
    raise_loopback().context(Refused("set up a network namespace"))
}

/// Gives the next child a monotonic clock that counts from a fixed day, and not from the boot. In
/// a session that is resumed after a reboot, it then goes on as if the process had only slept.
fn keep_time_across_boots() -> io::Result<()> {
    const OFFSETS: &str = "/proc/self/timens_offsets";
    /// The start of 2026. An earlier day would cost `time.perf_counter`'s float its nanoseconds.
    const START: i128 = 1_767_225_600 * BILLION;
    const BILLION: i128 = 1_000_000_000;
    let read = |clock| {
        let time = rustix::time::clock_gettime(clock);
        i128::from(time.tv_sec) * BILLION + i128::from(time.tv_nsec)
    };
    // The first line is the monotonic clock's, where we are in such a namespace ourselves.
    let ours = fs::read_to_string(OFFSETS)?;
    let ours = ours.split_whitespace().skip(1).take(2).flat_map(str::parse::<i128>);
    let ours = ours.fold(0, |sum, part| sum * BILLION + part);
    let offset = ours + read(ClockId::Realtime) - START - read(ClockId::Monotonic);
    unshare(UnshareFlags::NEWTIME)?;
    let (seconds, nanoseconds) = (offset.div_euclid(BILLION), offset.rem_euclid(BILLION));
    fs::write(OFFSETS, format!("{} {seconds} {nanoseconds}", libc::CLOCK_MONOTONIC))
}

fn limit_processes(limit: u32, is_root: bool) -> io::Result<()> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let version = kernel_version(&release);
    // Before 5.14 this counted all of the user's processes, and not just the namespace's.
    if version >= (5, 14) {
        let most = process::getrlimit(Resource::Nproc).maximum.unwrap_or(u64::MAX);
        let limit = Some(most.min(limit.into()));
        process::setrlimit(Resource::Nproc, Rlimit { current: limit, maximum: limit })?;
    }
    // Root is exempt from that. Before 6.14 this file set the limit of the whole machine.
    if is_root && version >= (6, 14) {
        let highest = limit.saturating_add(RESERVED_PIDS).to_string();
        if let Err(error) = fs::write("/proc/sys/kernel/pid_max", highest) {
            eprintln!("takeback: only the supervisor limits processes (pid_max: {error})");
        }
        // Until then, the lowest ids would be handed out on top of the limit.
        let _ = fs::write("/proc/sys/kernel/ns_last_pid", RESERVED_PIDS.to_string());
    }
    Ok(())
}

fn kernel_version(release: &str) -> (u32, u32) {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|n| n.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: the danger is in unsharing descriptors between threads, and only namespace flags
    // are passed, by a process with one thread.
    Ok(unsafe { thread::unshare_unsafe(flags) }?)
}

fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: rustix does not wrap this request. All zeroes is a valid `ifreq`, which is the type
    // that the request reads.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_RUNNING) as _;
        check(libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request))
    }
}

#[cfg(test)]
mod tests {
    use super::kernel_version;

    #[test]
    fn releases_compare_as_numbers() {
        assert!(kernel_version("6.8.0-45-generic") < (6, 14));
        assert_eq!(kernel_version("6.14-rc1"), (6, 14));
        assert_eq!(kernel_version("unknown"), (0, 0));
    }
}
