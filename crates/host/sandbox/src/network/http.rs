//! The HTTP proxy: `CONNECT` tunnels, and plain requests, each judged by itself.

use std::convert::Infallible;
use std::io;
use std::sync::Mutex;

use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::{TokioIo, TokioTimer};
use reqwest::Body;
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::address::{Host, Target};
use super::dial::{Connection, DialError, Dialer, Peer, REQUEST_TIMEOUT, Traffic};
use super::mirror::{self, Mirror, MirrorError};

pub(super) async fn serve(
    client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    dialer: &Dialer<'_>,
    mirror: &Mirror,
) -> io::Result<()> {
    let tunnel = Mutex::new(None);
    let service = service_fn(|request| {
        let tunnel = &tunnel;
        async move { Ok::<_, Infallible>(answer(request, dialer, mirror, tunnel).await) }
    });
    server()
        .serve_connection(TokioIo::new(client), service)
        .with_upgrades()
        .await
        .map_err(io::Error::other)?;
    let Ok(Some(Tunnel { client, end })) = tunnel.into_inner() else { return Ok(()) };
    let mut client = TokioIo::new(client.await.map_err(io::Error::other)?);
    match end {
        End::Server(mut server) => copy_bidirectional(&mut client, &mut server).await.map(drop),
        End::Mirror(alias) => {
            let client = timeout(REQUEST_TIMEOUT, mirror::tls()?.accept(client)).await??;
            let alias = Some(&alias);
            let service = service_fn(move |request: Request<Incoming>| async move {
                Ok::<_, Infallible>(
                    from_mirror(request.into_parts().0, alias, dialer, mirror).await,
                )
            });
            server().serve_connection(TokioIo::new(client), service).await.map_err(io::Error::other)
        }
    }
}

const MAX_HEAD: usize = 64 * 1024;
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "upgrade",
];

type Reply = Response<Body>;

struct Tunnel {
    client: OnUpgrade,
    end: End,
}

enum End {
    Server(TcpStream),
    /// Under this alias.
    Mirror(Target),
}

fn server() -> hyper::server::conn::http1::Builder {
    let mut server = hyper::server::conn::http1::Builder::new();
    server
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .max_buf_size(MAX_HEAD)
        .half_close(true)
        .preserve_header_case(true)
        .auto_date_header(false);
    server
}

async fn answer(
    request: Request<Incoming>,
    dialer: &Dialer<'_>,
    mirror: &Mirror,
    tunnel: &Mutex<Option<Tunnel>>,
) -> Reply {
    let destination = destination(request.method(), request.uri());
    let is_for_mirror = match &destination {
        Some((target, _)) => Mirror::is_at(target),
        None => request.uri().host().is_none(),
    };
    if is_for_mirror {
        return from_mirror(request.into_parts().0, None, dialer, mirror).await;
    }
    let Some((target, traffic)) = destination else {
        let hint = "This is a proxy. Send CONNECT host:port, or a request for an http:// URL.";
        return failure(StatusCode::BAD_REQUEST, hint);
    };
    let open = |request: Request<Incoming>, end| {
        if let Ok(mut tunnel) = tunnel.lock() {
            *tunnel = Some(Tunnel { client: hyper::upgrade::on(request), end });
        }
        Response::new(Body::default())
    };
    // Any other program would refuse the certificate, and miss the note on what to allow.
    let agent = request.headers().get(header::USER_AGENT);
    if agent.is_some_and(|agent| agent.as_bytes().starts_with(b"uv/")) && mirror.has_alias(&target)
    {
        return match traffic {
            Traffic::Http => {
                from_mirror(request.into_parts().0, Some(&target), dialer, mirror).await
            }
            _ => open(request, End::Mirror(target)),
        };
    }
    match dialer.dial(&target, traffic).await {
        Ok(server) if traffic == Traffic::Http => {
            forward(request, &target, server).await.unwrap_or_else(|error| {
                failure(StatusCode::BAD_GATEWAY, &format!("No answer from {target}: {error}"))
            })
        }
        Ok(server) => open(request, End::Server(server.stream)),
        Err(DialError::Refused(refusal)) => failure(StatusCode::FORBIDDEN, &refusal.to_string()),
        Err(error) => failure(StatusCode::BAD_GATEWAY, &error.to_string()),
    }
}

async fn from_mirror(
    request: Parts,
    alias: Option<&Target>,
    dialer: &Dialer<'_>,
    mirror: &Mirror,
) -> Reply {
    let accept = request.headers.get(header::ACCEPT).and_then(|value| value.to_str().ok());
    let takes_json = accept.is_some_and(|accept| accept.contains("+json"));
    let answer =
        mirror.answer(&request.method, alias, request.uri.path(), takes_json, dialer).await;
    answer.unwrap_or_else(|error| {
        let status = match error {
            MirrorError::ReadOnly => StatusCode::METHOD_NOT_ALLOWED,
            MirrorError::NotFound => StatusCode::NOT_FOUND,
            MirrorError::Refused(_) => StatusCode::FORBIDDEN,
            MirrorError::Failed(..) => StatusCode::BAD_GATEWAY,
        };
        // pip reports any failure to get a page as "No matching distribution".
        if matches!(error, MirrorError::Refused(_) | MirrorError::Failed(..)) {
            (dialer.note)(error.to_string());
        }
        failure(status, &error.to_string())
    })
}

fn destination(method: &Method, uri: &Uri) -> Option<(Target, Traffic)> {
    let host = Host::parse(uri.host()?)?;
    let (port, traffic) = match uri.scheme_str() {
        None if method == Method::CONNECT => (uri.port_u16()?, Traffic::Https),
        Some("http") if method != Method::CONNECT => (uri.port_u16().unwrap_or(80), Traffic::Http),
        _ => return None,
    };
    Some((Target { host, port }, traffic))
}

/// The request is addressed anew from the judged target, so that no later reader of it can come to
/// another host than we did.
async fn forward(
    mut request: Request<Incoming>,
    target: &Target,
    server: Connection,
) -> anyhow::Result<Reply> {
    let authority = target.to_string();
    let authority = authority.strip_suffix(":80").unwrap_or(&authority);
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    let mut location = format!("{}{query}", request.uri().path());
    let headers = request.headers_mut();
    remove_hop_by_hop(headers);
    headers.insert(header::HOST, authority.parse()?);
    if let Peer::Proxy { credentials } = server.peer {
        location = format!("http://{authority}{location}");
        headers.extend(credentials.map(|value| (header::PROXY_AUTHORIZATION, value)));
        // A proxy would echo our credentials to the sandbox.
        anyhow::ensure!(request.method() != Method::TRACE, "TRACE is not forwarded");
    }
    *request.uri_mut() = location.parse()?;

    let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
        .preserve_header_case(true)
        .handshake(TokioIo::new(server.stream))
        .await?;
    // It ends when the response's body is finished or dropped.
    tokio::spawn(connection);
    let mut response = sender.send_request(request).await?;
    remove_hop_by_hop(response.headers_mut());
    Ok(response.map(Body::wrap))
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
}

/// The message is the reason phrase too, as that is all that Python shows of a failed tunnel.
fn failure(status: StatusCode, message: &str) -> Reply {
    let mut response = Response::new(Body::from(format!("{message}\n")));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    if let Ok(reason) = ReasonPhrase::try_from(message.as_bytes()) {
        response.extensions_mut().insert(reason);
    }
    response
}
