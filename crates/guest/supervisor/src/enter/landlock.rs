//! The walls for a machine that refuses user namespaces.

use std::path::PathBuf;

use anyhow::ensure;
use landlock::{
    ABI, Access, AccessFs, AccessNet, NetPort, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetStatus, Scope, path_beneath_rules,
};

/// The newest rights that these rules were written for. An older kernel enforces those it knows.
const RIGHTS: ABI = ABI::V9;

/// The kernel's Landlock version, or 0 if it has none.
pub(super) fn version() -> u32 {
    const ASK_FOR_VERSION: u32 = 1;
    // SAFETY: the crate keeps this number to itself. With this flag, the call reads no memory.
    let answer = unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, std::ptr::null::<u8>(), 0, ASK_FOR_VERSION)
    };
    answer.try_into().unwrap_or(0)
}

pub(super) fn restrict(read: &[PathBuf], write: &[PathBuf], proxy_port: u16) -> anyhow::Result<()> {
    let everything = AccessFs::from_all(RIGHTS);
    // Semaphores live in the host's /dev/shm. They can be used by name, but not listed.
    let by_name = AccessFs::ReadFile
        | AccessFs::WriteFile
        | AccessFs::Truncate
        | AccessFs::MakeReg
        | AccessFs::RemoveFile;
    let status = Ruleset::default()
        .handle_access(everything)?
        .handle_access(AccessNet::ConnectTcp)?
        .scope(Scope::Signal | Scope::AbstractUnixSocket)?
        .create()?
        .add_rules(path_beneath_rules(read, AccessFs::from_read(RIGHTS)))?
        .add_rules(path_beneath_rules(write, everything))?
        .add_rules(path_beneath_rules(["/dev/shm"], by_name))?
        .add_rule(NetPort::new(proxy_port, AccessNet::ConnectTcp))?
        .restrict_self()?;
    ensure!(status.ruleset != RulesetStatus::NotEnforced, "this kernel does not enforce Landlock");
    Ok(())
}
