//! A save that is being written. Until it is committed, it changes nothing.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use takeback_shared::lock;

use crate::disk;
use crate::error::{At, Error, Result};
use crate::folder::{Folder, Lock};
use crate::manifest::{Contents, Digest, MAX_PIECES, Manifest, Summary};
use crate::name::Name;
use crate::pack::{Index, MAX_PIECE_BYTES, PackWriter};

/// Several threads may fill it at once.
pub struct Draft {
    folder: Arc<Folder>,
    index: Index,
    room: Room,
    state: Mutex<State>,
    _lock: Lock,
}

/// How much of the disk a save may take.
#[derive(Clone, Copy)]
pub struct Room {
    pub max_bytes: u64,
    /// What must stay free.
    pub reserve_bytes: u64,
}

#[derive(Default)]
struct State {
    pieces: BTreeSet<Digest>,
    bytes: u64,
    pack: Option<PackWriter>,
}

impl Room {
    pub const ANY: Self = Self { max_bytes: u64::MAX, reserve_bytes: 0 };
}

impl Draft {
    /// Those that the store has become part of the save. The others do only once they are put.
    pub fn missing(&self, offered: &[Digest]) -> Result<Vec<Digest>> {
        let mut missing = Vec::new();
        for digest in offered {
            match self.index.copies(digest).find(|(pack, piece)| pack.is_sound(piece)) {
                Some((_, piece)) => {
                    lock(&self.state).add(*digest, piece.bytes.into(), self.room)?
                }
                None if lock(&self.state).pieces.contains(digest) => {}
                None => missing.push(*digest),
            }
        }
        Ok(missing)
    }

    pub fn put(&self, digest: Digest, bytes: &[u8]) -> Result<()> {
        if bytes.len() > MAX_PIECE_BYTES {
            return Err(Error::Guest("sent a piece that is too large"));
        }
        if blake3::hash(bytes) != digest {
            return Err(Error::Guest("sent a piece that does not match its hash"));
        }
        // A guest need not offer a piece before it sends it.
        if self.missing(&[digest])?.is_empty() {
            return Ok(());
        }
        self.check_reserve()?;
        let (state, packs) = (&mut *lock(&self.state), &self.folder.packs);
        if state.pieces.contains(&digest) {
            return Ok(());
        }
        let pack = match &mut state.pack {
            Some(pack) => pack,
            none => none.insert(PackWriter::new(packs).at(packs)?),
        };
        pack.add(&digest, bytes).at(packs)?;
        state.add(digest, bytes.len() as u64, self.room)
    }

    /// Replaces any save of that name. When this returns, the save survives a loss of power.
    pub fn commit(&self, name: &Name, summary: Summary, contents: Contents) -> Result<Summary> {
        let State { pieces, bytes, pack } = std::mem::take(&mut *lock(&self.state));
        if !pieces.contains(&contents.root) {
            return Err(Error::Guest("did not send every piece"));
        }
        let summary = Summary { saved_at: now(), bytes, ..summary };
        let manifest = Manifest { summary, contents, pieces: pieces.into_iter().collect() };
        let saves = &self.folder.saves;
        // Written first, so that a disk with no room for it is not left with the pack.
        let mut file = disk::partial_file(saves).at(saves)?;
        file.write_all(&manifest.to_bytes()?).at(saves)?;
        pack.map(|pack| self.folder.add_pack(pack, &self.index)).transpose()?;
        self.folder.sync_packs()?;
        // Should it ever be damaged, collection spares the packs that are no newer than it.
        file.as_file().set_modified(SystemTime::now()).at(saves)?;
        disk::publish(file, &self.folder.manifest_path(name)).at(saves)?;
        disk::sync(saves).at(saves)?;
        Ok(manifest.summary)
    }

    /// Keeps what a name holds now as an automatic save too, and returns the name of that.
    pub fn keep_earlier(&self, name: &Name) -> Result<Name> {
        let (mut manifest, copy) = (self.folder.manifest(name)?, Name::automatic());
        // It has its seven days from now, and is the newest save of no handle.
        (manifest.summary.saved_at, manifest.summary.handle) = (now(), String::new());
        let saves = &self.folder.saves;
        let mut file = disk::partial_file(saves).at(saves)?;
        file.write_all(&manifest.to_bytes()?).at(saves)?;
        disk::publish(file, &self.folder.manifest_path(&copy)).at(saves)?;
        disk::sync(saves).at(saves).map(|()| copy)
    }

    pub(crate) fn new(folder: Arc<Folder>, room: Room) -> Result<Self> {
        let (_lock, index) = (folder.lock_shared()?, folder.index()?);
        let draft = Self { folder, index, room, state: Mutex::default(), _lock };
        draft.check_reserve().map(|()| draft)
    }

    fn check_reserve(&self) -> Result<()> {
        let (path, reserve) = (&self.folder.path, self.room.reserve_bytes);
        if reserve > 0 && disk::free_bytes(path).at(path)? < reserve {
            return Err(Error::LowOnDisk(path.clone()));
        }
        Ok(())
    }
}

impl State {
    fn add(&mut self, digest: Digest, bytes: u64, room: Room) -> Result<()> {
        if self.pieces.len() >= MAX_PIECES {
            return Err(Error::Guest("has more pieces than a save can hold"));
        }
        if self.pieces.insert(digest) {
            self.bytes += bytes;
        }
        if self.bytes > room.max_bytes { Err(Error::OverBudget) } else { Ok(()) }
    }
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
