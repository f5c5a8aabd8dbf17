//! The parsers that read untrusted bytes, each with inputs to start from.

mod frames;
mod image;
mod mesh;
mod messages;
mod network;
mod policy;
mod session;
mod store;

#[derive(Clone, Copy)]
pub struct Target {
    pub name: &'static str,
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Says whether the input was understood. A panic is a finding.
    pub read: fn(&[u8]) -> bool,
}

pub const TARGETS: [Target; 10] = [
    Target { name: "drawing", seeds: mesh::seeds, read: mesh::draw },
    Target { name: "frames", seeds: frames::seeds, read: frames::read },
    Target { name: "image", seeds: image::seeds, read: image::read },
    Target { name: "mesh", seeds: mesh::seeds, read: mesh::read },
    Target { name: "messages", seeds: messages::seeds, read: messages::read },
    Target { name: "network", seeds: network::seeds, read: network::read },
    Target { name: "policy", seeds: policy::seeds, read: policy::read },
    Target { name: "session", seeds: session::seeds, read: session::read },
    Target { name: "store-manifest", seeds: store::manifest_seeds, read: store::read_manifest },
    Target { name: "store-pack", seeds: store::pack_seeds, read: store::read_pack },
];

fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
    runtime.expect("a runtime with no I/O").block_on(work)
}
