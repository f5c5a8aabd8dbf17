//! A read-only mirror of the host's package index, for pip and uv in the sandbox.
//!
//! A cell chooses a project's name, and one of the files on that project's page. No other part of
//! its request leaves the host: no method, header, query or body.

mod page;

use std::collections::HashMap;
use std::hash::Hash;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use http_body_util::{BodyExt, Limited};
use hyper::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, LOCATION};
use hyper::{Method, Response};
use percent_encoding::percent_decode_str;
use reqwest::{Body, Certificate, Client};
use tokio::sync::Semaphore;
use url::{Origin, Url};

use self::page::{Links, Page};
use super::address::Target;
use super::dial::{DialError, Dialer, Route, Traffic, resolve};
use super::rules::Refusal;
use crate::index::{PackageIndex, Source};

/// Where cells find the mirror. pip trusts plain HTTP to any loopback address, and `no_proxy` does
/// not cover this one, so requests for it come to the proxy.
const ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 100);

const MAX_PAGE_BYTES: usize = 64 << 20;
const MAX_PAGES_AT_ONCE: usize = 8;
const MAX_PROJECT_NAME: usize = 100;
const MAX_REDIRECTS: usize = 10;
const MAX_CACHED: usize = 200;
/// Links may be signed for a short time, and a name may move to another address.
const CACHE_TIME: Duration = Duration::from_secs(120);
/// An index that is a cache itself may fetch a large file before it answers.
const READ_TIMEOUT: Duration = Duration::from_secs(600);

/// Shared by all the sandboxes of a server.
pub struct Mirror {
    sources: Vec<Source>,
    sends_passwords: bool,
    certificates: Option<PathBuf>,
    trusted_hosts: Vec<String>,
    /// By the mirror's path of their page.
    links: Cache<String, Arc<Links>>,
    /// Each keeps to the addresses that were judged for that origin, on behalf of that source.
    clients: Cache<(usize, Origin), Client>,
    reading: Arc<Semaphore>,
}

/// Why the mirror did not give what was asked for. No message holds an upstream path or password.
#[derive(Debug, thiserror::Error)]
pub(super) enum MirrorError {
    #[error("The package mirror is read-only.")]
    ReadOnly,
    #[error("The package index has no such project or file.")]
    NotFound,
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("Cannot fetch from the package index at {0}: {1:#}")]
    Failed(String, anyhow::Error),
}

