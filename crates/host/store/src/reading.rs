//! A save that is being resumed. It stays whole, even if it is replaced or deleted meanwhile.

use crate::error::{At, Error, Result};
use crate::folder::{Folder, Lock};
use crate::manifest::{Digest, Manifest};
use crate::name::Name;
use crate::pack::Index;

pub struct Reading {
    pub manifest: Manifest,
    index: Index,
    _lock: Lock,
}

impl Reading {
    /// Checks the hash. A guest gets no piece of any other save.
    pub fn get(&self, digest: &Digest) -> Result<Vec<u8>> {
        let mut error = Error::Guest("asked for a piece that is not in the save");
        if self.manifest.pieces.binary_search(digest).is_err() {
            return Err(error);
        }
        for (pack, piece) in self.index.copies(digest) {
            error = match pack.read(piece).at(&pack.path) {
                Ok(Some(bytes)) => return Ok(bytes),
                Ok(None) => Error::Damaged(format!(
                    "a piece in '{}' does not match its hash",
                    pack.path.display()
                )),
                Err(error) => error,
            };
        }
        Err(error)
    }

    pub(crate) fn new(folder: &Folder, name: &Name) -> Result<Self> {
        let _lock = folder.lock_shared()?;
        let (manifest, index) = (folder.manifest(name)?, folder.index()?);
        let is_missing = |digest: &&Digest| index.copies(digest).next().is_none();
        let missing = manifest.pieces.iter().filter(is_missing).count();
        if missing == 0 {
            return Ok(Self { manifest, index, _lock });
        }
        let cause = match index.packs.iter().find(|pack| pack.pieces.is_empty()) {
            Some(pack) => format!("'{}' is cut off or was changed", pack.path.display()),
            None => format!("a file has gone from '{}'", folder.packs.display()),
        };
        let all = manifest.pieces.len();
        Err(Error::Damaged(format!("it lacks {missing} of its {all} pieces, as {cause}")))
    }
}
