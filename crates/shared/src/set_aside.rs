//! Keeps copies of the files that takeback is about to replace or remove.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

/// Past this many paths, one flush of the whole file system is quicker than one for each.
const MAX_SINGLE_FLUSHES: usize = 64;

/// Copies of files leave this much of a disk free, or a twentieth of a small disk.
const RESERVE: u64 = 64 << 20;

/// Something that is about to be replaced or removed.
pub enum Original {
    File(File),
    Symlink(PathBuf),
}

/// Each with its path in the workspace.
pub type Originals<'a> = &'a mut dyn Iterator<Item = io::Result<(PathBuf, Original)>>;

/// The copies that one operation makes, in a folder named for the time in UTC. It is removed if it
/// is dropped before it is finished.
pub struct Batch {
    folder: PathBuf,
    unflushed: Vec<PathBuf>,
    is_finished: bool,
}

impl Batch {
    pub fn new(home: &Path) -> io::Result<Self> {
        fs::create_dir_all(home)?;
        let time = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S").to_string();
        let (mut folder, mut count) = (home.join(&time), 1);
        while !make_folder(&folder)? {
            count += 1;
            folder = home.join(format!("{time}-{count}"));
        }
        let unflushed = folder.ancestors().take(3).map(Path::to_owned).collect();
        Ok(Self { folder, unflushed, is_finished: false })
    }

    /// Makes a file at the relative `path`, which `write` fills.
    pub fn add_file<T>(
        &mut self,
        path: &Path,
        mode: u32,
        modified: Option<SystemTime>,
        write: impl FnOnce(&mut File) -> io::Result<T>,
    ) -> io::Result<T> {
        let place = self.place_for(path)?;
        let mut file = File::create_new(&place)?;
        let written = write(&mut file)?;
        file.set_permissions(Permissions::from_mode(mode & 0o755 | 0o400))?;
        modified.map_or(Ok(()), |time| file.set_modified(time))?;
        self.flush_later(place);
        Ok(written)
    }

    pub fn add_symlink(&mut self, path: &Path, target: &Path) -> io::Result<()> {
        symlink(target, self.place_for(path)?)
    }

    /// Returns the folder, once all of it is on the disk.
    pub fn finish(mut self) -> io::Result<PathBuf> {
        flush(&self.unflushed, |path| File::open(path))?;
        self.is_finished = true;
        Ok(self.folder.clone())
    }

    /// Makes the folders on the way. The path may come from a guest, so it must not lead out,
    /// whether by `..` or through a symlink that the guest sent earlier.
    fn place_for(&mut self, path: &Path) -> io::Result<PathBuf> {
        let mut place = self.folder.clone();
        for (depth, component) in path.components().enumerate() {
            if depth > 0 && make_folder(&place)? {
                self.flush_later(place.clone());
            }
            match component {
                Component::Normal(name) if place.symlink_metadata()?.is_dir() => place.push(name),
                _ => return Err(ErrorKind::InvalidFilename.into()),
            }
        }
        Ok(place)
    }

    fn flush_later(&mut self, path: PathBuf) {
        if self.unflushed.len() <= MAX_SINGLE_FLUSHES {
            self.unflushed.push(path);
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if !self.is_finished {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }
}

/// Waits until these files and folders, all of one file system, would survive a loss of power.
pub fn flush(paths: &[PathBuf], open: impl Fn(&Path) -> io::Result<File>) -> io::Result<()> {
    if paths.len() > MAX_SINGLE_FLUSHES {
        return flush_file_system(&open(&paths[0])?);
    }
    for path in paths {
        match open(path).and_then(|file| file.sync_all()) {
            // Some file systems cannot flush a folder.
            Err(error) if error.kind() == ErrorKind::InvalidInput => {}
            other => other?,
        }
    }
    Ok(())
}

/// How much more free space the disk of `file` would need to take `bytes` of copies.
pub fn lacking_space(file: impl AsFd, bytes: u64) -> u64 {
    // Some network file systems give no figures.
    let disk = rustix::fs::fstatvfs(file).ok().filter(|disk| bytes > 0 && disk.f_blocks > 0);
    disk.map_or(0, |disk| {
        let [free, all] = [disk.f_bavail, disk.f_blocks].map(|n| n.saturating_mul(disk.f_frsize));
        bytes.saturating_add(RESERVE.min(all / 20)).saturating_sub(free)
    })
}

/// Whether the two have the same bytes from where each stands to its end.
pub fn same_bytes(one: impl Read, other: impl Read) -> io::Result<bool> {
    let mut one = BufReader::with_capacity(256 << 10, one);
    let mut other = BufReader::with_capacity(256 << 10, other);
    loop {
        let (left, right) = (one.fill_buf()?, other.fill_buf()?);
        let length = left.len().min(right.len());
        if length == 0 || left[..length] != right[..length] {
            return Ok(left.is_empty() && right.is_empty());
        }
        one.consume(length);
        other.consume(length);
    }
}

/// False if something is there already. In a container, cells may read it as another user.
fn make_folder(path: &Path) -> io::Result<bool> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        made => made
            .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755)))
            .map(|()| true),
    }
}

#[cfg(target_os = "linux")]
fn flush_file_system(file: &File) -> io::Result<()> {
    Ok(rustix::fs::syncfs(file)?)
}

#[cfg(not(target_os = "linux"))]
fn flush_file_system(_: &File) -> io::Result<()> {
    rustix::fs::sync();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_leads_out_of_a_batch_and_an_unfinished_one_is_removed() {
        let top = tempfile::tempdir().unwrap();
        let mut batch = Batch::new(&top.path().join("home")).unwrap();
        batch.add_symlink("link".as_ref(), top.path()).unwrap();
        let absolute = top.path().join("out");
        for path in ["../out", "a/../../out", "link/out", "link", "", absolute.to_str().unwrap()] {
            assert!(batch.add_file(path.as_ref(), 0o644, None, |_| Ok(())).is_err(), "{path}");
            assert!(batch.add_symlink(path.as_ref(), "x".as_ref()).is_err(), "{path}");
        }
        drop(batch);
        assert_eq!(fs::read_dir(top.path()).unwrap().count(), 1);
        assert_eq!(fs::read_dir(top.path().join("home")).unwrap().count(), 0);
    }
}
