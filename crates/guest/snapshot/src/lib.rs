//! Freezes a copy of a process, threads included, and wakes clones of it.
//!
//! The code runs while other threads are parked at arbitrary points, perhaps inside `malloc`.
//! It therefore makes raw system calls and allocates from an arena of its own.
//! `docs/how-it-works.md` describes the method.

#![no_std]
#![allow(unsafe_code)]

#[cfg(supported)]
extern crate alloc;

#[cfg(supported)]
mod agent;
#[cfg(supported)]
mod arena;
#[cfg(supported)]
mod blame;
#[cfg(supported)]
mod descriptors;
#[cfg(supported)]
pub mod entry;
#[cfg(supported)]
mod export;
#[cfg(supported)]
mod hot_pages;
#[cfg(supported)]
mod mappings;
#[cfg(supported)]
mod object_heap;
pub mod protocol;
#[cfg(supported)]
mod read_only;
#[cfg(supported)]
mod report;
#[cfg(supported)]
mod sys;
#[cfg(supported)]
mod threads;

/// The code of the program that resumes an image. Empty where snapshots are not supported.
pub fn restorer() -> &'static [u8] {
    cfg_select! {
        supported => agent::program(),
        _ => &[],
    }
}

/// This crate as a shared object. Empty where snapshots are not supported.
#[cfg(not(shared_object))]
pub const SHARED_OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/snapshot.so"));

#[cfg(shared_object)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    sys::exit(101)
}

// The prebuilt `alloc` refers to these, though nothing unwinds when a panic ends the process.
#[cfg(shared_object)]
core::arch::global_asm!(
    ".globl rust_eh_personality, _Unwind_Resume",
    ".hidden rust_eh_personality, _Unwind_Resume",
    "rust_eh_personality:",
    "_Unwind_Resume:",
    "ud2",
);
