//! The mirror's requests to the index, and to the hosts that its pages name.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};
use hyper::header::{ACCEPT, ACCEPT_ENCODING, LOCATION};
use reqwest::{Certificate, Client};
use url::{Origin, Url};

use super::alias;
use super::cache::Cache;
use crate::index::{PackageIndex, Source};
use crate::network::address::Target;
use crate::network::dial::{CONNECT_TIMEOUT, DialError, Dialer, Route, Traffic, resolve};
use crate::network::rules::{Refusal, Rules};

const MAX_REDIRECTS: usize = 10;
/// An index that is a cache itself may fetch a large file before it answers.
const READ_TIMEOUT: Duration = Duration::from_secs(600);

/// One source of packages, and how it is reached.
pub(super) struct Upstream {
    pub source: Source,
    /// See `alias`.
    pub aliases: Vec<Target>,
    sends_password: bool,
    certificates: Option<PathBuf>,
    trusted_hosts: Vec<String>,
    /// Each keeps to the addresses that were judged for its origin.
    clients: Cache<Origin, Client>,
}

/// Why the mirror did not give what was asked for. No message holds an upstream path or password.
#[derive(Debug, thiserror::Error)]
pub(in crate::network) enum MirrorError {
    #[error("The package mirror is read-only.")]
    ReadOnly,
    #[error("The package index has no such project or file.")]
    NotFound,
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("Cannot fetch from the package index at {0}: {1:#}")]
    Failed(String, anyhow::Error),
}

impl Upstream {
    pub(super) fn new(
        source: Source,
        index: &PackageIndex,
        rules: &Rules,
        sends_password: bool,
    ) -> Self {
        Self {
            aliases: alias::hosts(&source, rules),
            source,
            sends_password,
            certificates: index.certificates(),
            trusted_hosts: index.values("trusted-host").map(str::to_lowercase).collect(),
            clients: Cache::new(),
        }
    }

    /// Follows redirects, judging each. With `accept`, it is for a page.
    pub(super) async fn get(
        &self,
        mut url: Url,
        accept: Option<&str>,
        dialer: &Dialer<'_>,
    ) -> Result<reqwest::Response, MirrorError> {
        let source = &self.source;
        for _ in 0..=MAX_REDIRECTS {
            let target = Target::of(&url).ok_or(MirrorError::NotFound)?;
            let failed = |error| MirrorError::Failed(target.to_string(), error);
            let _ = (url.set_username(""), url.set_password(None));
            let mut request = self.client(&url, &target, dialer).await?.get(url.clone());
            request = match accept {
                Some(accept) => request.header(ACCEPT, accept).header(ACCEPT_ENCODING, "gzip"),
                None => request.header(ACCEPT_ENCODING, "identity"),
            };
            let login = source.login.as_ref().filter(|_| url.origin() == source.url.origin());
            if let Some((user, password)) = login.filter(|_| self.sends_password) {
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
                (401 | 403, _) if login.is_some() && !self.sends_password => {
                    return Err(Refusal::NeedsCredentials(target).into());
                }
                (401 | 403, _) => return Err(Refusal::Unauthorized(target).into()),
                _ => return Err(failed(anyhow!("it answered {status}"))),
            }
        }
        Err(MirrorError::Failed(source.to_string(), anyhow!("it redirects without end")))
    }

    async fn client(
        &self,
        url: &Url,
        target: &Target,
        dialer: &Dialer<'_>,
    ) -> Result<Client, MirrorError> {
        if let Some(client) = self.clients.get(&url.origin()) {
            return Ok(client);
        }
        dialer.rules.check_mirror()?;
        let index = Target::of(&self.source.url).ok_or(MirrorError::NotFound)?;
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
        self.clients.insert(url.origin(), client.clone());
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
            .connect_timeout(CONNECT_TIMEOUT)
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
    anyhow!("{}{hint}", error.root_cause())
}
