//! The package index that the host's pip is set to use.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use url::Url;

const DEFAULT_INDEX: &str = "https://pypi.org/simple";

/// The options of pip that hold addresses, and uv's variable for each, with its separator.
const LOCATIONS: [(&str, &str, &str); 3] = [
    ("index-url", "UV_INDEX_URL", " "),
    ("extra-index-url", "UV_EXTRA_INDEX_URL", " "),
    ("find-links", "UV_FIND_LINKS", ","),
];

/// The options of pip that say where packages come from.
const OPTIONS: [&str; 8] = [
    "index-url",
    "extra-index-url",
    "find-links",
    "no-index",
    "trusted-host",
    "cert",
    "timeout",
    "retries",
];

/// The host pip's index options, from its configuration files and variables.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PackageIndex {
    options: BTreeMap<String, String>,
}

/// An index or a `find-links` page that is on the network. It prints as its host and port alone,
/// since a path may hold a token.
pub(crate) struct Source {
    /// Without the login.
    pub url: Url,
    /// The user and the password.
    pub login: Option<(String, String)>,
    pub is_index: bool,
}

impl PackageIndex {
    pub fn of_host() -> Self {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let read = |path: PathBuf| match takeback_shared::text::read(&path) {
            Err(error) if path.is_file() => {
                tracing::warn!("Ignoring pip's settings in '{}': {error}", path.display());
                None
            }
            text => text.ok(),
        };
        Self::read(configuration_files(variable).into_iter().filter_map(read), variable)
    }

    /// Each `host:port` that packages come from.
    pub fn hosts(&self) -> Vec<String> {
        let hosts = self.redirected(|_| String::new()).0.into_iter().map(|each| each.to_string());
        hosts.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    pub fn without_passwords(&self) -> Self {
        self.map_locations(|_, address| {
            Some(Source::parse(address, true).map_or(address.into(), |source| source.url.into()))
        })
    }

    /// For a sandbox that sees none of the host's folders.
    pub fn without_folders(&self) -> Self {
        self.with_links(|address| folder(address).is_none())
    }

    /// The options as the variables of pip and uv, but for `cert`, which names a host file.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let joined = |option: &str| self.values(option).collect::<Vec<_>>().join(" ");
        let options = self.options.keys().filter(|option| **option != "cert");
        let mut variables: BTreeMap<_, _> =
            options.map(|option| (variable_name(option), joined(option))).collect();
        // Where pip warns of a missing folder, uv fails.
        let present = self.with_links(|address| folder(address).is_none_or(|path| path.exists()));
        for (option, name, separator) in LOCATIONS {
            let addresses = present.values(option).collect::<Vec<_>>();
            variables.insert(name.to_owned(), addresses.join(separator));
        }
        variables.insert("UV_INSECURE_HOST".to_owned(), joined("trusted-host"));
        // uv gives up after 30 seconds unless it is told otherwise, and takes only whole ones.
        let timeout = joined("timeout").parse::<u32>().ok().filter(|seconds| *seconds > 30);
        variables.extend(timeout.map(|seconds| ("UV_HTTP_TIMEOUT".into(), seconds.to_string())));
        variables.retain(|_, value| !value.is_empty());
        variables
    }

    /// The sources on the network, and these settings with `address(n)` in place of source `n`.
    pub(crate) fn redirected(&self, address: impl Fn(usize) -> String) -> (Vec<Source>, Self) {
        let (mut whole, mut sources) = (self.clone(), Vec::new());
        whole.options.insert("index-url".to_owned(), self.address().to_owned());
        let redirected = whole.map_locations(|option, original| {
            let is_index = option != "find-links";
            match Source::parse(original, is_index) {
                _ if is_index && self.is_off() => None,
                Some(source) => {
                    sources.push(source);
                    Some(address(sources.len() - 1))
                }
                // A mistyped address may hold a password, and without any, pip would use PyPI.
                None => Some(folder(original).map_or("mistyped-address", |_| original).to_owned()),
            }
        });
        (sources, redirected)
    }

    /// The certificates that pip trusts, if the host names any.
    pub fn certificates(&self) -> Option<PathBuf> {
        let variables = ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"];
        let named = self.options.get("cert").map(PathBuf::from).into_iter();
        named
            .chain(variables.into_iter().filter_map(std::env::var_os).map(PathBuf::from))
            .find_map(|path| path.canonicalize().ok().filter(|path| path.is_file()))
    }

