//! The sandbox's only way out: a proxy on the host that judges each destination, and a read-only
//! mirror of the package index.

mod address;
mod dial;
mod http;
mod mirror;
mod rules;
mod socks;
#[cfg(test)]
mod tests;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::time::timeout;

pub use address::{Allowed, InvalidEntry};
pub use mirror::Mirror;
pub use rules::{Mode, Rules};

use dial::{Dialer, REQUEST_TIMEOUT};

/// What the sandboxes of one server may reach.
pub struct Network {
    pub rules: Rules,
    pub mirror: Mirror,
}

impl Network {
    /// Serves one connection from a sandbox: HTTP `CONNECT`, plain HTTP or SOCKS5.
    ///
    /// `note` takes one line on a refusal or a failure of the mirror. It runs before the client is
    /// told, so the note is never later than the exception that it explains. Dropping the future
    /// closes the connection on both sides.
    pub async fn serve(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        note: impl Fn(String) + Send + Sync,
    ) {
        let dialer = Dialer { rules: &self.rules, note: &note };
        let mut stream = BufReader::new(stream);
        let first = timeout(REQUEST_TIMEOUT, stream.fill_buf()).await;
        let Ok(Ok(&[first, ..])) = first else { return };
        let served = async {
            // Through SOCKS, a client that has asked for the mirror goes on in HTTP.
            if first != socks::VERSION
                || socks::serve(&mut stream, &dialer).await? == socks::Next::Mirror
            {
                http::serve(stream, &dialer, &self.mirror).await?;
            }
            std::io::Result::Ok(())
        };
        if let Err(error) = served.await {
            tracing::debug!("a connection from the sandbox ended: {error}");
        }
    }
}
