//! The layout and variables that a kernel finds, which are the same on every back end.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Context;
use takeback_wire::SetAsideFolder;
use takeback_wire::plan::USER;

use crate::{Guest, Settings};

pub(crate) const PROGRAM: &str = "/opt/takeback/bin/takeback";
pub(crate) const ENVIRONMENT: &str = "/opt/takeback/environment";
pub(crate) const LAYER: &str = "/opt/takeback/python";
pub(crate) const CERTIFICATES: &str = "/opt/takeback/certificates.pem";
/// Where a sandbox that has no folder of the host's keeps its set-aside copies.
pub(crate) const POD_SET_ASIDE: &str = "/set-aside";
pub(crate) const HOME: &str = "/home/takeback";

const SYSTEM_PROGRAMS: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Names a guest that was built alone, to run in place of this program.
const GUEST_VARIABLE: &str = "TAKEBACK_GUEST";

/// The host's path of the program that runs inside sandboxes.
pub(crate) fn program() -> anyhow::Result<PathBuf> {
    match std::env::var_os(GUEST_VARIABLE).map(PathBuf::from) {
        Some(path) => path.canonicalize().with_context(|| {
            format!("cannot use '{}', which {GUEST_VARIABLE} names", path.display())
        }),
        None => std::env::current_exe().context("cannot find takeback's own program"),
    }
}

/// Where things are, as the kernel sees them.
pub(crate) struct Places {
    /// The virtual environment that `pip install` writes to.
    pub layer: PathBuf,
    /// Folders of commands, to come between the layer's and the system's.
    pub programs: Vec<PathBuf>,
    pub home: PathBuf,
    pub temporary: PathBuf,
    pub certificates: Option<PathBuf>,
}

impl Places {
    /// The places in a sandbox that has a file tree of its own.
    pub(crate) fn standard(has_certificates: bool) -> Self {
        Self {
            layer: LAYER.into(),
            programs: vec![Path::new(ENVIRONMENT).join("bin")],
            home: HOME.into(),
            temporary: "/tmp".into(),
            certificates: has_certificates.then(|| CERTIFICATES.into()),
        }
    }

    /// None of the variables comes from the server's own.
    pub(crate) fn guest(&self, workspace: &Path, settings: &Settings) -> Guest {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let mut programs = vec![text(&self.layer.join("bin"))];
        programs.extend(self.programs.iter().map(|folder| text(folder)));
        programs.push(SYSTEM_PROGRAMS.to_owned());

        let mut environment = BTreeMap::new();
        let mut set = |name: &str, value: String| environment.insert(name.to_owned(), value);
        set("PATH", programs.join(":"));
        set("VIRTUAL_ENV", text(&self.layer));
        set("HOME", text(&self.home));
        set("TMPDIR", text(&self.temporary));
        set("USER", USER.into());
        set("LANG", "C.UTF-8".into());
        set("PIP_DISABLE_PIP_VERSION_CHECK", "1".into());
        set("PIP_NO_INPUT", "1".into());
        // The home folder goes with the sandbox, so a cache in it would only double the disk used.
        set("PIP_NO_CACHE_DIR", "1".into());
        // Its cache and the layer are two mounts, so it would warn that it cannot link.
        set("UV_LINK_MODE", "copy".into());
        if let Some(certificates) = &self.certificates {
            for name in ["PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"] {
                set(name, text(certificates));
            }
        }
        environment.extend(settings.environment.clone());
        Guest {
            python: self.layer.join("bin/python"),
            workspace: workspace.to_owned(),
            home: self.home.clone(),
            set_aside: SetAsideFolder::Pod(POD_SET_ASIDE.into()),
            environment,
        }
    }
}
