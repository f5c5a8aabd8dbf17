//! The sandbox for machines that refuse user namespaces: what it may touch, and what it lacks.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, ensure};
use takeback_wire::plan::{LANDLOCK_UNIX_SOCKETS, Walls};

use super::view::DEVICES;
use crate::protect::{self, Protection};
use crate::{Bind, GUEST_WORKSPACE};

/// With no file tree of its own, a sandbox needs the host's copies of these.
const ALSO_READ: [&str; 5] =
    ["/proc", "/etc/passwd", "/etc/group", "/etc/hosts", "/etc/nsswitch.conf"];

/// Before this version, a cell could empty any of the user's files.
const LANDLOCK_TRUNCATE: u32 = 3;
const LANDLOCK_PORTS: u32 = 4;
const LANDLOCK_SIGNALS: u32 = 6;

/// Why the local sandbox runs on Landlock and seccomp alone.
#[derive(Clone, Debug)]
pub(super) struct Fallback {
    /// How the machine refused.
    reason: String,
    /// How to get the full sandbox.
    fix: String,
    landlock: u32,
}

impl Fallback {
    /// Fails if the kernel cannot do this much either.
    pub(super) fn new(reason: String, program: &Path) -> anyhow::Result<Self> {
        let (landlock, fix) = (landlock_version(), fix(program));
        ensure!(
            landlock >= LANDLOCK_TRUNCATE,
            "this machine refuses user namespaces ({reason}), and lacks the Landlock of Linux 6.2 \
             that would stand in for them. {fix} Inside a container or virtual machine that holds \
             nothing else, --sandbox none will do."
        );
        Ok(Self { reason, fix, landlock })
    }

    /// What is weaker than in the full sandbox, on this kernel.
    fn weaknesses(&self) -> Vec<&'static str> {
        let before = |version| self.landlock < version;
        [
            (true, "cells see the names and command lines of the host's processes"),
            (
                true,
                "cells can tell which host paths exist, and change the modes and times of yours",
            ),
            (true, "/dev/shm is the host's, and only the supervisor limits processes"),
            (before(LANDLOCK_PORTS), "cells can connect to this machine's TCP servers"),
            (before(LANDLOCK_SIGNALS), "cells can signal your other processes"),
            (true, "the workspace keeps its host path, not /app; use TMPDIR, not /tmp"),
            (!before(LANDLOCK_PORTS), "cells cannot connect to their own TCP servers"),
            (before(LANDLOCK_UNIX_SOCKETS), "cells have no Unix sockets, but for pairs"),
        ]
        .into_iter()
        .filter_map(|(applies, weakness)| applies.then_some(weakness))
        .collect()
    }
}

impl fmt::Display for Fallback {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "This machine refuses user namespaces ({}), so the sandbox is a weaker one, of \
             Landlock and seccomp:\n- {}\n{}",
            self.reason,
            self.weaknesses().join("\n- "),
            self.fix
        )
    }
}

/// Landlock rules that give a sandbox `own` folders and `shared` ones, less what is protected.
pub(super) fn walls(
    scratch: &Path,
    own: (Vec<PathBuf>, Vec<PathBuf>),
    shared: &[Bind],
    protected: &[(PathBuf, Protection)],
) -> anyhow::Result<Walls> {
    let (mut read, mut write) = own;
    read.extend(ALSO_READ.map(PathBuf::from));
    write.extend(DEVICES.iter().map(PathBuf::from));
    for bind in shared {
        let covers = protect::covers(bind, protected)?;
        let mut kept = covers.into_iter().filter(|cover| cover.protection != Protection::Pinned);
        if !bind.writable {
            let hidden: Vec<_> = kept.map(|cover| cover.host).collect();
            read.extend(all_but(&bind.host, &hidden));
        } else if let Some(cover) = kept.next() {
            anyhow::bail!(
                "'{}' must be kept from cells, but lies in '{}', and without user namespaces a \
                 folder can only be shared whole. Move one of them, or see `takeback doctor`.",
                cover.host.display(),
                bind.host.display()
            );
        } else {
            write.push(bind.host.clone());
        }
    }
    Ok(Walls::Landlock { scratch: scratch.to_owned(), read, write })
}

/// Stands in for a mount with a link in the workspace.
pub(super) fn link(bind: &Bind, workspace: &Path) -> anyhow::Result<()> {
    if bind.guest == bind.host {
        return Ok(());
    }
    let name = bind.guest.strip_prefix(GUEST_WORKSPACE).with_context(|| {
        format!(
            "without user namespaces, '{}' can only be bound to its own path or to one in the \
             workspace; see `takeback doctor`",
            bind.host.display()
        )
    })?;
    let link = workspace.join(name);
    if fs::read_link(&link).is_ok_and(|target| target == bind.host) {
        return Ok(());
    }
    let folder = link.parent().unwrap_or(workspace);
    ensure!(protect::resolve(folder) == folder, "'{}' holds a symbolic link", folder.display());
    // A full sandbox leaves an empty mount point here.
    let _ = fs::remove_dir(&link);
    fs::create_dir_all(folder)
        .and_then(|()| symlink(&bind.host, &link))
        .with_context(|| format!("cannot make the link '{}'", link.display()))
}

/// Landlock can only allow, so a folder with something hidden in it is given piece by piece.
fn all_but(path: &Path, hidden: &[PathBuf]) -> Vec<PathBuf> {
    if !hidden.iter().any(|hidden| hidden.starts_with(path)) {
        return vec![path.to_owned()];
    }
    if hidden.iter().any(|hidden| hidden == path) {
        return Vec::new();
    }
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let real = entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()));
    real.flat_map(|entry| all_but(&entry.path(), hidden)).collect()
}

fn fix(program: &Path) -> String {
    let is = |setting: &str, value: &str| {
        fs::read_to_string(Path::new("/proc/sys").join(setting)).is_ok_and(|v| v.trim() == value)
    };
    if ["/.dockerenv", "/run/.containerenv"].iter().any(|mark| Path::new(mark).exists()) {
        "For the full sandbox, start this container with --security-opt seccomp=unconfined \
         --security-opt apparmor=unconfined --security-opt systempaths=unconfined."
            .into()
    } else if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        format!(
            "For the full sandbox, put `abi <abi/4.0>, profile takeback \"{}\" flags=(unconfined) \
             {{ userns, }}` in /etc/apparmor.d/takeback and run `sudo apparmor_parser -r` on that \
             file, or use --sandbox docker.",
            program.display()
        )
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "For the full sandbox, run `sudo sysctl kernel.unprivileged_userns_clone=1`.".into()
    } else if is("user/max_user_namespaces", "0") {
        "For the full sandbox, run `sudo sysctl user.max_user_namespaces=10000`.".into()
    } else {
        "For the full sandbox, allow unprivileged user namespaces, or use --sandbox docker.".into()
    }
}

/// The kernel's Landlock version, or 0 if it has none.
#[allow(unsafe_code)]
fn landlock_version() -> u32 {
    const ASK_FOR_VERSION: u32 = 1;
    // SAFETY: the crate keeps this number to itself. With this flag, the call reads no memory.
    let answer = unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, std::ptr::null::<u8>(), 0, ASK_FOR_VERSION)
    };
    answer.try_into().unwrap_or(0)
}
