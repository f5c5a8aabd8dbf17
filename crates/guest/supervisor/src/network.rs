//! Carries the cells' connections to the proxy, which runs in the server.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::spawn_local;

use takeback_wire::{Link, MAX_STREAMS, Settings};

pub(super) struct Uplink {
    /// The servers that are connected. The one that made the latest request carries the traffic.
    links: RefCell<Vec<Link>>,
    given: RefCell<Option<std::net::TcpListener>>,
}

impl Uplink {
    pub(super) fn new(given: Option<std::net::TcpListener>) -> Self {
        Self { links: RefCell::default(), given: given.into() }
    }

    pub(super) fn prefer(&self, link: &Link) {
        let mut links = self.links.borrow_mut();
        links.retain(|other| !other.is_closed() && !other.is(link));
        links.push(link.clone());
    }

    /// Starts listening, and returns the variables that point programs here.
    pub(super) async fn listen(
        self: &Rc<Self>,
        settings: &Settings,
    ) -> io::Result<BTreeMap<String, String>> {
        let listener = match self.given.take() {
            Some(given) => {
                given.set_nonblocking(true).and_then(|()| TcpListener::from_std(given))?
            }
            None => TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?,
        };
        let url = format!("http://{}", listener.local_addr()?);
        let plain_tcp = redirect(settings, listener.local_addr()?.port());
        spawn_local(self.clone().accept(listener));
        let local = "localhost,127.0.0.1,::1";
        let variables = [("http_proxy", &url[..]), ("https_proxy", &url), ("no_proxy", local)];
        let both_cases = |(name, value): (&str, &str)| {
            [name.to_owned(), name.to_uppercase()].map(|name| (name, value.to_owned()))
        };
        // pip's own variable overrides `no_proxy`, so that a mirror on the host's loopback works.
        Ok(variables
            .into_iter()
            .flat_map(both_cases)
            .chain([("PIP_PROXY".into(), url.clone())])
            .chain(plain_tcp.into_iter().flatten())
            .collect())
    }

    async fn accept(self: Rc<Self>, listener: TcpListener) {
        let places = Arc::new(Semaphore::new(MAX_STREAMS));
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((mut connection, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let Some(link) = self.newest() else { continue };
            spawn_local(async move {
                let _ = connection.set_nodelay(true);
                if let Ok(mut stream) = link.open().await {
                    let size = 64 << 10;
                    let _ = tokio::io::copy_bidirectional_with_sizes(
                        &mut connection,
                        &mut stream,
                        size,
                        size,
                    )
                    .await;
                }
                drop(place);
            });
        }
    }

    fn newest(&self) -> Option<Link> {
        let mut links = self.links.borrow_mut();
        links.retain(|link| !link.is_closed());
        links.last().cloned()
    }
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
