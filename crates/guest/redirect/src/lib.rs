//! Sends the TCP connections of programs in the sandbox through its proxy.
//!
//! A database client knows nothing of proxies, and the sandbox has no route out and no DNS. So this
//! library is preloaded in place of libc's `getaddrinfo` and `connect`: a name gets a placeholder
//! address, and a connection is opened through SOCKS5. It needs no privilege, so it works on every
//! back end. It guards nothing: a program that avoids it has no network at all.

#![no_std]
#![allow(unsafe_code)]

#[cfg(supported)]
pub mod hooks;
#[cfg(supported)]
mod libc;
#[cfg(supported)]
mod names;
#[cfg(supported)]
mod socks;

/// This crate as a shared object. Empty on platforms other than 64-bit Linux.
#[cfg(not(shared_object))]
pub const SHARED_OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/redirect.so"));

/// Holds the proxy's port on 127.0.0.1. Without it the library changes nothing.
pub const PORT_VARIABLE: &core::ffi::CStr = c"TAKEBACK_PROXY_PORT";

#[cfg(shared_object)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    libc::abort()
}
