//! Compiles this crate a second time, as the shared object that programs in the sandbox preload.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(shared_object, supported)");
    let object = PathBuf::from(env::var("OUT_DIR").unwrap_or_default()).join("redirect.so");
    // Programs in the sandbox load the object, so it is for glibc even where the guest is for musl.
    let guest_target = env::var("TARGET").unwrap_or_default();
    let target = guest_target.replace("-musl", "-gnu");
    let linker = env::var("RUSTC_LINKER").ok().filter(|_| target == guest_target);
    if !["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"].contains(&target.as_str()) {
        return std::fs::write(object, []).expect("the build folder is writable");
    }
    println!("cargo::rustc-cfg=supported");
    let status = Command::new(env::var("RUSTC").unwrap_or_default())
        .args(["src/lib.rs", "--crate-name=takeback_redirect", "--crate-type=cdylib"])
        .args(["--edition=2024", "--cfg=shared_object", "--cfg=supported", "--target", &target])
        .args(["-Copt-level=2", "-Cpanic=abort", "-Clto=fat", "-Cstrip=symbols"])
        // libc is not linked, so the object asks for no symbol version and loads on any glibc.
        // Before 2.34, `dlsym` is in a library of its own.
        .arg("-Clink-arg=-Wl,--no-as-needed,-l:libdl.so.2")
        .args(linker.map(|linker| format!("-Clinker={linker}")))
        .arg("-o")
        .arg(object)
        .status();
    assert!(status.expect("rustc starts").success(), "the redirect library did not compile");
}
