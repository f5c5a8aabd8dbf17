#![cfg(target_os = "linux")]

mod cases;
mod model;
mod set_aside;

use std::fs::{self, File};
use std::path::Path;

use memmap2::MmapMut;
use takeback_files::{History, Options, SetAside};

use self::set_aside::set_aside_in;

fn start(folder: &Path, adjust: impl FnOnce(&mut Options)) -> History {
    let mut options =
        Options::new(1 << 30, set_aside_in(folder), || vec![std::process::id() as i32]);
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
