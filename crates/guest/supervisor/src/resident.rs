//! The supervisor of a sandbox that outlives its servers.
//!
//! Servers come through a Unix socket, which cells can reach too. So each must first show a key,
//! of which nothing in the sandbox holds more than the digest.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use takeback_wire::attach::Residency;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::supervisor::Supervisor;

/// Returns when the sandbox has had its time.
pub(super) async fn serve(residency: Residency, supervisor: &Rc<Supervisor>) -> io::Result<()> {
    let socket = net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(&residency.socket)?)?;
    socket.set_nonblocking(true)?;
    let socket = UnixListener::from_std(socket)?;
    let (residency, abandoned) = (Rc::new(residency), CancellationToken::new());
    let mut expiry = std::pin::pin!(supervisor.activity.expiry(residency.idle));
    loop {
        let accepted = tokio::select! {
            () = &mut expiry => return Ok(()),
            () = abandoned.cancelled() => return Ok(()),
            accepted = socket.accept() => accepted,
        };
        match accepted {
            Ok((stream, _)) => {
                let residency = residency.clone();
                spawn_local(admit(residency, stream, supervisor.clone(), abandoned.clone()));
            }
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn admit(
    residency: Rc<Residency>,
    stream: UnixStream,
    supervisor: Rc<Supervisor>,
    abandoned: CancellationToken,
) {
    let (reader, mut writer) = stream.into_split();
    let (mut reader, mut key) = (BufReader::with_capacity(256, reader), String::new());
    let _ = timeout(Duration::from_secs(30), (&mut reader).take(256).read_line(&mut key)).await;
    let digest = ring::digest::digest(&ring::digest::SHA256, key.trim_end().as_bytes());
    let digest: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    if digest == residency.key_digest && writer.write_all(b"\n").await.is_ok() {
        supervisor.serve(Box::new(reader), Box::new(writer)).await;
        if residency.idle.is_none() {
            abandoned.cancel();
        }
    }
}
