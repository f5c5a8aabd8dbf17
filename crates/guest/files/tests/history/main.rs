#![cfg(target_os = "linux")]

mod cases;
mod model;

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use memmap2::MmapMut;
use takeback_files::{History, Options, SetAside};
use takeback_shared::set_aside::{Batch, Original};

fn start(folder: &Path, adjust: impl FnOnce(&mut Options)) -> History {
    let mut options =
        Options::new(1 << 30, set_aside_in(folder), || vec![std::process::id() as i32]);
    options.first_scan_wait = Duration::from_secs(600);
    adjust(&mut options);
    History::start(folder, options)
}

/// Keeps the copies in a part of the workspace that has no history.
fn set_aside_in(folder: &Path) -> SetAside {
    let home = folder.join(".takeback/kept");
    Arc::new(move |originals| {
        let mut batch = Batch::new(&home)?;
        for original in originals {
            match original? {
                (path, Original::Symlink(target)) => batch.add_symlink(&path, &target)?,
                (path, Original::File(mut file)) => {
                    batch.add_file(&path, 0o644, None, |copy| std::io::copy(&mut file, copy))?;
                }
            }
        }
        batch.finish()
    })
}

fn open(path: &Path) -> File {
    fs::OpenOptions::new().read(true).write(true).open(path).unwrap()
}

#[allow(unsafe_code, reason = "there is no safe way to map a file")]
fn map(file: &File) -> MmapMut {
    // SAFETY: the tests touch a mapping only within the file's length, and from one thread.
    unsafe { MmapMut::map_mut(file) }.unwrap()
}
