//! Opening a connection that the rules allow, directly or through the host's own proxy.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use futures::future::select_ok;
use hyper::header::HeaderValue;
use hyper_util::client::proxy::matcher::Intercept;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::{sleep, timeout};

use super::address::{Host, Scope, Target};
use super::rules::{Refusal, Rules};

/// How long a client may take to say where it wants to go.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Dialer<'a> {
    pub rules: &'a Rules,
    /// Takes a line for the cell's reply.
    pub note: &'a (dyn Fn(String) + Send + Sync),
}

/// A way to a destination that the rules allow.
pub(super) enum Route {
    Direct(Vec<IpAddr>),
    Proxy(Box<Intercept>),
}

/// What the client will send, which decides how the host's own proxy is used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Traffic {
    Http,
    Https,
    Tcp,
}

pub(super) struct Connection {
    pub stream: TcpStream,
    pub peer: Peer,
}

pub(super) enum Peer {
    Target,
    /// The host's proxy, which wants whole URLs. Only for [`Traffic::Http`].
    Proxy {
        credentials: Option<HeaderValue>,
    },
}

#[derive(Debug, thiserror::Error)]
pub(super) enum DialError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("Cannot reach {0}: {1}")]
    Failed(Target, io::Error),
}

impl Dialer<'_> {
    pub(super) async fn dial(
        &self,
        target: &Target,
        traffic: Traffic,
    ) -> Result<Connection, DialError> {
        let failed = |error| DialError::Failed(target.clone(), error);
        let dialing = async {
            self.rules.check_target(target)?;
            let check = |address, own: &[IpAddr]| self.rules.check_address(target, address, own);
            match self.route(target, traffic, check).await? {
                Route::Proxy(proxy) => connect_through(&proxy, target, traffic).await,
                Route::Direct(addresses) => (connect(&addresses, target.port).await)
                    .map(|stream| Connection { stream, peer: Peer::Target }),
            }
            .map_err(failed)
        };
        let dialed = timeout(CONNECT_TIMEOUT, dialing).await;
        dialed.map_err(|_| failed(io::ErrorKind::TimedOut.into()))?.inspect_err(|error| {
            if let DialError::Refused(refusal) = error {
                (self.note)(refusal.to_string());
            }
        })
    }

    /// Looks the target up. `check` judges each address, given the host's own.
    pub(super) async fn route(
        &self,
        target: &Target,
        traffic: Traffic,
        check: impl Fn(IpAddr, &[IpAddr]) -> Result<(), Refusal>,
    ) -> Result<Route, DialError> {
        let failed = |error| DialError::Failed(target.clone(), error);
        let proxy = upstream_proxy(self.rules, target, traffic);
        let mut resolved = match resolve(&target.host).await {
            // Behind a company's proxy, outside names often resolve only there.
            Err(_) if proxy.is_some() => Vec::new(),
            resolved => resolved.map_err(failed)?,
        };
        // Read each time, as a laptop's addresses change.
        let interfaces = if_addrs::get_if_addrs().map_err(|error| {
            failed(io::Error::other(format!("cannot list the host's own addresses: {error}")))
        })?;
        let own: Vec<_> = interfaces.iter().map(if_addrs::Interface::ip).collect();
        let proxy =
            proxy.filter(|_| !resolved.iter().any(|address| bypasses_proxy(*address, traffic)));
        let refusal = resolved.iter().find_map(|address| check(*address, &own).err());
        resolved.retain(|address| check(*address, &own).is_ok());
        match (proxy, refusal) {
            // The proxy picks the address, so every one must pass.
            (Some(_), Some(refusal)) => Err(refusal.into()),
            (Some(proxy), None) => Ok(Route::Proxy(Box::new(proxy))),
            (None, Some(refusal)) if resolved.is_empty() => Err(refusal.into()),
            (None, _) => Ok(Route::Direct(resolved)),
        }
    }
}

