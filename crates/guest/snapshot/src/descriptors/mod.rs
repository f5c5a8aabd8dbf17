//! Lets a frozen copy give up its descriptors, and gives each clone equivalent ones.
//!
//! A copy that kept them would break cells that never fail: a closed pipe would give no end of
//! file, a closed port would stay bound and a lock would stay held.

mod events;
mod files;
mod locks;
mod pipes;
mod sockets;
mod sqlite;

use alloc::format;
use alloc::vec::Vec;

use crate::protocol::Wake;
use crate::report::{Loss, Report};
use crate::sys::{self, Owned, Stat};

/// A clone's own connections to the supervisor.
pub(crate) struct Plumbing {
    pub control: Owned,
    pub output: Owned,
}

/// Every open descriptor of the process.
#[derive(Default)]
pub(crate) struct Table {
    control: Vec<Descriptor>,
    output: Vec<Descriptor>,
    files: files::Files,
    pipes: pipes::Pipes,
    sockets: sockets::Sockets,
    events: events::Events,
    others: Vec<(Descriptor, Vec<u8>)>,
    /// Numbers that hold a placeholder while frozen. Files hold a path handle instead.
    released: Vec<Descriptor>,
}

impl Table {
    /// Runs in the original while its threads are parked, since offsets and queues are shared.
    pub(crate) fn survey(channel: i32, control: i32, output: i32) -> sys::Result<Self> {
        let (control, output) = (sys::fstat(control)?.identity(), sys::fstat(output)?.identity());
        let folder = sys::open(b"/proc/self/fd", sys::O_RDONLY)?;
        let mut table = Self::default();
        for fd in sys::numbered_entries(folder.0)? {
            if fd == folder.0 || fd == channel {
                continue;
            }
            let descriptor = Descriptor::of(fd)?;
            if descriptor.is_reopenable() {
                table.files.add(descriptor);
                continue;
            }
            table.released.push(descriptor);
            match descriptor.stat.mode & FILE_TYPE {
                _ if descriptor.stat.identity() == control => table.control.push(descriptor),
                _ if descriptor.stat.identity() == output => table.output.push(descriptor),
                PIPE => table.pipes.add(descriptor),
                SOCKET => table.sockets.add(descriptor),
                _ => {
                    let name = sys::path_of(fd);
                    if !table.events.add(descriptor, &name) {
                        table.others.push((descriptor, name));
                    }
                }
            }
        }
        Ok(table)
    }

    /// Runs in the copy. Every number stays taken, so no descriptor made later can land on one.
    pub(crate) fn detach(&mut self) -> sys::Result<()> {
        let dead = dead()?;
        self.released.iter().for_each(|descriptor| descriptor.replace(&dead));
        self.files.detach(&dead);
        Ok(())
    }

    /// Runs in a clone that is about to be saved.
    pub(crate) fn note_versions(&mut self) {
        self.files.note_versions();
    }

    /// Runs in a resumed process, whose files were opened anew.
    pub(crate) fn adopt(&mut self) {
        self.files.adopt();
    }

    /// Runs in a clone. Returns the inodes of the files whose handles it disabled.
    pub(crate) fn attach(&self, wake: Wake, plumbing: &Plumbing, report: &mut Report) -> Vec<u64> {
        self.control.iter().for_each(|descriptor| descriptor.replace(&plumbing.control));
        self.output.iter().for_each(|descriptor| descriptor.replace(&plumbing.output));
        let disabled = self.files.attach(wake, report);
        self.pipes.attach(report);
        self.sockets.attach(wake, report);
        for (descriptor, name) in &self.others {
            report.add(Loss::Closed, descriptor.fd, name);
        }
        // Last, as an epoll set refers to the others.
        self.events.attach();
        disabled
    }

    /// Whether a clone can only take over once the process that it replaces is wholly gone.
    pub(crate) fn claims_anything(&self) -> bool {
        self.files.claims_anything() || self.sockets.claims_anything()
    }

    pub(crate) fn write_locked_path(&self) -> Option<&[u8]> {
        self.files.write_locked_path()
    }
}

const FILE_TYPE: u32 = 0o170000;
const PIPE: u32 = 0o010000;
const DEVICE: u32 = 0o020000;
const FOLDER: u32 = 0o040000;
const REGULAR: u32 = 0o100000;
const SOCKET: u32 = 0o140000;

#[derive(Clone, Copy)]
struct Descriptor {
    fd: i32,
    close_on_exec: bool,
    flags: usize,
    stat: Stat,
}

impl Descriptor {
    fn of(fd: i32) -> sys::Result<Self> {
        let close_on_exec = sys::fcntl(fd, sys::F_GETFD, 0)? != 0;
        let flags = sys::fcntl(fd, sys::F_GETFL, 0)?;
        Ok(Self { fd, close_on_exec, flags, stat: sys::fstat(fd)? })
    }

    fn is_reopenable(&self) -> bool {
        /// `/dev/null`, `/dev/zero`, `/dev/urandom` and their kin, which have no state.
        const MEMORY_DEVICES: u64 = 1;
        match self.stat.mode & FILE_TYPE {
            _ if self.flags & sys::O_PATH != 0 => true,
            // Some kernels give epoll sets and the like the mode of a regular file.
            REGULAR => !sys::path_of(self.fd).starts_with(b"anon_inode:"),
            FOLDER => true,
            DEVICE => self.stat.special_device >> 8 == MEMORY_DEVICES,
            _ => false,
        }
    }

    fn is_writable(&self) -> bool {
        self.flags & sys::O_ACCMODE != sys::O_RDONLY
    }

    fn info(&self) -> Vec<u8> {
        sys::read_file(format!("/proc/self/fdinfo/{}", self.fd).as_bytes())
    }

    fn replace(&self, source: &Owned) {
        let _ = sys::duplicate_onto(source.0, self.fd, self.close_on_exec);
    }

    /// Puts `source` on this number, with the status flags that the number had.
    fn restore(&self, source: &Owned) {
        self.replace(source);
        let _ = sys::fcntl(self.fd, sys::F_SETFL, self.flags);
    }

    /// Whether one is a `dup` of the other. `kcmp` would tell, but containers refuse it.
    fn is_duplicate_of(&self, other: &Self) -> bool {
        if self.stat.identity() != other.stat.identity() || self.flags != other.flags {
            return false;
        }
        let _ = sys::fcntl(self.fd, sys::F_SETFL, self.flags ^ sys::O_NONBLOCK);
        let followed = sys::fcntl(other.fd, sys::F_GETFL, 0) != Ok(other.flags);
        let _ = sys::fcntl(self.fd, sys::F_SETFL, self.flags);
        followed
    }
}

/// A descriptor on which every read, write and lock fails. It names a file that is not empty:
/// SQLite deletes, by name, a journal whose descriptor has the size zero.
fn dead() -> sys::Result<Owned> {
    sys::open(DEAD, sys::O_PATH)
}

const DEAD: &[u8] = b"/proc/self/exe";
