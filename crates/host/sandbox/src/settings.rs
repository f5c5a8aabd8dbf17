//! What the operator chose, for all the sandboxes of one back end.

use std::collections::BTreeMap;
use std::path::{Component, PathBuf};
use std::str::FromStr;

use anyhow::{bail, ensure};

/// How a back end sets up its sandboxes.
#[derive(Clone, Debug)]
pub struct Settings {
    /// An interpreter to use with its packages. It is never changed.
    pub python: Option<PathBuf>,
    /// Requirements to install beside IPython, such as `pandas>=2`.
    pub packages: Vec<String>,
    /// Variables to add to the kernel's environment.
    pub environment: BTreeMap<String, String>,
    pub binds: Vec<Bind>,
    /// The limit in bytes that the supervisor enforces.
    pub memory: Option<u64>,
    /// The number of processes and threads that the supervisor allows.
    pub processes: u32,
    /// Host paths that a sandbox can neither read nor change, wherever they lie.
    pub hidden: Vec<PathBuf>,
    /// Host paths that a sandbox cannot change, wherever they lie.
    pub read_only: Vec<PathBuf>,
    /// Those of the two that the server opens again when they are replaced, such as the policy.
    pub reopened: Vec<PathBuf>,
}

/// A host file or folder shown inside the sandbox, written `HOST:GUEST[:ro]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bind {
    /// Absolute, with no symbolic link in it.
    pub host: PathBuf,
    pub guest: PathBuf,
    pub writable: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            python: None,
            packages: Vec::new(),
            environment: BTreeMap::new(),
            binds: Vec::new(),
            memory: None,
            processes: 1024,
            hidden: Vec::new(),
            read_only: Vec::new(),
            reopened: Vec::new(),
        }
    }
}

impl Settings {
    /// The limit that the operating system enforces. It lies above the supervisor's, which then
    /// has room to start the processes that a restore needs.
    pub fn hard_process_limit(&self) -> u32 {
        self.processes.saturating_mul(2)
    }

    /// The same for memory, where a container gives one. It counts `/dev/shm` too.
    pub fn hard_memory_limit(&self) -> Option<u64> {
        Some(self.memory?.saturating_add(self.shared_memory()).saturating_add(256 << 20))
    }

    /// The size of `/dev/shm`, whose files belong to no process and so escape the supervisor.
    pub fn shared_memory(&self) -> u64 {
        self.memory.map_or(1 << 30, |memory| (memory / 2).max(1 << 20))
    }
}

impl Bind {
    pub(crate) fn read_only(host: impl Into<PathBuf>, guest: impl Into<PathBuf>) -> Self {
        Self { host: host.into(), guest: guest.into(), writable: false }
    }

    pub(crate) fn writable(host: impl Into<PathBuf>, guest: impl Into<PathBuf>) -> Self {
        Self { writable: true, ..Self::read_only(host, guest) }
    }
}

impl FromStr for Bind {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (host, guest, writable) = match text.split(':').collect::<Vec<_>>()[..] {
            [host, guest] | [host, guest, "rw"] => (host, guest, true),
            [host, guest, "ro"] => (host, guest, false),
            _ => bail!("expected HOST:GUEST or HOST:GUEST:ro"),
        };
        ensure!(!host.is_empty() && !guest.is_empty(), "expected HOST:GUEST or HOST:GUEST:ro");
        // As in ipybox, a relative guest path lies in the workspace.
        let guest: PathBuf =
            PathBuf::from(crate::GUEST_WORKSPACE).join(guest).components().collect();
        ensure!(
            guest.parent().is_some() && !guest.components().any(|c| c == Component::ParentDir),
            "the guest path '{}' must lie below / and hold no '..'",
            guest.display()
        );
        ensure!(
            guest.as_os_str() != crate::GUEST_WORKSPACE,
            "use --workspace to choose the folder that is seen as {}",
            crate::GUEST_WORKSPACE
        );
        let host = match (host.strip_prefix("~/"), std::env::home_dir()) {
            (Some(rest), Some(home)) => home.join(rest),
            _ => PathBuf::from(host),
        };
        match host.canonicalize() {
            Ok(host) => Ok(Self { host, guest, writable }),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => bail!(
                "the host path '{}' does not exist; check its spelling, or make it first",
                host.display()
            ),
            Err(error) => bail!("cannot use the host path '{}': {error}", host.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bind_is_writable_unless_marked() {
        let bind: Bind = "/usr:/data/".parse().unwrap();
        assert_eq!(bind, Bind { host: "/usr".into(), guest: "/data".into(), writable: true });
        assert!(!"/usr:/data:ro".parse::<Bind>().unwrap().writable);
    }

    #[test]
    fn a_relative_guest_path_lies_in_the_workspace() {
        assert_eq!("/usr:data".parse::<Bind>().unwrap().guest, PathBuf::from("/app/data"));
    }

    #[test]
    fn a_bad_bind_names_its_fault() {
        for (text, fault) in [
            ("/usr", "HOST:GUEST"),
            ("/usr:", "HOST:GUEST"),
            ("/usr:/data:rx", "HOST:GUEST:ro"),
            ("/usr:/", "below /"),
            ("/usr:../etc", "'..'"),
            ("/usr:/app", "--workspace"),
            ("/no/such/folder:/data", "/no/such/folder"),
        ] {
            let error = text.parse::<Bind>().unwrap_err().to_string();
            assert!(error.contains(fault), "{text}: {error}");
        }
    }
}
