//! Builds the sandbox's file tree and moves into it.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, ensure};
use rustix::fs::{FileType, Mode, OFlags, StatVfsMountFlags, fstat, mkdirat, openat, symlinkat};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, UnmountFlags};
use takeback_wire::plan::{Access, Content, Step};

use super::{Refused, check};

const BLANK_FILE: &str = "/run/blank-file";
const BLANK_FOLDER: &str = "/run/blank-folder";
const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

pub(super) fn build(root: &Path, steps: &[Step], is_root: bool) -> anyhow::Result<()> {
    fs::create_dir(root)?;
    mount::mount("tmpfs", root, "tmpfs", INERT, c"mode=755,size=1m")
        .context(Refused("mount in a user namespace"))?;
    let tree = Tree::open(root)?;
    rustix::fs::chmod(name(&tree.reach(BLANK_FILE.as_ref(), Missing::File)?), Mode::empty())?;
    // Empty, not forbidden: git gives up if it may not look for its settings in /usr/local/etc.
    tree.reach(BLANK_FOLDER.as_ref(), Missing::Folder)?;
    steps.iter().try_for_each(|step| tree.apply(step))?;
    if is_root {
        tree.seal_proc().context("cannot protect /proc")?;
    }
    rustix::process::fchdir(&tree.root)?;
    rustix::process::pivot_root(".", ".").context(Refused("change the root folder"))?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(mount::mount_remount("/", INERT | MountFlags::BIND | MountFlags::RDONLY, "")?)
}

/// A sandbox's file tree.
struct Tree {
    root: OwnedFd,
}

/// What to make where a path does not exist.
#[derive(Clone, Copy, PartialEq)]
enum Missing {
    File,
    Folder,
    Nothing,
}

impl Tree {
    /// Moves to `/proc/self/fd`, so that a descriptor's number is its path.
    fn open(root: &Path) -> io::Result<Self> {
        let root = rustix::fs::open(root, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        std::env::set_current_dir("/proc/self/fd")?;
        Ok(Self { root })
    }

    fn apply(&self, step: &Step) -> anyhow::Result<()> {
        self.put(step).with_context(|| format!("cannot set up '{}'", step.guest.display()))
    }

    fn put(&self, Step { guest, content }: &Step) -> anyhow::Result<()> {
        let fresh = |kind: &str, flags: MountFlags, options: &CStr| {
            let target = self.reach(guest, Missing::Folder)?;
            anyhow::Ok(mount::mount(kind, name(&target), kind, flags, options)?)
        };
        match content {
            Content::Host { path, access } => {
                let missing = if path.is_dir() { Missing::Folder } else { Missing::File };
                self.bind(path, guest, missing, *access)
            }
            Content::Pinned(access) => {
                let source = self.reach(guest, Missing::Nothing)?;
                self.bind(name(&source).as_ref(), guest, Missing::Nothing, *access)
            }
            Content::Masked => {
                let is_folder = kind(&self.reach(guest, Missing::Nothing)?)?.is_dir();
                let blank = if is_folder { BLANK_FOLDER } else { BLANK_FILE };
                let source = self.reach(blank.as_ref(), Missing::Nothing)?;
                self.bind(name(&source).as_ref(), guest, Missing::Nothing, Access::Read)
            }
            Content::Link(target) => {
                let folder = self.reach(guest.parent().context("no parent")?, Missing::Folder)?;
                Ok(symlinkat(target, folder, guest.file_name().context("no name")?)?)
            }
            Content::Text(text) => {
                let file = self.reach(guest, Missing::File)?;
                Ok(File::create(name(&file))?.write_all(text.as_bytes())?)
            }
            Content::Processes => fresh("proc", INERT | MountFlags::NOEXEC, c"")
                .context(Refused("mount a fresh /proc")),
            Content::Terminals => {
                let options = c"newinstance,ptmxmode=0666,mode=620,max=256";
                fresh("devpts", MountFlags::NOSUID | MountFlags::NOEXEC, options)
            }
            Content::SharedMemory { size } => {
                fresh("tmpfs", INERT, &CString::new(format!("mode=1777,size={size}"))?)
            }
        }
    }

    /// The host's root owns the machine-wide files in `/proc`, and needs no capability to read
    /// the private ones or to write settings such as `core_pattern`.
    fn seal_proc(&self) -> anyhow::Result<()> {
        let proc = self.reach("/proc".as_ref(), Missing::Nothing)?;
        for entry in fs::read_dir(name(&proc))? {
            let entry = entry?;
            let is_process = entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit);
            if is_process || entry.file_type()?.is_symlink() {
                continue;
            }
            let content = match entry.metadata()?.permissions().mode() & 0o004 {
                0 => Content::Masked,
                _ => Content::Pinned(Access::Read),
            };
            self.apply(&Step { guest: Path::new("/proc").join(entry.file_name()), content })?;
        }
        Ok(())
    }

