//! Opens streams to a host. A pod may have several, so each stream goes to the one it concerns.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;

use takeback_wire::{Header, JobId, Link, Sender, Stream, StreamKind};

#[derive(Default)]
pub(crate) struct Uplink {
    /// The hosts that are connected, the one that made the latest request last.
    links: RefCell<Vec<Link>>,
    routes: RefCell<BTreeMap<u32, Route>>,
}

/// Where a branch's streams go: to the host that gave it its latest cell.
pub(crate) struct Route {
    pub link: Link,
    pub kernel: i32,
    /// Set while that cell runs.
    pub cell: Option<JobId>,
}

impl Uplink {
    pub(crate) async fn open(&self, header: Header) -> io::Result<Stream> {
        let link = self.link_to(header.branch).ok_or(io::ErrorKind::NotConnected)?;
        let mut stream = link.open().await?;
        Sender::new(&mut stream).send(&header, &[]).await?;
        Ok(stream)
    }

    /// For a stream that this kernel, or one of its subprocesses, has caused.
    pub(crate) fn header(&self, kind: StreamKind, kernel: Option<i32>) -> Header {
        let routes = self.routes.borrow();
        let found =
            routes.iter().find(|(_, route)| routes.len() == 1 || Some(route.kernel) == kernel);
        let (branch, cell) = found.map(|(branch, route)| (*branch, route.cell)).unzip();
        Header { kind, branch, cell: cell.flatten() }
    }

    /// Whether [`Self::header`] needs to be told the kernel.
    pub(crate) fn has_several_routes(&self) -> bool {
        self.routes.borrow().len() > 1
    }

    pub(crate) fn set_route(&self, branch: u32, route: Route) {
        self.routes.borrow_mut().insert(branch, route);
    }

    pub(crate) fn end_cell(&self, branch: u32) {
        self.routes.borrow_mut().entry(branch).and_modify(|route| route.cell = None);
    }

    pub(crate) fn remove_route(&self, branch: u32) {
        self.routes.borrow_mut().remove(&branch);
    }

    pub(crate) fn prefer(&self, link: &Link) {
        let mut links = self.links.borrow_mut();
        links.retain(|other| !other.is_closed() && !other.is(link));
        links.push(link.clone());
    }

    fn link_to(&self, branch: Option<u32>) -> Option<Link> {
        let (links, routes) = (self.links.borrow(), self.routes.borrow());
        let routed = branch.and_then(|branch| routes.get(&branch)).map(|route| &route.link);
        routed.into_iter().chain(links.iter().rev()).find(|link| !link.is_closed()).cloned()
    }
}
