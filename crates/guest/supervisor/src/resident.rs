//! The supervisor of a sandbox that outlives its servers.
//!
//! Servers come through a Unix socket, which cells can reach too. So each must first show a key,
//! of which nothing in the sandbox holds more than the digest.

use std::cell::Cell;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Supervisor;

const VARIABLE: &str = "TAKEBACK_RESIDENCY";

/// How long a new sandbox waits for the server that asked for it.
const FIRST_WAIT: Duration = Duration::from_secs(120);

#[derive(Deserialize)]
pub(super) struct Residency {
    /// The name of the abstract socket.
    door: String,
    /// SHA-256, in hexadecimal.
    key_digest: String,
    /// Without one, the sandbox ends when its first connection does.
    idle: Option<Duration>,
}

/// Whether any server has a request under way, or when the last one ended.
#[derive(Default)]
pub(super) struct Activity {
    requests: Cell<usize>,
    last_ended: Cell<Option<Instant>>,
}

impl Residency {
    pub(super) fn from_environment() -> io::Result<Option<Self>> {
        Ok(std::env::var(VARIABLE).ok().map(|text| serde_json::from_str(&text)).transpose()?)
    }

    /// Returns when the sandbox has had its time.
    pub(super) async fn serve(self, supervisor: &Rc<Supervisor>) -> io::Result<()> {
        let door = net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(&self.door)?)?;
        door.set_nonblocking(true)?;
        let door = UnixListener::from_std(door)?;
        let (residency, deserted) = (Rc::new(self), CancellationToken::new());
        let mut expiry = std::pin::pin!(supervisor.activity.expiry(residency.idle));
        loop {
            let accepted = tokio::select! {
                () = &mut expiry => return Ok(()),
                () = deserted.cancelled() => return Ok(()),
                accepted = door.accept() => accepted,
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

impl Activity {
    pub(super) async fn during(&self, request: impl Future<Output = ()>) {
        self.requests.update(|count| count + 1);
        request.await;
        self.requests.update(|count| count - 1);
        self.last_ended.set(Some(Instant::now()));
    }

    async fn expiry(&self, idle: Option<Duration>) {
        let born = Instant::now();
        loop {
            let left = match self.last_ended.get() {
                _ if self.requests.get() > 0 => Duration::from_secs(1),
                Some(ended) => idle.unwrap_or(Duration::MAX).saturating_sub(ended.elapsed()),
                None => FIRST_WAIT.saturating_sub(born.elapsed()).min(Duration::from_secs(1)),
            };
            if left.is_zero() {
                return;
            }
            sleep(left).await;
        }
    }
}
