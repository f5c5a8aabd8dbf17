//! What the operator chose, for all the sandboxes of one back end.

use std::collections::BTreeMap;
use std::path::{Component, PathBuf};
use std::str::FromStr;

use anyhow::{bail, ensure};

/// How a back end sets up its sandboxes.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// An interpreter to use with its packages. It is never changed.
    pub python: Option<PathBuf>,
    /// Requirements to install beside IPython, such as `pandas>=2`.
    pub packages: Vec<String>,
    /// Variables to add to the kernel's environment.
    pub environment: BTreeMap<String, String>,
    pub binds: Vec<Bind>,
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
