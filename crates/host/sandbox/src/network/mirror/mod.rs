//! A read-only mirror of the host's package index, for pip and uv in the sandbox.
//!
//! A cell chooses a project's name, and one of the files on that project's page. No other part of
//! its request leaves the host: no method, header, query or body.

mod cache;
mod page;
mod upstream;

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

use self::cache::Cache;
use self::page::{Links, Page};
pub(super) use self::upstream::MirrorError;
use self::upstream::Upstream;
use super::address::Target;
use super::dial::Dialer;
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

impl Mirror {
    /// Also returns the settings that lead an installer to it.
    pub fn new(index: &PackageIndex, sends_passwords: bool) -> (Self, PackageIndex) {
        let (sources, mirrored) = index.redirected(|number| format!("http://{ADDRESS}/{number}/"));
        let upstream = |source| Upstream::new(source, index, sends_passwords);
        let mirror = Self {
            upstreams: sources.into_iter().map(upstream).collect(),
            links: Cache::new(),
            reading: Arc::new(Semaphore::new(MAX_PAGES_AT_ONCE)),
        };
        (mirror, mirrored)
    }

    pub(super) fn is_at(target: &Target) -> bool {
        *target == Target { host: IpAddr::from(ADDRESS).into(), port: 80 }
    }

    /// Serves `/SOURCE/PROJECT/` and `/SOURCE/PROJECT/FILE`. A `find-links` page has no `PROJECT`.
    pub(super) async fn answer(
        &self,
        method: &Method,
        path: &str,
        takes_json: bool,
        dialer: &Dialer<'_>,
    ) -> Result<Response<Body>, MirrorError> {
        if method != Method::GET && method != Method::HEAD {
            return Err(MirrorError::ReadOnly);
        }
        let path = percent_decode_str(path).decode_utf8_lossy();
        let (number, project, file) = self.parse(&path).ok_or(MirrorError::NotFound)?;
        let upstream = &self.upstreams[number];
        let (mut url, mut folder) = (upstream.source.url.clone(), format!("/{number}/"));
        if let (Some(project), Ok(mut segments)) = (project, url.path_segments_mut()) {
            segments.pop_if_empty().extend([&project[..], ""]);
            folder += &format!("{project}/");
        }

        let cached = file.and_then(|file| page::find(&*self.links.get(&folder)?, file));
        let url = match cached {
            Some(url) => url,
            None => {
                let takes_json = takes_json || file.is_some();
                let Page { content_type, text, links } =
                    self.page(upstream, url, folder.clone(), takes_json, dialer).await?;
                let found = file.map(|file| page::find(&links, file));
                self.links.insert(folder, Arc::new(links));
                let Some(found) = found else { return Ok(reply(content_type, text.into())) };
                found.ok_or(MirrorError::NotFound)?
            }
        };
        let response = upstream.get(url, None, dialer).await?;
        Ok(reply("application/octet-stream", response.into()))
    }

    /// The source's number, the project's normalized name, and the file.
    fn parse<'a>(&self, path: &'a str) -> Option<(usize, Option<String>, Option<&'a str>)> {
        let mut segments = path.split('/').filter(|segment| !segment.is_empty());
        let number: usize = segments.next()?.parse().ok()?;
        let is_index = self.upstreams.get(number)?.source.is_index;
        let project = if is_index { Some(normalize(segments.next()?)?) } else { None };
        let file = segments.next();
        segments.next().is_none().then_some((number, project, file))
    }

    async fn page(
        &self,
        upstream: &Upstream,
        url: Url,
        folder: String,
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

    async fn read_page(&self, response: reqwest::Response, folder: String) -> anyhow::Result<Page> {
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
