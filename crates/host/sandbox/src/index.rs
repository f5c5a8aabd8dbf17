//! The package index that the host's pip is set to use.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use url::Url;

/// pip's default index, and the host that serves its files.
const DEFAULT_INDEX: (&str, &str) = ("https://pypi.org/simple", "files.pythonhosted.org");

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

impl PackageIndex {
    pub fn of_host() -> Self {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let files = configuration_files(variable).into_iter();
        let texts: Vec<_> = files.filter_map(|path| std::fs::read(path).ok()).collect();
        Self::read(texts.iter().map(|bytes| String::from_utf8_lossy(bytes)), variable)
    }

    /// Each `host:port` that `pip install` needs to reach.
    pub fn hosts(&self) -> Vec<String> {
        let mut addresses: Vec<_> = self.values("find-links").collect();
        if !self.is_off() {
            addresses.push(self.address());
            addresses.extend(self.values("extra-index-url"));
        }
        let default = Url::parse(DEFAULT_INDEX.0).ok();
        let mut hosts = Vec::new();
        for url in addresses.into_iter().filter_map(|address| Url::parse(address).ok()) {
            if let (Some(host), Some(port)) = (url.host_str(), url.port_or_known_default()) {
                hosts.push(format!("{host}:{port}"));
                if default.as_ref().is_some_and(|default| default.host() == url.host()) {
                    hosts.push(format!("{}:443", DEFAULT_INDEX.1));
                }
            }
        }
        hosts.sort();
        hosts.dedup();
        hosts
    }

    /// The options as pip's variables, but for `cert`, which names a host file.
    pub fn variables(&self, credentials: bool) -> BTreeMap<String, String> {
        let options = self.options.keys().filter(|option| **option != "cert");
        options
            .map(|option| {
                let values = self.values(option).map(|value| match credentials {
                    true => value.to_owned(),
                    false => without_credentials(value),
                });
                (variable_name(option), values.collect::<Vec<_>>().join(" "))
            })
            .collect()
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

    /// Host folders that serve as an index or hold wheels.
    pub(crate) fn folders(&self) -> Vec<PathBuf> {
        let options = ["index-url", "extra-index-url", "find-links"];
        let values = options.into_iter().flat_map(|option| self.values(option));
        values
            .filter_map(|value| match Url::parse(value) {
                Ok(url) => url.to_file_path().ok(),
                Err(_) => Some(PathBuf::from(value)),
            })
            .filter(|path| path.is_absolute() && path.is_dir())
            .collect()
    }

    pub(crate) fn address(&self) -> &str {
        self.options.get("index-url").map_or(DEFAULT_INDEX.0, String::as_str)
    }

    pub(crate) fn is_off(&self) -> bool {
        let on = |value: &str| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase());
        self.values("no-index").any(on)
    }

    pub(crate) fn values(&self, option: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.options.get(option).into_iter().flat_map(|value| value.split_whitespace())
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
    for raw in text.trim_start_matches('\u{feff}').lines() {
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

fn without_credentials(address: &str) -> String {
    let Some((scheme, rest)) = address.split_once("://") else { return address.to_owned() };
    let authority = rest.split('/').next().unwrap_or_default();
    let start = authority.rfind('@').map_or(0, |at| at + 1);
    format!("{scheme}://{}", &rest[start..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(files: &[&str]) -> PackageIndex {
        PackageIndex::read(files.iter(), |_| None)
    }

    #[test]
    fn the_default_index_brings_its_file_host() {
        assert_eq!(read(&[]).hosts().len(), 2);
    }

    #[test]
    fn a_mirror_replaces_the_default() {
        let index = read(&["\u{feff}[global]\r\nIndex_URL = https://mirror.example/simple\r\n\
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
        assert_eq!(index.variables(false)["PIP_INDEX_URL"], "https://mirror.example/a@b");
        assert!(index.variables(true)["PIP_INDEX_URL"].contains("me:p@ss@"));
    }

    #[test]
    fn no_index_needs_no_host() {
        assert!(read(&["[global]\nno-index = True"]).hosts().is_empty());
    }
}
