//! A system call that waits for the broker, and the way to its caller's memory and files.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::enter::check;

/// The descriptor on which one filter's calls arrive.
pub(super) struct Listener(OwnedFd);

pub(super) struct Call<'a> {
    pub number: libc::c_long,
    pub arguments: [u64; 6],
    /// The caller.
    pub thread: u32,
    id: u64,
    listener: &'a Listener,
}

pub(super) enum Answer {
    /// The kernel is to carry the call out, under Landlock's rules.
    Proceed,
    Value(i32),
    /// Goes to the caller, with `O_CLOEXEC` or with no flag.
    Descriptor(OwnedFd, i32),
}

const LOCATION: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

impl Listener {
    pub(super) fn new(descriptor: OwnedFd) -> Self {
        const WAKE_ON_SAME_PROCESSOR: u64 = 1;
        // SAFETY: rustix does not wrap this request, which reads no memory. It only saves time,
        // and Linux before 6.6 refuses it.
        unsafe {
            let request = libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS;
            libc::ioctl(descriptor.as_raw_fd(), request, WAKE_ON_SAME_PROCESSOR);
        }
        Self(descriptor)
    }

    /// Returns when no process is left under the filter.
    pub(super) fn serve(&self, answer: impl Fn(&Call) -> io::Result<Answer>) {
        loop {
            let mut watched = [PollFd::new(&self.0, PollFlags::IN)];
            let _ = poll(&mut watched, None);
            let events = watched[0].revents();
            if events.contains(PollFlags::IN) {
                // This fails only if the caller has gone or was interrupted.
                let _ = self.receive().and_then(|call| call.reply(answer(&call)));
            } else if events.contains(PollFlags::HUP) {
                return;
            }
        }
    }

    fn receive(&self) -> io::Result<Call<'_>> {
        // SAFETY: all zeroes is a valid request, and the kernel insists on it.
        let mut request: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        self.control(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut request)?;
        let libc::seccomp_notif { id, pid: thread, data, .. } = request;
        Ok(Call { number: data.nr.into(), arguments: data.args, thread, id, listener: self })
    }

    fn control<T>(&self, operation: libc::Ioctl, argument: &mut T) -> io::Result<()> {
        // SAFETY: rustix does not wrap these operations. Each caller passes the structure that its
        // operation is defined to take.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), operation, std::ptr::from_mut(argument)) })
    }
}

impl Call<'_> {
    /// Copies from the caller's memory, as far as that is mapped.
    pub(super) fn read(&self, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let memory = File::open(format!("/proc/{}/mem", self.thread))?;
        // If the caller has gone, its id may by now be a host process's.
        self.listener.control(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { self.id })?;
        Ok(memory.read_at(buffer, address).map_err(|_| Errno::FAULT)?)
    }

    pub(super) fn path(&self, address: u64) -> io::Result<PathBuf> {
        let mut bytes = [0; libc::PATH_MAX as usize];
        let length = self.read(address, &mut bytes)?;
        let end = memchr::memchr(0, &bytes[..length]).ok_or(Errno::NAMETOOLONG)?;
        Ok(OsStr::from_bytes(&bytes[..end]).into())
    }

    /// The path from the root, with its links left as they are.
    pub(super) fn absolute_path(&self, folder: u64, address: u64) -> io::Result<PathBuf> {
        let path = self.path(address)?;
        Ok(if path.is_absolute() { path } else { fs::read_link(self.link_to(folder))?.join(path) })
    }

    /// Where one of the caller's descriptors leads.
    pub(super) fn descriptor(&self, number: u64) -> io::Result<OwnedFd> {
        let opened = rustix::fs::open(self.link_to(number), LOCATION, Mode::empty());
        Ok(opened.map_err(|error| if error == Errno::NOENT { Errno::BADF } else { error })?)
    }

    /// Where a path leads, given as to the calls whose names end in `at`.
    pub(super) fn file(&self, folder: u64, address: u64, flags: u64) -> io::Result<OwnedFd> {
        let has = |flag: i32| flags as i32 & flag != 0;
        let path = self.path(address)?;
        let own = ["/proc/self/fd", "/dev/fd"].map(|folder| path.strip_prefix(folder).ok());
        let own = own.into_iter().flatten().find_map(|number| number.to_str()?.parse().ok());
        let is_folder_itself = path == Path::new("") && has(libc::AT_EMPTY_PATH);
        if let Some(number) = own.or(is_folder_itself.then_some(folder)) {
            return self.descriptor(number);
        }
        let folder =
            self.descriptor(if path.is_absolute() { libc::AT_FDCWD as u64 } else { folder })?;
        let mut flags = LOCATION;
        flags.set(OFlags::NOFOLLOW, has(libc::AT_SYMLINK_NOFOLLOW));
        // Through /proc, this process could reach what others have open, and their file trees.
        Ok(rustix::fs::openat2(folder, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)?)
    }

    fn link_to(&self, descriptor: u64) -> String {
        match descriptor as i32 {
            libc::AT_FDCWD => format!("/proc/{}/cwd", self.thread),
            number => format!("/proc/{}/fd/{number}", self.thread),
        }
    }

    fn reply(&self, answer: io::Result<Answer>) -> io::Result<()> {
        let mut response = libc::seccomp_notif_resp { id: self.id, val: 0, error: 0, flags: 0 };
        match answer {
            Ok(Answer::Proceed) => response.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
            Ok(Answer::Value(value)) => response.val = value.into(),
            Ok(Answer::Descriptor(file, flags)) => {
                let mut request = libc::seccomp_notif_addfd {
                    id: self.id,
                    flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
                    srcfd: file.as_raw_fd() as u32,
                    newfd: 0,
                    newfd_flags: flags as u32,
                };
                let sent = self.listener.control(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request);
                return sent.or_else(|error| self.reply(Err(error)));
            }
            Err(error) => response.error = -error.raw_os_error().unwrap_or(libc::EACCES),
        }
        self.listener.control(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response)
    }
}
