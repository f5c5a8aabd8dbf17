//! Carries the cells' connections to the proxy, which runs in the server.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::spawn_local;

use crate::wire::{Link, MOST_STREAMS};

/// The servers that are connected. The newest one carries the traffic.
#[derive(Default)]
pub(super) struct Uplink(RefCell<Vec<Link>>);

impl Uplink {
    pub(super) fn add(&self, link: Link) {
        self.0.borrow_mut().push(link);
    }

    /// Starts listening, and returns the variables that point programs here.
    pub(super) async fn listen(self: &Rc<Self>) -> io::Result<BTreeMap<String, String>> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let url = format!("http://{}", listener.local_addr()?);
        spawn_local(self.clone().accept(listener));
        let local = "localhost,127.0.0.1,::1";
        let variables = [("http_proxy", &url[..]), ("https_proxy", &url), ("no_proxy", local)];
        let both_cases = |(name, value): (&str, &str)| {
            [name.to_owned(), name.to_uppercase()].map(|name| (name, value.to_owned()))
        };
        Ok(variables.into_iter().flat_map(both_cases).collect())
    }

    async fn accept(self: Rc<Self>, listener: TcpListener) {
        let places = Arc::new(Semaphore::new(MOST_STREAMS));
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
        let mut links = self.0.borrow_mut();
        links.retain(|link| !link.is_closed());
        links.last().cloned()
    }
}
