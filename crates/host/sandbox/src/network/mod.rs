//! The sandbox's only way out: a proxy on the host that judges each destination.

mod address;
mod dial;
mod http;
mod rules;
mod socks;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::time::timeout;

pub use address::{Allowed, InvalidEntry};
pub use rules::{Mode, Refusal, Rules};

use dial::Dialer;

/// Serves one connection from the sandbox: HTTP `CONNECT`, plain HTTP or SOCKS5.
///
/// `on_refusal` runs before the client is told, so a note made there is never later than the
/// exception that it explains. Dropping the future closes the connection on both sides.
pub async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    rules: Arc<Rules>,
    on_refusal: impl Fn(Refusal) + Send + Sync + 'static,
) {
    let dialer = Dialer::new(rules, on_refusal);
    let mut stream = BufReader::new(stream);
    let Ok(Ok(&[first, ..])) = timeout(REQUEST_TIMEOUT, stream.fill_buf()).await else { return };
    let served = match first {
        socks::VERSION => socks::serve(stream, &dialer).await,
        _ => http::serve(stream, &dialer).await,
    };
    if let Err(error) = served {
        tracing::debug!("a connection from the sandbox ended: {error}");
    }
}

/// How long a client may take to say where it wants to go.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
