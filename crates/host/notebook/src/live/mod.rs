//! A notebook that is open on a Jupyter server: its shared document, and its kernel.

mod address;
mod remote_kernel;
mod room;
mod server;
mod shared;
mod socket;

pub use address::Address;
pub use remote_kernel::{Ending, KernelInfo, Ran, RemoteKernel};
pub use room::Room;
pub use server::Server;
