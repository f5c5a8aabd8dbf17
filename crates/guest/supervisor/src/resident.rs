//! The supervisor of a sandbox that outlives its servers.
//!
//! Servers come through a Unix socket, which cells can reach too. So each must first show a key,
//! of which nothing in the sandbox holds more than the digest.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use serde::Deserialize;
use takeback_wire::attach::RESIDENCY;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::supervisor::Supervisor;

#[derive(Deserialize)]
pub(super) struct Residency {
    /// The name of the abstract socket.
    door: String,
    /// SHA-256, in hexadecimal.
    key_digest: String,
    /// Without one, the sandbox ends when its first connection does.
    idle: Option<Duration>,
}

impl Residency {
    pub(super) fn from_environment() -> io::Result<Option<Self>> {
        Ok(std::env::var(RESIDENCY).ok().map(|text| serde_json::from_str(&text)).transpose()?)
    }

    /// Returns when the sandbox has had its time.
    pub(super) async fn serve(self, supervisor: &Rc<Supervisor>) -> io::Result<()> {
        let socket = net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(&self.door)?)?;
        socket.set_nonblocking(true)?;
        let socket = UnixListener::from_std(socket)?;
        let (residency, deserted) = (Rc::new(self), CancellationToken::new());
        let mut expiry = std::pin::pin!(supervisor.activity.expiry(residency.idle));
        loop {
            let accepted = tokio::select! {
                () = &mut expiry => return Ok(()),
                () = deserted.cancelled() => return Ok(()),
                accepted = socket.accept() => accepted,
            };
            match accepted {
                Ok((stream, _)) => {
                    let residency = residency.clone();
                    spawn_local(residency.admit(stream, supervisor.clone(), deserted.clone()));
                }
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn admit(
        self: Rc<Self>,
        stream: UnixStream,
        supervisor: Rc<Supervisor>,
        deserted: CancellationToken,
    ) {
        let (reader, mut writer) = stream.into_split();
        let (mut reader, mut key) = (BufReader::with_capacity(256, reader), String::new());
        let _ = timeout(Duration::from_secs(30), (&mut reader).take(256).read_line(&mut key)).await;
        let digest = ring::digest::digest(&ring::digest::SHA256, key.trim_end().as_bytes());
        let digest: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        if digest == self.key_digest && writer.write_all(b"\n").await.is_ok() {
            supervisor.serve(Box::new(reader), Box::new(writer)).await;
            if self.idle.is_none() {
                deserted.cancel();
            }
        }
    }
}
