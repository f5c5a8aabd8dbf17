//! The files and ports that a sandbox may touch where there are no user namespaces.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::Context;
use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, NetPort, Ruleset, RulesetAttr, RulesetCreatedAttr,
    Scope, path_beneath_rules,
};
use takeback_wire::plan::{LANDLOCK_PORTS, LANDLOCK_UNIX_SOCKETS, Landlock};

use super::check;

/// Whose rules these are. The cells' lie on top of the supervisor's.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layer {
    Supervisor,
    Cells,
}

pub(super) fn ruleset(
    rules: &Landlock,
    layer: Layer,
    shared_memory: &Path,
    proxy_port: u16,
) -> anyhow::Result<OwnedFd> {
    // Later versions have rights that these rules were not written for.
    let abi = ABI::from(rules.abi.min(LANDLOCK_UNIX_SOCKETS) as i32);
    let (everything, reading) = (AccessFs::from_all(abi), AccessFs::from_read(abi));
    // A rule cannot name processes that are yet to start, so cells ask the broker for these files.
    let proc = match layer == Layer::Cells && !rules.is_weak {
        true => BitFlags::from(AccessFs::ReadDir),
        false => reading,
    };
    // The broker opens files here too, so nothing may be made but plain files.
    let shared_memory = if rules.is_weak { Path::new("/dev/shm") } else { shared_memory };
    let plain_files = AccessFs::ReadFile
        | AccessFs::WriteFile
        | AccessFs::Truncate
        | AccessFs::MakeReg
        | AccessFs::RemoveFile;

    let mut ruleset = Ruleset::default().handle_access(everything)?;
    let has_ports = rules.abi >= LANDLOCK_PORTS;
    if has_ports {
        ruleset = ruleset.handle_access(AccessNet::ConnectTcp)?;
    }
    if !Scope::from_all(abi).is_empty() {
        ruleset = ruleset.scope(Scope::from_all(abi))?;
    }
    let mut ruleset = ruleset
        .create()?
        .add_rules(path_beneath_rules(&rules.read, reading))?
        .add_rules(path_beneath_rules(rules.write.iter().chain(&rules.devices), everything))?
        .add_rules(path_beneath_rules(["/proc"], proc))?
        .add_rules(path_beneath_rules([shared_memory], plain_files))?;
    if has_ports {
        ruleset = ruleset.add_rule(NetPort::new(proxy_port, AccessNet::ConnectTcp))?;
    }
    Option::from(ruleset).context("this kernel does not enforce Landlock")
}

/// Confines this thread and all that it starts. It may be called between `fork` and `exec`.
pub(super) fn restrict(ruleset: BorrowedFd) -> io::Result<()> {
    // SAFETY: the crate cannot use a ruleset that another program made. The call reads no memory.
    check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })
}
