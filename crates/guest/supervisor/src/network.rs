//! Carries the cells' connections to the proxy, which runs on the host.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use procfs::process::{FDTarget, Process};
use takeback_wire::{MAX_STREAMS, Settings, StreamKind};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::{spawn_blocking, spawn_local};

use crate::processes::Processes;
use crate::uplink::Uplink;

const BUFFER_BYTES: usize = 64 << 10;
/// The same in every sandbox that has a network of its own, since a resumed client remembers it.
const USUAL_PORT: u16 = 47_311;

#[derive(Clone)]
pub(crate) struct Relay {
    pub uplink: Rc<Uplink>,
    pub processes: Rc<Processes>,
}

impl Relay {
    /// Starts listening, and returns the variables that point programs here.
    pub(crate) async fn listen(
        self,
        given: Option<std::net::TcpListener>,
        settings: &Settings,
    ) -> io::Result<BTreeMap<String, String>> {
        let listener = match given {
            Some(given) => {
                given.set_nonblocking(true).and_then(|()| TcpListener::from_std(given))?
            }
            None => match TcpListener::bind((Ipv4Addr::LOCALHOST, USUAL_PORT)).await {
                Ok(usual) => usual,
                Err(_) => TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?,
            },
        };
        let url = format!("http://{}", listener.local_addr()?);
        let plain_tcp = redirect(settings, listener.local_addr()?.port());
        spawn_local(self.accept(listener));
        let local = "localhost,127.0.0.1,::1";
        let variables = [("http_proxy", &url[..]), ("https_proxy", &url), ("no_proxy", local)];
        let both_cases = |(name, value): (&str, &str)| {
            [name.to_owned(), name.to_uppercase()].map(|name| (name, value.to_owned()))
        };
        Ok(variables
            .into_iter()
            .flat_map(both_cases)
            .chain(plain_tcp.into_iter().flatten())
            .collect())
    }

    async fn accept(self, listener: TcpListener) {
        let permits = Arc::new(Semaphore::new(MAX_STREAMS));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Ok((connection, peer)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let relay = self.clone();
            spawn_local(async move {
                let _ = relay.forward(connection, peer).await;
                drop(permit);
            });
        }
    }

    async fn forward(&self, mut connection: TcpStream, peer: SocketAddr) -> io::Result<()> {
        connection.set_nodelay(true)?;
        let mut kernel = None;
        if self.uplink.has_several_routes() {
            let running = self.processes.running().into_iter();
            let owners = running.filter_map(|each| Some((each.pid, each.kernel?))).collect();
            kernel = spawn_blocking(move || kernel_at(peer, owners)).await?;
        }
        let mut stream = self.uplink.open(self.uplink.header(StreamKind::Network, kernel)).await?;
        let size = BUFFER_BYTES;
        tokio::io::copy_bidirectional_with_sizes(&mut connection, &mut stream, size, size).await?;
        Ok(())
    }
}

/// The kernel whose process has a socket at this address. `owners` pairs each pid with its kernel.
fn kernel_at(address: SocketAddr, owners: Vec<(i32, i32)>) -> Option<i32> {
    let sockets = procfs::net::tcp().ok()?;
    let inode = sockets.iter().find(|socket| socket.local_address == address)?.inode;
    let holds_it = |pid| {
        let descriptors = Process::new(pid).and_then(|process| process.fd());
        let mut targets = descriptors.into_iter().flatten().flatten().map(|each| each.target);
        targets.any(|target| matches!(target, FDTarget::Socket(other) if other == inode))
    };
    owners.into_iter().find(|(pid, _)| holds_it(*pid)).map(|(_, kernel)| kernel)
}

/// Installs the library that sends plain TCP to the proxy, and returns the variables that load it.
/// It goes with the sandbox's own packages, where a cell that empties /tmp leaves it alone.
fn redirect(settings: &Settings, port: u16) -> Option<[(String, String); 2]> {
    let library = Some(takeback_redirect::SHARED_OBJECT).filter(|library| !library.is_empty())?;
    let layer = settings.python.parent()?.parent();
    let temporary = settings.environment.get("TMPDIR").map(Path::new);
    let path = (layer.into_iter().chain(temporary))
        .filter_map(|folder| Some(folder.join("takeback-redirect.so").to_str()?.to_owned()))
        // The loader would split the path at these.
        .find(|path| !path.contains([' ', ':']) && std::fs::write(path, library).is_ok())?;
    // Ours goes last, as sanitizers and allocators insist on being first.
    let preload = match settings.environment.get("LD_PRELOAD") {
        Some(others) => format!("{others}:{path}"),
        None => path,
    };
    let port_variable = takeback_redirect::PORT_VARIABLE.to_string_lossy().into_owned();
    Some([("LD_PRELOAD".to_owned(), preload), (port_variable, port.to_string())])
}
