//! Removes what no save needs.
//!
//! Files are removed only under the folder's exclusive lock, and by manifests that were read under
//! it. So no save or resume is under way, and none can have come to need a piece since.

use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::SystemTime;

use crate::claim;
use crate::disk::{self, Stamp};
use crate::error::{At, Error, Result};
use crate::folder::Folder;
use crate::manifest::{Digest, MAX_PIECES};
use crate::name::Name;
use crate::pack::{Index, Pack, PackWriter, Piece};

/// The saves of one grant, and the pieces that they need.
pub(crate) struct Survey {
    folder: Arc<Folder>,
    pub saves: BTreeMap<Name, Surveyed>,
    pub index: Index,
}

pub(crate) struct Surveyed {
    pub stamp: Stamp,
    pub saved_at: SystemTime,
    pub needs: Needs,
}

pub(crate) enum Needs {
    Pieces(Vec<Digest>),
    /// Its manifest is damaged, and someone may yet mend it.
    OlderPacks,
    /// Its manifest is a later release's, or cannot be read just now.
    Everything,
}

/// When a pack is written again without the pieces that nothing needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Repack {
    IfHalfIsUnused,
    IfAnyIsUnused,
}

impl Survey {
    pub(crate) fn new(folder: Arc<Folder>) -> Result<Self> {
        let _lock = folder.lock_shared()?;
        let mut survey = Self { folder, saves: BTreeMap::new(), index: Index::new(Vec::new()) };
        survey.refresh().map(|()| survey)
    }

    /// Deletes the `unwanted` saves, unless they were replaced since the survey, and then what no
    /// save needs. False if a save or a resume was in the way.
    pub(crate) fn collect(mut self, unwanted: &[Name], repack: Repack) -> Result<bool> {
        Ok(self.remove(unwanted)? && (!self.repack(repack)? || self.remove(&[])?))
    }

    fn remove(&mut self, unwanted: &[Name]) -> Result<bool> {
        let folder = self.folder.clone();
        let Some(_lock) = folder.try_lock()? else { return Ok(false) };
        for name in unwanted {
            let path = folder.manifest_path(name);
            if Stamp::of(&path).ok() == self.saves.get(name).map(|save| save.stamp) {
                disk::remove(&path).at(&path)?;
            }
        }
        claim::sweep(&folder.claims);
        let mut unused = Vec::new();
        for inner in [&folder.saves, &folder.packs] {
            unused.extend(disk::files_in(inner, disk::PARTIAL).at(inner)?);
        }
        self.refresh()?;
        let needed = self.needed();
        // A pack whose index is damaged may be where the missing pieces are.
        let lacks_any = needed.iter().any(|digest| self.index.copies(digest).next().is_none());
        for pack in self.removable_packs().filter(|pack| !(lacks_any && pack.pieces.is_empty())) {
            let can_go = |piece: &Piece| {
                let newest = self.index.copies(&piece.digest).next();
                !needed.contains(&piece.digest)
                    || newest.is_some_and(|(its, copy)| its.path != pack.path && its.is_sound(copy))
            };
            if pack.pieces.iter().all(can_go) {
                unused.push(pack.path.clone());
            }
        }
        if !unused.is_empty() {
            // After a loss of power, no manifest may be back without its pieces.
            folder.sync_packs()?;
            disk::sync(&folder.saves).at(&folder.saves)?;
        }
        unused.iter().try_for_each(|path| disk::remove(path).at(path).map(drop))?;
        Ok(true)
    }

    /// Copies what is needed of wasteful packs to a new one, and says whether it did. That only
    /// adds a file, so saves and resumes go on meanwhile.
    fn repack(&mut self, when: Repack) -> Result<bool> {
        let folder = self.folder.clone();
        let _lock = folder.lock_shared()?;
        self.refresh()?;
        let (needed, packs) = (self.needed(), &folder.packs);
        let (mut writer, mut count) = (None, 0);
        for pack in self.removable_packs() {
            let is_kept_here = |piece: &&Piece| {
                let newest = self.index.copies(&piece.digest).next();
                needed.contains(&piece.digest)
                    && newest.is_some_and(|(_, copy)| std::ptr::eq(copy, *piece))
            };
            let kept: Vec<_> = pack.pieces.iter().filter(is_kept_here).collect();
            let bytes: u64 = kept.iter().map(|piece| u64::from(piece.bytes)).sum();
            let is_wasteful = match when {
                Repack::IfHalfIsUnused => 2 * bytes <= pack.stamp.bytes,
                Repack::IfAnyIsUnused => true,
            };
            if !is_wasteful
                || kept.len() == pack.pieces.len()
                || count + kept.len() > MAX_PIECES
                || disk::free_bytes(packs).at(packs)? < 2 * bytes
            {
                continue;
            }
            count += kept.len();
            for piece in kept {
                // A damaged piece stays where it is, and keeps its pack.
                let Some(bytes) = pack.read(piece).at(&pack.path)? else { continue };
                let writer = match &mut writer {
                    Some(writer) => writer,
                    none => none.insert(PackWriter::new(packs).at(packs)?),
                };
                writer.add(&piece.digest, &bytes).at(packs)?;
            }
        }
        writer.map_or(Ok(false), |writer| folder.add_pack(writer, &self.index).map(|()| true))
    }

    /// Reads only the manifests that are new.
    fn refresh(&mut self) -> Result<()> {
        let mut before = std::mem::take(&mut self.saves);
        for name in self.folder.names()? {
            let path = self.folder.manifest_path(&name);
            let stamp = match Stamp::of(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                stamp => stamp.at(&path)?,
            };
            let read = || {
                let (saved_at, needs) = match self.folder.manifest(&name) {
                    Ok(manifest) => (manifest.summary.time(), Needs::Pieces(manifest.pieces)),
                    Err(Error::Damaged(_)) => (stamp.modified, Needs::OlderPacks),
                    Err(_) => (stamp.modified, Needs::Everything),
                };
                Surveyed { stamp, saved_at, needs }
            };
            let save = before.remove(&name).filter(|save| save.stamp == stamp).unwrap_or_else(read);
            self.saves.insert(name, save);
        }
        self.index = self.folder.index()?;
        Ok(())
    }

    fn needed(&self) -> HashSet<Digest> {
        self.saves.values().flat_map(Surveyed::pieces).copied().collect()
    }

    /// Those that no unreadable manifest may need.
    fn removable_packs(&self) -> impl Iterator<Item = &Pack> {
        self.index.packs.iter().map(|pack| &**pack).filter(|pack| {
            self.saves.values().all(|save| match save.needs {
                Needs::Pieces(_) => true,
                Needs::OlderPacks => pack.stamp.modified > save.stamp.modified,
                Needs::Everything => false,
            })
        })
    }
}

impl Surveyed {
    pub(crate) fn pieces(&self) -> &[Digest] {
        match &self.needs {
            Needs::Pieces(pieces) => pieces,
            Needs::OlderPacks | Needs::Everything => &[],
        }
    }
}
