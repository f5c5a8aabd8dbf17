//! Accepts connections, up to a limit, and speaks HTTP/1.1 on each.
//!
//! `axum::serve` has no limit on connections, nor on the time that headers may take.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tower_service::Service;

use super::refusal::Refusal;
use super::site::Site;

const MAX_HEADER_BYTES: usize = 64 << 10;
const MAX_BEING_REFUSED: usize = 256;
const LINGER: Duration = Duration::from_secs(2);

/// Once `closing` is cancelled, each connection ends after the response that it is sending.
pub(super) async fn accept(
    listener: TcpListener,
    site: Arc<Site>,
    router: Router,
    closing: CancellationToken,
) -> Infallible {
    let refusing = Arc::new(Semaphore::new(MAX_BEING_REFUSED));
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!("Cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        if site.connections.len() < site.options.max_connections as usize {
            let timeout = site.options.read_timeout;
            site.connections.spawn(serve(stream, router.clone(), timeout, closing.clone()));
            continue;
        }
        site.metrics.request("other", StatusCode::SERVICE_UNAVAILABLE);
        if let Ok(permit) = refusing.clone().try_acquire_owned() {
            tokio::spawn(async move {
                refuse(stream).await;
                drop(permit);
            });
        }
    }
}

async fn serve(
    mut stream: TcpStream,
    router: Router,
    read_timeout: Duration,
    closing: CancellationToken,
) {
    let _ = stream.set_nodelay(true);
    // A client that stops reading would otherwise keep its sandbox busy for ever.
    #[cfg(target_os = "linux")]
    let _ = rustix::net::sockopt::set_tcp_user_timeout(&stream, 120_000);
    {
        let service = service_fn(move |request| router.clone().call(request));
        let mut connection = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(read_timeout)
                .max_header_size(MAX_HEADER_BYTES)
                .serve_connection(TokioIo::new(&mut stream), service)
        );
        if closing.run_until_cancelled(connection.as_mut()).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
    closing.run_until_cancelled(linger(stream)).await;
}

async fn refuse(mut stream: TcpStream) {
    let message = "The server is full (--max-connections). Try again shortly.";
    let body = Refusal::new(StatusCode::SERVICE_UNAVAILABLE, message).body().to_string();
    let response = format!(
        "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\n\
         content-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    let _ = stream.write_all(response.as_bytes()).await;
    linger(stream).await;
}

/// Closing with input unread sends a reset, and the client would never see why it was refused.
async fn linger(mut stream: TcpStream) {
    let _ = stream.shutdown().await;
    let _ =
        tokio::time::timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
}