    pub(crate) fn set_certificates(&mut self, path: &str) {
        self.options.insert("cert".to_owned(), path.to_owned());
    }

    /// Turns off the check of these hosts' certificates.
    pub(crate) fn trust(&mut self, hosts: impl Iterator<Item = String>) {
        let trusted = self.options.entry("trusted-host".to_owned()).or_default();
        // uv compares the port as it is written, and an address leaves out the usual one.
        trusted.extend(hosts.map(|host| format!(" {}", host.trim_end_matches(":443"))));
    }

    /// Host folders that serve as an index or hold wheels.
    pub(crate) fn folders(&self) -> Vec<PathBuf> {
        let addresses = LOCATIONS.into_iter().flat_map(|(option, ..)| self.values(option));
        addresses.filter_map(folder).filter(|path| path.is_absolute() && path.is_dir()).collect()
    }

    pub(crate) fn address(&self) -> &str {
        self.options.get("index-url").map_or(DEFAULT_INDEX, String::as_str)
    }

    pub(crate) fn is_off(&self) -> bool {
        let on = |value: &str| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase());
        self.values("no-index").any(on)
    }

    pub(crate) fn values(&self, option: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.options.get(option).into_iter().flat_map(|value| value.split_whitespace())
    }

    /// Keeps only some of the `find-links`. An index stays, or PyPI would take its place.
    fn with_links(&self, keep: impl Fn(&str) -> bool) -> Self {
        self.map_locations(|option, old| (option != "find-links" || keep(old)).then(|| old.into()))
    }

    /// Replaces each address, or drops it. `change` is given its option too.
    fn map_locations(&self, mut change: impl FnMut(&str, &str) -> Option<String>) -> Self {
        let mut options = self.options.clone();
        for (option, ..) in LOCATIONS {
            let changed: Vec<_> =
                self.values(option).filter_map(|old| change(option, old)).collect();
            options.insert(option.to_owned(), changed.join(" "));
        }
        options.retain(|_, value| !value.is_empty());
        Self { options }
    }

    /// Later files override earlier ones, `[install]` overrides `[global]`, and variables win.
    fn read(
        files: impl Iterator<Item = impl AsRef<str>>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Self {
        let entries: BTreeMap<_, _> = files.flat_map(|text| parse_ini(text.as_ref())).collect();
        let mut options = BTreeMap::new();
        for option in OPTIONS {
            let names = match option {
                "timeout" => vec![option, "default-timeout"],
                _ => vec![option],
            };
            let in_section = |section: &str| {
                names.iter().find_map(|name| entries.get(&format!("{section}.{name}")).cloned())
            };
            let value = (names.iter().find_map(|name| variable(&variable_name(name))))
                .or_else(|| in_section("install"))
                .or_else(|| in_section("global"));
            if let Some(value) = value.filter(|value| !value.trim().is_empty()) {
                options.insert(option.to_owned(), value.trim().to_owned());
            }
        }
        Self { options }
    }
}

impl Source {
    /// None unless it is an HTTP or HTTPS address.
    pub(crate) fn parse(address: &str, is_index: bool) -> Option<Self> {
        let mut url = Url::parse(address).ok().filter(|url| url.scheme().starts_with("http"))?;
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let login = (decode(url.username()), decode(url.password().unwrap_or_default()));
        url.set_username("").and_then(|()| url.set_password(None)).ok()?;
        Some(Self {
            url,
            login: Some(login).filter(|login| *login != Default::default()),
            is_index,
        })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (host, port) = (self.url.host_str(), self.url.port_or_known_default());
        write!(formatter, "{}:{}", host.unwrap_or_default(), port.unwrap_or_default())
    }
}

/// The path that an address names, if it is not on the network.
fn folder(address: &str) -> Option<PathBuf> {
    match Url::parse(address) {
        Ok(url) => url.to_file_path().ok().filter(|_| url.scheme() == "file"),
        Err(_) => {
            (address.starts_with('/') || !address.contains([':', '@'])).then(|| address.into())
        }
    }
}

