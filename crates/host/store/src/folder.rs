//! One grant's folder: where its files are, and the lock that keeps collection from its users.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use takeback_shared::lock;

use crate::disk::{self, Stamp};
use crate::error::{At, Error, Result};
use crate::manifest::{Manifest, Summary};
use crate::name::Name;
use crate::pack::{Index, Pack, PackWriter};

const SAVE: &str = "save";

pub(crate) struct Folder {
    pub path: PathBuf,
    pub saves: PathBuf,
    pub packs: PathBuf,
    pub claims: PathBuf,
    known: Mutex<HashMap<PathBuf, Arc<Pack>>>,
    is_synced: AtomicBool,
}

/// A hold on the folder's lock.
pub(crate) struct Lock(File);

impl Folder {
    pub(crate) fn new(path: PathBuf) -> Self {
        let [saves, packs, claims] = ["saves", "packs", "claims"].map(|name| path.join(name));
        Self { path, saves, packs, claims, known: Mutex::default(), is_synced: false.into() }
    }

    /// Nothing is collected while this is held. Makes the folder if need be.
    pub(crate) fn lock_shared(&self) -> Result<Lock> {
        for folder in [&self.saves, &self.packs] {
            disk::make_folder(folder).at(folder)?;
        }
        let file = disk::open_lock(&self.path.join("lock")).at(&self.path)?;
        file.lock_shared().at(&self.path)?;
        Ok(Lock(file))
    }

    /// None while a save or a resume is under way.
    pub(crate) fn try_lock(&self) -> Result<Option<Lock>> {
        let file = disk::open_lock(&self.path.join("lock")).at(&self.path)?;
        Ok(disk::was_granted(file.try_lock()).at(&self.path)?.then(|| Lock(file)))
    }

    pub(crate) fn names(&self) -> Result<Vec<Name>> {
        let files = disk::files_in(&self.saves, SAVE).at(&self.saves)?;
        Ok(files.iter().filter_map(|path| Name::of_file(path, SAVE)).collect())
    }

    pub(crate) fn manifest_path(&self, name: &Name) -> PathBuf {
        self.saves.join(name.file_name(SAVE))
    }

    pub(crate) fn manifest(&self, name: &Name) -> Result<Manifest> {
        let path = self.manifest_path(name);
        Manifest::read(open(&path)?, &path)
    }

    pub(crate) fn summary(&self, name: &Name) -> Result<Summary> {
        let path = self.manifest_path(name);
        Summary::read(&mut open(&path)?, &path)
    }

    /// Hold a lock for as long as it is used.
    pub(crate) fn index(&self) -> Result<Index> {
        let mut known = lock(&self.known);
        let mut packs = Vec::new();
        for path in disk::files_in(&self.packs, "pack").at(&self.packs)? {
            let stamp = Stamp::of(&path).at(&path)?;
            packs.push(match known.get(&path).filter(|pack| pack.stamp == stamp) {
                Some(pack) => pack.clone(),
                None => Arc::new(Pack::open(&path).at(&path)?),
            });
        }
        *known = packs.iter().map(|pack| (pack.path.clone(), pack.clone())).collect();
        drop(known);
        Ok(Index::new(packs))
    }

    /// Puts the pack after all those of `index`.
    pub(crate) fn add_pack(&self, writer: PackWriter, index: &Index) -> Result<()> {
        let number = index.packs.last().map_or(0, |pack| pack.number()).saturating_add(1);
        let path = self.packs.join(format!("{number:012}-{}.pack", uuid::Uuid::new_v4().simple()));
        let pack = writer.finish(&path).at(&self.packs)?;
        lock(&self.known).insert(path, Arc::new(pack));
        Ok(())
    }

    /// Makes the names of all packs last, also one whose writer was killed before it could.
    pub(crate) fn sync_packs(&self) -> Result<()> {
        if !self.is_synced.load(Ordering::Relaxed) {
            // The folders up to the store's own may be new too. The one above may not be readable.
            self.path.ancestors().take(4).for_each(|folder| drop(disk::sync(folder)));
            self.is_synced.store(true, Ordering::Relaxed);
        }
        disk::sync(&self.packs).at(&self.packs)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // A child between fork and exec shares the lock, so closing alone may not release it.
        let _ = self.0.unlock();
    }
}

fn open(path: &Path) -> Result<BufReader<File>> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Err(Error::NotFound),
        opened => opened.map(BufReader::new).at(path),
    }
}
