//! A folder to pieces and back.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::Duration;

use takeback_files::archive::{Archive, Cache, Existing, PieceSink, pack, unpack};
use takeback_wire::Digest;
use tempfile::TempDir;

#[derive(Default)]
struct Pieces {
    all: HashMap<Digest, Vec<u8>>,
    /// A piece is put whenever it is read, so this is how much was read.
    bytes_put: usize,
}

impl PieceSink for Pieces {
    fn missing(&mut self, digests: Vec<Digest>) -> io::Result<HashSet<Digest>> {
        Ok(digests.into_iter().filter(|digest| !self.all.contains_key(digest)).collect())
    }

    fn put(&mut self, digest: Digest, bytes: Vec<u8>) -> io::Result<()> {
        self.bytes_put += bytes.len();
        self.all.insert(digest, bytes);
        Ok(())
    }
}

impl Pieces {
    fn pack(&mut self, folder: &Path, cache: &mut Cache) -> Archive {
        self.bytes_put = 0;
        pack(folder, None, &|| vec![std::process::id() as i32], cache, self).unwrap().archive
    }

    /// A file that was written a moment ago is read again, as its time may hide a second write.
    fn pack_until_nothing_is_read(&mut self, folder: &Path, cache: &mut Cache) {
        for _ in 0..1000 {
            self.pack(folder, cache);
            if self.bytes_put == 0 {
                return;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        panic!("unchanged files are read each time");
    }

    fn unpack(&self, archive: &Archive) -> TempDir {
        let (folder, mut wanted) = (TempDir::new().unwrap(), archive.wanted().into_iter());
        let mut next = || Ok(self.all[&wanted.next().unwrap()].clone());
        unpack(folder.path(), archive, Existing::Keep, &mut next).unwrap();
        folder
    }
}

#[test]
fn only_what_has_changed_or_is_lacking_is_read_again() {
    let (folder, mut pieces, mut cache) =
        (TempDir::new().unwrap(), Pieces::default(), Cache::default());
    for number in 0..500 {
        fs::write(folder.path().join(number.to_string()), format!("{number:1000}")).unwrap();
    }
    fs::write(folder.path().join("large"), vec![7; 3 << 20]).unwrap();
    pieces.pack_until_nothing_is_read(folder.path(), &mut cache);

    fs::write(folder.path().join("250"), "changed").unwrap();
    let changed = pieces.pack(folder.path(), &mut cache);
    assert!((1..200_000).contains(&pieces.bytes_put), "{}", pieces.bytes_put);
    assert_eq!(fs::read(pieces.unpack(&changed).path().join("250")).unwrap(), b"changed");

    pieces.all.clear();
    let again = pieces.pack(folder.path(), &mut cache);
    assert!(fs::read(pieces.unpack(&again).path().join("large")).unwrap() == vec![7; 3 << 20]);
}

#[test]
#[allow(unsafe_code, reason = "a mapping is what is being tested")]
fn a_write_through_a_mapping_is_saved_though_no_time_shows_it() {
    let (folder, mut pieces, mut cache) =
        (TempDir::new().unwrap(), Pieces::default(), Cache::default());
    let path = folder.path().join("mapped");
    fs::write(&path, "one").unwrap();
    let file = File::options().read(true).write(true).open(&path).unwrap();
    // SAFETY: there is no safe way to map a file, and nothing else changes this one.
    let mut mapping = unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap();
    mapping.copy_from_slice(b"two");
    std::thread::sleep(Duration::from_millis(30));
    pieces.pack(folder.path(), &mut cache);

    mapping.copy_from_slice(b"six");
    let archive = pieces.pack(folder.path(), &mut cache);
    assert_eq!(fs::read(pieces.unpack(&archive).path().join("mapped")).unwrap(), b"six");
}
