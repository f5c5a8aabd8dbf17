//! A project's page in the simple repository API (PEP 503 and 691), as JSON or HTML.
//!
//! A page is written anew from the fields that installers need, so that nothing else in it, such as
//! an address with a token, reaches the sandbox. Nothing here touches the network.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;

use html5gum::{Token, Tokenizer};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;

use crate::network::address::Target;

pub(super) const JSON: &str = "application/vnd.pypi.simple.v1+json";
pub(super) const HTML: &str = "text/html; charset=utf-8";

/// Where each file of a page comes from, by the file's name.
pub(super) type Links = HashMap<String, Link>;

pub(super) struct Link {
    url: Url,
    has_metadata: bool,
}

/// The mirror's address for a page's files, and the hosts on which a file keeps its own.
pub(super) struct Folder(pub String, pub Vec<Target>);

impl Folder {
    fn link(&self, name: &str, url: &Url) -> String {
        let Self(folder, aliases) = self;
        let path = percent_decode_str(url.path()).decode_utf8_lossy();
        // A query is a signature, which cells must not see, and which would expire in a lock file.
        let keeps_address = Target::of(url).is_some_and(|host| aliases.contains(&host))
            && url.query().is_none()
            && path.rsplit('/').next() == Some(name);
        let hash = hash_fragment(url);
        match keeps_address {
            true => format!("{}{}{hash}", url.origin().ascii_serialization(), url.path()),
            false => format!("{folder}{name}{hash}"),
        }
    }
}

/// A page for the sandbox, whose links all lead to the mirror.
pub(super) struct Page {
    pub content_type: &'static str,
    pub text: String,
    pub links: Links,
}

impl Page {
    /// `url` is where the page came from.
    pub(super) fn from_json(bytes: &[u8], url: &Url, folder: &Folder) -> serde_json::Result<Self> {
        let mut project: Project = serde_json::from_slice(bytes)?;
        let mut links = Links::new();
        project.files.retain_mut(|file| {
            let Ok(url) = url.join(&file.url) else { return false };
            file.url = folder.link(&file.filename, &url);
            let mut metadata =
                [&file.core_metadata, &file.dist_info_metadata].into_iter().flatten();
            let has_metadata = metadata.any(|value| *value != false);
            add(&mut links, &file.filename, Link { url, has_metadata })
        });
        project.meta.retain(|key, _| key == "api-version");
        Ok(Self { content_type: JSON, text: serde_json::to_string(&project)?, links })
    }

    pub(super) fn from_html(bytes: &[u8], url: &Url, folder: &Folder) -> Self {
        let (mut page, mut base) = (Self::empty(), None);
        for token in Tokenizer::new(bytes) {
            let Ok(Token::StartTag(tag)) = token else { continue };
            let attribute = |name: &'static str| {
                Some((name, str::from_utf8(&tag.attributes.get(name.as_bytes())?.value).ok()?))
            };
            let Some((_, href)) = attribute("href") else { continue };
            match (&tag.name[..], base.as_ref().unwrap_or(url).join(href)) {
                (b"base", Ok(url)) if base.is_none() => base = Some(url),
                (b"a", Ok(url)) => {
                    let attributes: Vec<_> = ATTRIBUTES.into_iter().filter_map(attribute).collect();
                    page.add_anchor(url, &attributes, folder);
                }
                _ => {}
            }
        }
        page
    }

    /// For a `find-links` address that is itself a package. None if it is not.
    pub(super) fn of_one_file(url: &Url, folder: &Folder) -> Option<Self> {
        let mut page = Self::empty();
        page.add_anchor(url.clone(), &[], folder);
        Some(page).filter(|page| !page.links.is_empty())
    }

    fn empty() -> Self {
        Self { content_type: HTML, text: "<!DOCTYPE html>\n".to_owned(), links: Links::new() }
    }

    fn add_anchor(&mut self, url: Url, attributes: &[(&str, &str)], folder: &Folder) {
        let segment = url.path().rsplit('/').next().unwrap_or_default();
        let name = percent_decode_str(segment).decode_utf8_lossy().into_owned();
        let link = folder.link(&name, &url).replace('&', "&amp;");
        let has_metadata = attributes.iter().any(|(name, _)| name.ends_with("-metadata"));
        if add(&mut self.links, &name, Link { url, has_metadata }) {
            let _ = write!(self.text, "<a href=\"{link}\"");
            for (name, value) in attributes {
                let value = value.replace('&', "&amp;").replace('"', "&quot;");
                let value = value.replace('<', "&lt;").replace('>', "&gt;");
                let _ = write!(self.text, " {name}=\"{value}\"");
            }
            let _ = writeln!(self.text, ">{name}</a>");
        }
    }
}

/// The address of a file that the page names, or of its metadata (PEP 658).
pub(super) fn find(links: &Links, name: &str) -> Option<Url> {
    let Some(name) = name.strip_suffix(".metadata") else {
        return links.get(name).map(|link| link.url.clone());
    };
    let mut url = links.get(name).filter(|link| link.has_metadata)?.url.clone();
    url.set_path(&format!("{}.metadata", url.path()));
    Some(url)
}

const ARCHIVES: [&str; 8] =
    [".whl", ".tar.gz", ".zip", ".tgz", ".tar", ".tar.bz2", ".tbz", ".tar.xz"];
const ATTRIBUTES: [&str; 6] = [
    "data-core-metadata",
    "data-dist-info-metadata",
    "data-requires-python",
    "data-size",
    "data-upload-time",
    "data-yanked",
];

#[derive(Serialize, Deserialize)]
struct Project {
    #[serde(default)]
    meta: BTreeMap<String, Value>,
    #[serde(default)]
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    versions: Option<Vec<String>>,
    files: Vec<File>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct File {
    filename: String,
    url: String,
    #[serde(default)]
    hashes: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    core_metadata: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    dist_info_metadata: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    requires_python: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    upload_time: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    yanked: Option<Value>,
}

/// Takes only packages, since a page may also link to whatever else the password opens. Of two
/// with one name, the first counts.
fn add(links: &mut Links, name: &str, link: Link) -> bool {
    let is_taken = ARCHIVES.iter().any(|ending| name.ends_with(ending))
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-+!".contains(&byte))
        && ["http", "https"].contains(&link.url.scheme())
        && !links.contains_key(name);
    if is_taken {
        links.insert(name.to_owned(), link);
    }
    is_taken
}

/// Such as `#sha256=…`, which the installer checks.
fn hash_fragment(url: &Url) -> String {
    let is_word = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let is_hash = |(name, digest): (&str, &str)| {
        (name == "md5" || name.starts_with("sha")) && is_word(name) && is_word(digest)
    };
    let mut parts = url.fragment().unwrap_or_default().split('&');
    let hash = parts.find(|part| part.split_once('=').is_some_and(is_hash));
    hash.map(|hash| format!("#{hash}")).unwrap_or_default()
}
