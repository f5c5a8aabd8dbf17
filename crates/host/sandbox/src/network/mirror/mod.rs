//! A read-only mirror of the host's package index, for pip and uv in the sandbox.
//!
//! A cell chooses a project's name, and one of the files on that project's page. No other part of
//! its request leaves the host: no method, header, query or body.

mod alias;
mod cache;
mod page;
mod upstream;

use std::collections::BTreeMap;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use anyhow::{Context, ensure};
use http_body_util::{BodyExt, Limited};
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderValue};
use hyper::{Method, Response};
use percent_encoding::percent_decode_str;
use reqwest::Body;
use tokio::sync::Semaphore;
use url::Url;

pub(super) use self::alias::tls;
use self::cache::Cache;
use self::page::{Folder, Links, Page};
pub(super) use self::upstream::MirrorError;
use self::upstream::Upstream;
use super::address::Target;
use super::dial::Dialer;
use super::rules::Rules;
use crate::index::PackageIndex;

/// Where cells find the mirror. pip trusts plain HTTP to any loopback address, and `no_proxy` does
/// not cover this one, so requests for it come to the proxy.
const ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 100);

const MAX_PAGE_BYTES: usize = 64 << 20;
const MAX_PAGES_AT_ONCE: usize = 8;
const MAX_PROJECT_NAME: usize = 100;

/// Shared by all the sandboxes of a server.
pub struct Mirror {
    upstreams: Vec<Upstream>,
    /// By the mirror's path of their page.
    links: Cache<String, Arc<Links>>,
    reading: Arc<Semaphore>,
}

/// A project's page, or a file on it.
struct Wanted<'a> {
    /// Of the source.
    number: usize,
    /// Normalized.
    project: Option<String>,
    file: Option<&'a str>,
    /// As it was asked for, if that was under an alias.
    real_path: Option<&'a str>,
}

impl Mirror {
    /// Also returns the variables that lead pip and uv to it.
    pub fn new(
        index: &PackageIndex,
        rules: &Rules,
        sends_passwords: bool,
    ) -> (Self, BTreeMap<String, String>) {
        let address = |number: usize| format!("http://{ADDRESS}/{number}/");
        let (sources, for_pip) = index.redirected(address);
        let upstream = |source| Upstream::new(source, index, rules, sends_passwords);
        let upstreams: Vec<_> = sources.into_iter().map(upstream).collect();

        let (_, mut for_uv) = index.redirected(|number| match &upstreams[number] {
            upstream if upstream.aliases.is_empty() => address(number),
            upstream => upstream.source.url.to_string(),
        });
        for_uv.trust(upstreams.iter().flat_map(|it| &it.aliases).map(Target::to_string));
        let mut variables = for_pip.variables();
        variables
            .extend(for_uv.variables().into_iter().filter(|(name, _)| name.starts_with("UV_")));
        let reading = Arc::new(Semaphore::new(MAX_PAGES_AT_ONCE));
        (Self { upstreams, links: Cache::new(), reading }, variables)
    }

    pub(super) fn is_at(target: &Target) -> bool {
        *target == Target { host: IpAddr::from(ADDRESS).into(), port: 80 }
    }

    pub(super) fn has_alias(&self, target: &Target) -> bool {
        self.upstreams.iter().any(|upstream| upstream.aliases.contains(target))
    }

    /// Serves `/SOURCE/PROJECT/` and `/SOURCE/PROJECT/FILE`. A `find-links` page has no `PROJECT`.
    /// Under an `alias`, the paths are those of the index itself.
    pub(super) async fn answer(
        &self,
        method: &Method,
        alias: Option<&Target>,
        path: &str,
        takes_json: bool,
        dialer: &Dialer<'_>,
    ) -> Result<Response<Body>, MirrorError> {
        if method != Method::GET && method != Method::HEAD {
            return Err(MirrorError::ReadOnly);
        }
        let path = percent_decode_str(path).decode_utf8_lossy();
        let candidates = match alias {
            Some(alias) => self.parse_under(alias, &path),
            None => Vec::from_iter(self.parse(&path)),
        };
        for wanted in candidates {
            match self.fetch(wanted, takes_json, dialer).await {
                Err(MirrorError::NotFound) => {}
                answer => return answer,
            }
        }
        Err(MirrorError::NotFound)
    }