/// The head start of each address over the next, so that a dead route costs little.
const STAGGER: Duration = Duration::from_millis(250);
const MAX_PROXY_REPLY: usize = 16 * 1024;

fn upstream_proxy(rules: &Rules, target: &Target, traffic: Traffic) -> Option<Intercept> {
    let scheme = if traffic == Traffic::Http { "http" } else { "https" };
    rules.upstream.intercept(&format!("{scheme}://{target}/").parse().ok()?)
}

/// A proxy has its own loopback, and a database client on the host would not use a web proxy.
fn bypasses_proxy(address: IpAddr, traffic: Traffic) -> bool {
    match Scope::of(address, &[]) {
        Scope::Loopback => true,
        Scope::Private | Scope::LinkLocal => traffic == Traffic::Tcp,
        Scope::Public | Scope::Own => false,
    }
}

pub(super) async fn resolve(host: &Host) -> io::Result<Vec<IpAddr>> {
    match host {
        Host::Address(address) => Ok(vec![*address]),
        // These names are answered without DNS, as RFC 6761 asks.
        Host::Name(name) => match name.rsplit('.').next() {
            Some("localhost") => Ok(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]),
            Some("invalid") => Err(io::Error::new(io::ErrorKind::NotFound, "no such host")),
            _ => Ok(lookup_host((name.as_str(), 0)).await?.map(|found| found.ip()).collect()),
        },
    }
}

async fn connect(addresses: &[IpAddr], port: u16) -> io::Result<TcpStream> {
    if addresses.is_empty() {
        return Err(io::Error::new(io::ErrorKind::NotFound, "the name has no address"));
    }
    let attempts = addresses.iter().zip(0..).map(|(&address, place)| {
        Box::pin(async move {
            if place > 0 {
                sleep(STAGGER * place).await;
            }
            TcpStream::connect((address, port)).await
        })
    });
    let (stream, _) = select_ok(attempts).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

async fn connect_through(
    proxy: &Intercept,
    target: &Target,
    traffic: Traffic,
) -> io::Result<Connection> {
    let uri = proxy.uri();
    let (Some("http"), Some(host)) = (uri.scheme_str(), uri.host().and_then(Host::parse)) else {
        return Err(io::Error::other("the host's own proxy must be an http:// URL"));
    };
    let reach = async { connect(&resolve(&host).await?, uri.port_u16().unwrap_or(80)).await };
    let mut stream =
        reach.await.map_err(|error| io::Error::other(format!("the host's own proxy: {error}")))?;
    let credentials = proxy.basic_auth().cloned();
    if traffic == Traffic::Http {
        return Ok(Connection { stream, peer: Peer::Proxy { credentials } });
    }
    open_tunnel(&mut stream, target, credentials).await?;
    Ok(Connection { stream, peer: Peer::Target })
}

async fn open_tunnel(
    stream: &mut TcpStream,
    target: &Target,
    credentials: Option<HeaderValue>,
) -> io::Result<()> {
    let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n").into_bytes();
    if let Some(credentials) = credentials {
        request.extend([b"Proxy-Authorization: ", credentials.as_bytes(), b"\r\n"].concat());
    }
    request.extend(b"\r\n");
    stream.write_all(&request).await?;

    // Byte by byte, because a server that speaks first has its greeting right behind the reply.
    let mut reply = Vec::new();
    while !reply.ends_with(b"\r\n\r\n") && reply.len() < MAX_PROXY_REPLY {
        reply.push(stream.read_u8().await?);
    }
    let reply = String::from_utf8_lossy(&reply);
    let status = reply.lines().next().unwrap_or_default();
    match status.split(' ').nth(1) {
        Some(code) if code.starts_with('2') && reply.ends_with("\r\n\r\n") => Ok(()),
        _ => Err(io::Error::other(format!("the host's own proxy answered {status:.200}"))),
    }
}