    fn bind(
        &self,
        source: &Path,
        guest: &Path,
        missing: Missing,
        access: Access,
    ) -> anyhow::Result<()> {
        mount::mount_bind_recursive(source, name(&self.reach(guest, missing)?))?;
        // The first descriptor still names what lies beneath the new mount.
        Ok(restrict(&self.reach(guest, Missing::Nothing)?, access)?)
    }

    /// Opens a guest path and follows no link: one that a cell left in the workspace would lead
    /// into the host's tree.
    fn reach(&self, guest: &Path, missing: Missing) -> anyhow::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let mut current = self.root.try_clone()?;
        let mut parts = guest.strip_prefix("/")?.iter().peekable();
        while let Some(part) = parts.next() {
            current = match openat(&current, part, flags, Mode::empty()) {
                Err(Errno::NOENT) if missing != Missing::Nothing => {
                    let made = if missing == Missing::File && parts.peek().is_none() {
                        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                        openat(&current, part, flags, Mode::from(0o644)).map(drop)
                    } else {
                        mkdirat(&current, part, Mode::from(0o755))
                    };
                    // Another sandbox may share the workspace.
                    made.or_else(|error| if error == Errno::EXIST { Ok(()) } else { Err(error) })?;
                    openat(&current, part, flags, Mode::empty())?
                }
                result => result?,
            };
            ensure!(!kind(&current)?.is_symlink(), "'{}' is a symbolic link", part.display());
        }
        Ok(current)
    }
}

/// Sets the flags of a mount and of those below it.
fn restrict(target: &OwnedFd, access: Access) -> io::Result<()> {
    // A device can be written on a read-only mount, but its owner cannot change its mode.
    let (attributes, flags) = match access {
        Access::Read => {
            (libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NODEV, MountFlags::RDONLY | INERT)
        }
        Access::Write => (libc::MOUNT_ATTR_NODEV, INERT),
        Access::Device => (libc::MOUNT_ATTR_RDONLY, MountFlags::RDONLY | MountFlags::NOSUID),
    };
    let request: [u64; 4] = [attributes | libc::MOUNT_ATTR_NOSUID, 0, 0, 0];
    // SAFETY: rustix does not wrap this call. `request` has the layout of `struct mount_attr`,
    // and is only read.
    let result = check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            target.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH | libc::AT_RECURSIVE,
            request.as_ptr(),
            size_of_val(&request),
        )
    });
    match result {
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => remount(target, flags),
        result => result,
    }
}

/// The way before Linux 5.12, which reaches one mount only and must repeat the host's flags.
fn remount(target: &OwnedFd, mut flags: MountFlags) -> io::Result<()> {
    let present = rustix::fs::fstatvfs(target)?.f_flag;
    flags.set(MountFlags::NOEXEC, present.contains(StatVfsMountFlags::NOEXEC));
    if present.contains(StatVfsMountFlags::RDONLY) {
        flags |= MountFlags::RDONLY;
    }
    Ok(mount::mount_remount(name(target), flags | MountFlags::BIND, "")?)
}

fn kind(file: &OwnedFd) -> io::Result<FileType> {
    Ok(FileType::from_raw_mode(fstat(file)?.st_mode))
}

/// A path for calls that take no descriptor.
fn name(file: &OwnedFd) -> String {
    file.as_raw_fd().to_string()
}