    async fn fetch(
        &self,
        Wanted { number, project, file, real_path }: Wanted<'_>,
        takes_json: bool,
        dialer: &Dialer<'_>,
    ) -> Result<Response<Body>, MirrorError> {
        let upstream = &self.upstreams[number];
        let (mut url, mut path) = (upstream.source.url.clone(), format!("/{number}/"));
        if let (Some(project), Ok(mut segments)) = (project, url.path_segments_mut()) {
            segments.pop_if_empty().extend([&project[..], ""]);
            path += &format!("{project}/");
        }

        let cached = file.and_then(|file| page::find(&*self.links.get(&path)?, file));
        let url = match cached {
            Some(url) => url,
            None => {
                let takes_json = takes_json || file.is_some();
                let folder = match real_path {
                    Some(_) => Folder(format!("http://{ADDRESS}{path}"), upstream.aliases.clone()),
                    None => Folder(path.clone(), Vec::new()),
                };
                let Page { content_type, text, links } =
                    self.page(upstream, url, folder, takes_json, dialer).await?;
                let found = file.map(|file| page::find(&links, file));
                self.links.insert(path, Arc::new(links));
                let Some(found) = found else { return Ok(reply(content_type, text.into())) };
                found.ok_or(MirrorError::NotFound)?
            }
        };
        // Two indexes on one host may each have a file of this name.
        if real_path.is_some_and(|path| percent_decode_str(url.path()).decode_utf8_lossy() != path)
        {
            return Err(MirrorError::NotFound);
        }
        let response = upstream.get(url, None, dialer).await?;
        Ok(reply("application/octet-stream", response.into()))
    }

    fn parse<'a>(&self, path: &'a str) -> Option<Wanted<'a>> {
        let mut segments = path.split('/').filter(|segment| !segment.is_empty());
        let number: usize = segments.next()?.parse().ok()?;
        let is_index = self.upstreams.get(number)?.source.is_index;
        let project = if is_index { Some(normalize(segments.next()?)?) } else { None };
        let file = segments.next();
        segments.next().is_none().then_some(Wanted { number, project, file, real_path: None })
    }

    /// What a path on an index's own host may stand for.
    fn parse_under<'a>(&self, alias: &Target, path: &'a str) -> Vec<Wanted<'a>> {
        let (parent, name) = path.trim_end_matches('/').rsplit_once('/').unwrap_or_default();
        let mut found = Vec::new();
        for (number, Upstream { source, aliases, .. }) in self.upstreams.iter().enumerate() {
            let wanted = |project: &str, file| {
                Some(Wanted {
                    number,
                    project: Some(normalize(project)?),
                    file,
                    real_path: Some(path),
                })
            };
            let pages = percent_decode_str(source.url.path()).decode_utf8_lossy();
            if !path.ends_with('/') && aliases.contains(alias) {
                found.extend(alias::projects_of(name).filter_map(|it| wanted(it, Some(name))));
            } else if aliases.first() == Some(alias) && pages.trim_end_matches('/') == parent {
                found.extend(wanted(name, None));
            }
        }
        found
    }

    async fn page(
        &self,
        upstream: &Upstream,
        url: Url,
        folder: Folder,
        takes_json: bool,
        dialer: &Dialer<'_>,
    ) -> Result<Page, MirrorError> {
        if let Some(page) = Page::of_one_file(&url, &folder) {
            return Ok(page);
        }
        let accept = format!("{}, text/html;q=0.1", page::JSON);
        let accept = if takes_json { &accept } else { "text/html" };
        let response = upstream.get(url, Some(accept), dialer).await?;
        let failed = |error| MirrorError::Failed(upstream.source.to_string(), error);
        self.read_page(response, folder).await.context("its page cannot be read").map_err(failed)
    }

    async fn read_page(&self, response: reqwest::Response, folder: Folder) -> anyhow::Result<Page> {
        let permit = self.reading.clone().acquire_owned().await?;
        let url = response.url().clone();
        let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
        let is_json = header(CONTENT_TYPE).is_some_and(|kind| kind.starts_with(page::JSON));
        let is_compressed = header(CONTENT_ENCODING) == Some("gzip");
        let body = Limited::new(Body::from(response), MAX_PAGE_BYTES).collect().await;
        let mut bytes = body.map_err(anyhow::Error::from_boxed)?.to_bytes();
        let parse = move || {
            let _permit = permit;
            if is_compressed {
                let (decoder, mut plain) = (flate2::read::GzDecoder::new(&bytes[..]), Vec::new());
                decoder.take(MAX_PAGE_BYTES as u64).read_to_end(&mut plain)?;
                ensure!(plain.len() < MAX_PAGE_BYTES, "it is larger than 64 MiB");
                bytes = plain.into();
            }
            Ok(match is_json {
                true => Page::from_json(&bytes, &url, &folder)?,
                false => Page::from_html(&bytes, &url, &folder),
            })
        };
        tokio::task::spawn_blocking(parse).await?
    }
}

fn reply(content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// As PEP 503 does. None if it is no project's name.
fn normalize(name: &str) -> Option<String> {
    let words: Vec<_> = name.split(['-', '_', '.']).filter(|word| !word.is_empty()).collect();
    let is_name = words.iter().all(|word| word.bytes().all(|byte| byte.is_ascii_alphanumeric()));
    (is_name && !words.is_empty() && name.len() <= MAX_PROJECT_NAME)
        .then(|| words.join("-").to_ascii_lowercase())
}
