//! The sandbox for machines that refuse user namespaces: what it may touch, and what it lacks.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, bail, ensure};
use takeback_wire::plan::{LANDLOCK_PORTS, LANDLOCK_UNIX_SOCKETS, Landlock};

use super::view::DEVICES;
use crate::protect::{self, Protection};
use crate::{Bind, GUEST_WORKSPACE};

/// With no file tree of its own, a sandbox needs the host's copies of these.
const ALSO_READ: [&str; 4] = ["/etc/passwd", "/etc/group", "/etc/hosts", "/etc/nsswitch.conf"];

/// Before this version, a cell could empty any of the user's files.
const LANDLOCK_TRUNCATE: u32 = 3;

/// Lowers the version of Landlock, to try what an older kernel would do.
const ABI_VARIABLE: &str = "TAKEBACK_LANDLOCK_ABI";

/// What this kernel has in place of namespaces.
#[derive(Clone, Copy, Debug)]
pub(super) struct Kernel {
    /// The version of Landlock, or 0 if there is none.
    landlock: u32,
    /// Whether the keeper may read the memory of the processes under it.
    allows_tracing: bool,
}

/// Why a sandbox runs on Landlock and seccomp alone.
#[derive(Clone, Debug)]
pub(super) struct Fallback {
    kernel: Kernel,
    /// How the machine refused namespaces, and how to get them. None if they were not asked for.
    refusal: Option<(String, String)>,
}

impl Kernel {
    pub(super) fn of_host() -> Self {
        let cap = std::env::var(ABI_VARIABLE).ok().and_then(|text| text.parse().ok());
        Self {
            landlock: landlock_version().min(cap.unwrap_or(u32::MAX)),
            allows_tracing: !["2", "3"].contains(&setting("kernel/yama/ptrace_scope").trim()),
        }
    }

    /// What it lacks for walls that hold, if anything.
    pub(super) fn lack(self) -> Option<&'static str> {
        if self.landlock < LANDLOCK_PORTS {
            return Some("lacks the Landlock of Linux 6.7");
        }
        (!self.allows_tracing).then_some("has kernel.yama.ptrace_scope above 1")
    }
}

impl Fallback {
    /// For `--sandbox landlock`, which accepts walls that are weak.
    pub(super) fn chosen(kernel: Kernel) -> anyhow::Result<Self> {
        ensure!(
            kernel.landlock >= LANDLOCK_TRUNCATE,
            "--sandbox landlock needs Linux 6.2 or later, with Landlock turned on; use --sandbox \
             local or --sandbox docker"
        );
        Ok(Self { kernel, refusal: None })
    }

    /// For a machine that has refused namespaces. Fails unless the walls would hold without them.
    pub(super) fn forced(kernel: Kernel, reason: String, program: &Path) -> anyhow::Result<Self> {
        let fix = fix(program);
        let Some(lack) = kernel.lack() else {
            return Ok(Self { kernel, refusal: Some((reason, fix)) });
        };
        let otherwise = match kernel.landlock {
            LANDLOCK_TRUNCATE.. => {
                format!("Or accept with --sandbox landlock that {}.", leaks(kernel).join("; "))
            }
            _ => "Inside a container or virtual machine that holds nothing else, --sandbox none \
                  will do."
                .to_owned(),
        };
        bail!(
            "this machine refuses user namespaces ({reason}) and {lack}, so it cannot keep cells \
             from the host.\n{fix}\n{otherwise}"
        )
    }

    /// Rules that give a sandbox its `own` paths and the `shared` ones, less what is protected.
    pub(super) fn rules(
        &self,
        (mut read, mut write): (Vec<PathBuf>, Vec<PathBuf>),
        shared: &[Bind],
        protected: &[(PathBuf, Protection)],
    ) -> anyhow::Result<Landlock> {
        read.extend(ALSO_READ.map(PathBuf::from));
        for bind in shared {
            let covers = protect::covers(bind, protected)?.into_iter();
            let mut kept = covers.filter(|cover| cover.protection != Protection::Pinned);
            if !bind.writable {
                let hidden: Vec<_> = kept.map(|cover| cover.host).collect();
                read.extend(all_but(&bind.host, &hidden));
            } else if let Some(cover) = kept.next() {
                bail!(
                    "'{}' must be kept from cells, but lies in '{}', and without user namespaces a \
                     folder can only be shared whole. Move one of them, or see `takeback doctor`.",
                    cover.host.display(),
                    bind.host.display()
                );
            } else {
                write.push(bind.host.clone());
            }
        }
        let devices = DEVICES.iter().map(PathBuf::from).collect();
        let (abi, is_weak) = (self.kernel.landlock, self.kernel.lack().is_some());
        Ok(Landlock { abi, is_weak, read, write, devices })
    }
}

impl fmt::Display for Fallback {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let landlock = self.kernel.landlock;
        let differences = [
            (true, "the workspace keeps its host path, not /app; use TMPDIR, not /tmp"),
            (
                true,
                "cells can tell whether a host path exists, and only the supervisor limits processes",
            ),
            (landlock >= LANDLOCK_PORTS, "cells cannot connect to their own TCP servers"),
            (landlock < LANDLOCK_UNIX_SOCKETS, "cells have no Unix sockets, but for pairs"),
        ];
        let mut lines = leaks(self.kernel);
        lines.extend(differences.into_iter().filter_map(|(applies, line)| applies.then_some(line)));
        let lines = lines.join("\n- ");
        match &self.refusal {
            None => write!(formatter, "The walls are Landlock and seccomp:\n- {lines}"),
            Some((reason, fix)) => write!(
                formatter,
                "This machine refuses user namespaces ({reason}), so the walls are Landlock and \
                 seccomp:\n- {lines}\n{fix}"
            ),
        }
    }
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

/// What cells can do to the host behind weak walls.
fn leaks(kernel: Kernel) -> Vec<&'static str> {
    let is_weak = kernel.lack().is_some();
    let all = [
        (is_weak, "cells can read the command lines of the host's processes"),
        (is_weak, "cells can change the modes and times of your files, and share your /dev/shm"),
        (kernel.landlock < LANDLOCK_PORTS, "cells can connect to this machine's TCP servers"),
    ];
    all.into_iter().filter_map(|(applies, leak)| applies.then_some(leak)).collect()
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
    let is = |name: &str, value: &str| setting(name).trim() == value;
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

fn setting(name: &str) -> String {
    fs::read_to_string(Path::new("/proc/sys").join(name)).unwrap_or_default()
}

#[allow(unsafe_code)]
fn landlock_version() -> u32 {
    const ASK_FOR_VERSION: u32 = 1;
    // SAFETY: the crate keeps this number to itself. With this flag, the call reads no memory.
    let answer = unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, std::ptr::null::<u8>(), 0, ASK_FOR_VERSION)
    };
    answer.try_into().unwrap_or(0)
}