impl Mirror {
    /// Also returns the settings that lead an installer to it.
    pub fn new(index: &PackageIndex, sends_passwords: bool) -> (Self, PackageIndex) {
        let (sources, mirrored) = index.redirected(|place| format!("http://{ADDRESS}/{place}/"));
        let mirror = Self {
            sources,
            sends_passwords,
            certificates: index.certificates(),
            trusted_hosts: index.values("trusted-host").map(str::to_lowercase).collect(),
            links: Cache(Mutex::default()),
            clients: Cache(Mutex::default()),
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
        let (place, project, file) = self.parse(&path).ok_or(MirrorError::NotFound)?;
        let (mut url, mut folder) = (self.sources[place].url.clone(), format!("/{place}/"));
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
                    self.page(place, url, folder.clone(), takes_json, dialer).await?;
                let found = file.map(|file| page::find(&links, file));
                self.links.insert(folder, Arc::new(links));
                let Some(found) = found else { return Ok(reply(content_type, text.into())) };
                found.ok_or(MirrorError::NotFound)?
            }
        };
        let response = self.get(place, url, None, dialer).await?;
        Ok(reply("application/octet-stream", response.into()))
    }

    /// The source's place, the project's normalized name, and the file.
    fn parse<'a>(&self, path: &'a str) -> Option<(usize, Option<String>, Option<&'a str>)> {
        let mut segments = path.split('/').filter(|segment| !segment.is_empty());
        let place: usize = segments.next()?.parse().ok()?;
        let is_index = self.sources.get(place)?.is_index;
        let project = if is_index { Some(normalize(segments.next()?)?) } else { None };
        let file = segments.next();
        segments.next().is_none().then_some((place, project, file))
    }

    async fn page(
        &self,
        place: usize,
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
        let response = self.get(place, url, Some(accept), dialer).await?;
        let failed = |error| MirrorError::Failed(self.sources[place].to_string(), error);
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

    /// Follows redirects, judging each. With `accept`, it is for a page.
    async fn get(
        &self,
        place: usize,
        mut url: Url,
        accept: Option<&str>,
        dialer: &Dialer<'_>,
    ) -> Result<reqwest::Response, MirrorError> {
        let source = &self.sources[place];
        for _ in 0..=MAX_REDIRECTS {
            let target = Target::of(&url).ok_or(MirrorError::NotFound)?;
            let failed = |error| MirrorError::Failed(target.to_string(), error);
            let _ = (url.set_username(""), url.set_password(None));
            let mut request = self.client(place, &url, &target, dialer).await?.get(url.clone());
            request = match accept {
                Some(accept) => request.header(ACCEPT, accept).header(ACCEPT_ENCODING, "gzip"),
                None => request.header(ACCEPT_ENCODING, "identity"),
            };
            let login = source.login.as_ref().filter(|_| url.origin() == source.url.origin());
            if let Some((user, password)) = login.filter(|_| self.sends_passwords) {
                request = request.basic_auth(user, Some(password));
            }
            let response = request.send().await.map_err(|error| failed(explain(error)))?;
            let location = response.headers().get(LOCATION).and_then(|value| value.to_str().ok());
            let status = response.status();
            match (status.as_u16(), location.and_then(|location| url.join(location).ok())) {
                (200, _) => return Ok(response),
                (300..=399, Some(next)) => url = next,
                (404 | 410, _) => return Err(MirrorError::NotFound),
                // An index in a public bucket, as PyTorch's is, says this of a project it lacks.
                (403, _) if accept.is_some() && login.is_none() => {
                    return Err(MirrorError::NotFound);
                }
                (401 | 403, _) if login.is_some() && !self.sends_passwords => {
                    return Err(Refusal::NeedsCredentials(target).into());
                }
                (401 | 403, _) => return Err(Refusal::Unauthorized(target).into()),
                _ => return Err(failed(anyhow::anyhow!("it answered {status}"))),
            }
        }
        Err(MirrorError::Failed(source.to_string(), anyhow::anyhow!("it redirects without end")))
    }

    async fn client(
        &self,
        place: usize,
        url: &Url,
        target: &Target,
        dialer: &Dialer<'_>,
    ) -> Result<Client, MirrorError> {
        if let Some(client) = self.clients.get(&(place, url.origin())) {
            return Ok(client);
        }
        dialer.rules.check_mirror()?;
        let index = Target::of(&self.sources[place].url).ok_or(MirrorError::NotFound)?;
        let index = resolve(&index.host).await.unwrap_or_default();
        let traffic = if url.scheme() == "http" { Traffic::Http } else { Traffic::Https };
        let check =
            |address, own: &[IpAddr]| dialer.rules.check_download(target, address, own, &index);
        let client = match dialer.route(target, traffic, check).await {
            Ok(route) => self.new_client(url, target, route),
            Err(DialError::Refused(refusal)) => return Err(refusal.into()),
            Err(DialError::Failed(_, error)) => Err(error.into()),
        };
        let client = client.map_err(|error| MirrorError::Failed(target.to_string(), error))?;
        self.clients.insert((place, url.origin()), client.clone());
        Ok(client)
    }

    fn new_client(&self, url: &Url, target: &Target, route: Route) -> anyhow::Result<Client> {
        // This fails only if a provider is installed already.
        #[allow(deprecated, reason = "the other provider needs more than a C compiler to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let names = [target.to_string(), url.host_str().unwrap_or_default().to_owned()];
        let is_trusted = self.trusted_hosts.iter().any(|host| names.contains(host));
        let mut client = Client::builder()
            .user_agent(concat!("takeback/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(super::dial::CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT)
            .tls_danger_accept_invalid_certs(is_trusted);
        if url.scheme() == "http" {
            // The system's certificates take time to load, and it may have none.
            client = client.tls_certs_only([]);
        } else if let Some(file) = &self.certificates {
            let cannot = || format!("cannot use the certificates in '{}'", file.display());
            let bundle = std::fs::read(file).with_context(cannot)?;
            client =
                client.tls_certs_merge(Certificate::from_pem_bundle(&bundle).with_context(cannot)?);
        }
        // For `Route::Proxy`, reqwest reads the same variables as the rules did.
        if let Route::Direct(addresses) = route {
            let addresses = addresses.into_iter().map(|address| SocketAddr::new(address, 0));
            client = client.no_proxy().resolve_to_addrs(&names[1], &addresses.collect::<Vec<_>>());
        }
        Ok(client.build()?)
    }
}

/// Forgets what is old, and the oldest when it is full.
struct Cache<K, V>(Mutex<HashMap<K, (Instant, V)>>);

impl<K: Eq + Hash, V: Clone> Cache<K, V> {
    fn get(&self, key: &K) -> Option<V> {
        let entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        entries.get(key).filter(|(at, _)| at.elapsed() < CACHE_TIME).map(|(_, value)| value.clone())
    }

    fn insert(&self, key: K, value: V) {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let oldest =
            entries.values().map(|(at, _)| *at).min().filter(|_| entries.len() >= MAX_CACHED);
        entries.retain(|_, (at, _)| at.elapsed() < CACHE_TIME && Some(*at) != oldest);
        entries.insert(key, (Instant::now(), value));
    }
}

fn reply(content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response
        .headers_mut()
        .insert(CONTENT_TYPE, hyper::header::HeaderValue::from_static(content_type));
    response
}

/// As PEP 503 does. None if it is no project's name.
fn normalize(name: &str) -> Option<String> {
    let words: Vec<_> = name.split(['-', '_', '.']).filter(|word| !word.is_empty()).collect();
    let is_name = words.iter().all(|word| word.bytes().all(|byte| byte.is_ascii_alphanumeric()));
    (is_name && !words.is_empty() && name.len() <= MAX_PROJECT_NAME)
        .then(|| words.join("-").to_ascii_lowercase())
}

fn explain(error: reqwest::Error) -> anyhow::Error {
    let error = anyhow::Error::from(error.without_url());
    // Each layer wraps the TLS error in an `io::Error`, whose `source` skips what it wraps.
    let mut causes = error.chain().flat_map(|cause| {
        std::iter::successors(Some(cause), |cause| {
            Some(cause.downcast_ref::<std::io::Error>()?.get_ref()? as _)
        })
    });
    let hint = match causes.find_map(|cause| cause.downcast_ref::<rustls::Error>()) {
        Some(rustls::Error::InvalidCertificate(_)) => {
            ". On the host, set pip's `cert` to the authority that signed it, or its `trusted-host`"
        }
        _ => "",
    };
    anyhow::anyhow!("{}{hint}", error.root_cause())
}
