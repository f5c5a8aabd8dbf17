//! Compiles this crate a second time, as the shared object that the kernel loads.
//!
//! `cargo install` ships nothing but the binary, so the object is embedded. The crate has no
//! dependencies so that one call of `rustc` builds it.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(shared_object, supported)");
    let variable = |name| env::var(name).unwrap_or_default();
    let output = PathBuf::from(variable("OUT_DIR")).join("snapshot.so");
    // Python loads the object, so it is for glibc even where the guest is for musl.
    let target = variable("TARGET").replace("-musl", "-gnu");
    if target != "x86_64-unknown-linux-gnu" {
        std::fs::write(output, []).expect("the build folder is writable");
        return;
    }
    println!("cargo::rustc-cfg=supported");

    let mut rustc = Command::new(variable("RUSTC"));
    rustc
        .args(["src/lib.rs", "--crate-name=takeback_snapshot", "--crate-type=cdylib"])
        .args(["--edition=2024", "--cfg=shared_object", "--cfg=supported", "--target", &target])
        .args(["-Copt-level=2", "-Cpanic=abort", "-Clto=fat", "-Cstrip=debuginfo"])
        // Binding a symbol lazily takes the loader's lock, which a parked thread may hold.
        .args(["-Crelro-level=full", "-o"])
        .arg(output);
    if let Ok(linker) = env::var("RUSTC_LINKER")
        && target == variable("TARGET")
    {
        rustc.arg(format!("-Clinker={linker}"));
    }
    let status = rustc.status().expect("rustc starts");
    assert!(status.success(), "the snapshot library did not compile");
}
