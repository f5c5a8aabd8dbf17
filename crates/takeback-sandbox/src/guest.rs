//! The kernel's environment variables, which are the same on every back end.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::{PackageIndex, Settings};

const SYSTEM_PROGRAMS: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The name of the account that cells run as.
pub(crate) const USER: &str = "takeback";

/// Where things are, as the kernel sees them.
pub(crate) struct Places<'a> {
    /// The virtual environment that `pip install` writes to.
    pub layer: &'a Path,
    /// Folders of commands, to come between the layer's and the system's.
    pub programs: Vec<PathBuf>,
    pub home: &'a Path,
    pub temporary: &'a Path,
    pub certificates: Option<&'a Path>,
}

/// The whole environment. Nothing in it comes from the server's own but pip's index settings.
pub(crate) fn environment(
    places: &Places,
    settings: &Settings,
    index: &PackageIndex,
) -> BTreeMap<String, String> {
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let mut programs = vec![text(&places.layer.join("bin"))];
    programs.extend(places.programs.iter().map(|folder| text(folder)));
    programs.push(SYSTEM_PROGRAMS.to_owned());

    let mut variables = index.variables(settings.index_credentials);
    let mut set = |name: &str, value: String| variables.insert(name.to_owned(), value);
    set("PATH", programs.join(":"));
    set("VIRTUAL_ENV", text(places.layer));
    set("HOME", text(places.home));
    set("TMPDIR", text(places.temporary));
    set("USER", USER.into());
    set("LANG", "C.UTF-8".into());
    set("PIP_DISABLE_PIP_VERSION_CHECK", "1".into());
    set("PIP_NO_INPUT", "1".into());
    // The home folder goes with the sandbox, so a cache in it would only double the disk used.
    set("PIP_NO_CACHE_DIR", "1".into());
    if let Some(certificates) = places.certificates {
        for name in ["PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"] {
            set(name, text(certificates));
        }
    }
    variables.extend(settings.environment.clone());
    variables
}