/// pip's files, weakest first.
fn configuration_files(variable: impl Fn(&str) -> Option<String>) -> Vec<PathBuf> {
    let chosen = variable("PIP_CONFIG_FILE").map(PathBuf::from);
    if chosen.as_ref().is_some_and(|path| path.as_os_str() == "/dev/null") {
        return Vec::new();
    }
    let shared = variable("XDG_CONFIG_DIRS").unwrap_or_else(|| "/etc/xdg".into());
    let mut files: Vec<_> =
        std::env::split_paths(&shared).map(|d| d.join("pip/pip.conf")).collect();
    files.push("/etc/pip.conf".into());
    if !chosen.as_ref().is_some_and(|path| path.exists())
        && let Some(home) = std::env::home_dir()
    {
        let own = variable("XDG_CONFIG_HOME").map_or_else(|| home.join(".config"), PathBuf::from);
        files.extend([home.join(".pip/pip.conf"), own.join("pip/pip.conf")]);
    }
    files.extend(chosen);
    files
}

/// Each `section.key` with its value, as Python's `configparser` reads them.
fn parse_ini(text: &str) -> Vec<(String, String)> {
    let mut entries: Vec<(String, String)> = Vec::new();
    let mut section = "";
    let mut key_indent = None;
    for raw in text.lines() {
        let line = raw.trim();
        let indent = raw.len() - raw.trim_start().len();
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        if key_indent.is_some_and(|key_indent| indent > key_indent)
            && let Some((_, value)) = entries.last_mut()
        {
            value.extend([" ", line]);
        } else if let Some((name, _)) = line.strip_prefix('[').and_then(|l| l.split_once(']')) {
            (section, key_indent) = (name, None);
        } else if let Some((key, value)) = line.split_once(['=', ':']) {
            let key = key.trim().trim_start_matches("--").to_lowercase().replace('_', "-");
            entries.push((format!("{section}.{key}"), value.trim().to_owned()));
            key_indent = Some(indent);
        }
    }
    entries
}

fn variable_name(option: &str) -> String {
    format!("PIP_{}", option.to_uppercase().replace('-', "_"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(files: &[&str]) -> PackageIndex {
        PackageIndex::read(files.iter(), |_| None)
    }

    #[test]
    fn a_mirror_replaces_the_default() {
        let index = read(&["[global]\r\nIndex_URL = https://mirror.example/simple\r\n\
             extra-index-url =\r\n  http://a.example:8080/\r\n  # old\r\n  https://b.example/\r\n"]);
        assert_eq!(index.hosts(), ["a.example:8080", "b.example:443", "mirror.example:443"]);
    }

    #[test]
    fn variables_beat_install_which_beats_global() {
        let files = ["[install]\nindex-url: https://a.example", "[global]\nindex-url=https://b"];
        assert_eq!(read(&files).address(), "https://a.example");
        let variable = |name: &str| (name == "PIP_INDEX_URL").then(|| "https://c".to_owned());
        assert_eq!(PackageIndex::read(files.iter(), variable).address(), "https://c");
    }

    #[test]
    fn credentials_stay_out_unless_asked_for() {
        let index = read(&["[global]\nindex-url = https://me:p@ss@mirror.example/a@b"]);
        let variables = index.without_passwords().variables();
        assert_eq!(variables["PIP_INDEX_URL"], "https://mirror.example/a@b");
        assert!(index.variables()["UV_INDEX_URL"].contains("me:p@ss@"));
    }

    #[test]
    fn a_bad_index_neither_shows_its_password_nor_gives_way_to_pypi() {
        for address in ["'https://me:hush@a.example'", "https://me:x hush@a.example", "/missing"] {
            let index = read(&[&format!("[global]\nindex-url = {address}")]).without_folders();
            let (sources, mirrored) = index.redirected(|_| "http://mirror".to_owned());
            let variables = mirrored.variables();
            assert!(sources.is_empty(), "{address}");
            assert_eq!(variables["PIP_INDEX_URL"], variables["UV_INDEX_URL"]);
            assert!(!variables["PIP_INDEX_URL"].contains("hush"), "{address}");
        }
    }

    #[test]
    fn no_index_needs_no_host() {
        assert!(read(&["[global]\nno-index = True"]).hosts().is_empty());
    }
}
