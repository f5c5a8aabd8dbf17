#![cfg(target_os = "linux")]

mod cases;
mod model;

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use memmap2::MmapMut;
use takeback_files::{History, Options};

fn start(folder: &Path, adjust: impl FnOnce(&mut Options)) -> History {
    let mut options = Options::new(1 << 30, || vec![std::process::id() as i32]);
    options.first_scan_wait = Duration::from_secs(600);
    adjust(&mut options);
    History::start(folder, options)
}

fn open(path: &Path) -> File {
    fs::OpenOptions::new().read(true).write(true).open(path).unwrap()
}

#[allow(unsafe_code, reason = "there is no safe way to map a file")]
fn map(file: &File) -> MmapMut {
    // SAFETY: the tests touch a mapping only within the file's length, and from one thread.
    unsafe { MmapMut::map_mut(file) }.unwrap()
}
