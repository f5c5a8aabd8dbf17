//! The whole store: its grants, and which automatic saves stay.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use takeback_shared::lock;

use crate::collect::{Repack, Survey};
use crate::disk::{self, Stamp};
use crate::error::{At, Error, Result};
use crate::folder::Folder;
use crate::manifest::{Digest, LIFETIME};
use crate::name::Name;
use crate::presence::Servers;
use crate::saves::Saves;

/// What automatic saves leave free on the disk.
pub const RESERVE_BYTES: u64 = 2 << 30;

const TIDY_INTERVAL: Duration = Duration::from_secs(3600);
/// Holds the size of all packs when the store was last tidied.
const TIDIED: &str = "tidied";
const LAYOUT: &str = "v1";
const LOCAL: &str = "local";
const GRANT: &str = "grant-";

pub struct Store {
    root: PathBuf,
    folders: Mutex<HashMap<PathBuf, Arc<Folder>>>,
    /// Two at once would be in each other's way.
    tidying: Mutex<()>,
}

impl Store {
    /// Makes the folder if need be. All of ours lies one level down, so that the folder itself may
    /// hold other things, and be open to other users.
    pub fn open(folder: &Path) -> Result<Self> {
        let inner = std::path::absolute(folder).at(folder)?.join(LAYOUT);
        disk::make_folder(&inner).at(folder)?;
        let root = folder.canonicalize().at(folder)?;
        let found = inner.symlink_metadata().at(&inner)?;
        if !found.is_dir() || found.uid() != rustix::process::geteuid().as_raw() {
            return Err(Error::NotOurs(inner));
        }
        // A copy of a store may have lost its modes.
        if found.mode() & 0o077 != 0 {
            fs::set_permissions(&inner, PermissionsExt::from_mode(0o700)).at(&inner)?;
        }
        Ok(Self { root, folders: Mutex::default(), tidying: Mutex::default() })
    }

    pub fn path(&self) -> &Path {
        &self.root
    }

    /// Without a grant, those of the user who runs the server.
    pub fn saves(&self, grant: Option<&str>) -> Saves {
        let name = match grant {
            Some(grant) => format!("{GRANT}{}", &blake3::hash(grant.as_bytes()).to_hex()[..32]),
            None => LOCAL.to_owned(),
        };
        Saves(self.folder(self.root.join(LAYOUT).join(name)))
    }

    pub fn servers(&self) -> Servers {
        Servers { folder: self.root.join(LAYOUT).join("servers") }
    }

    /// Deletes the automatic saves that have expired or are over the `budget`, and collects what no
    /// save needs. False if a save or a resume was in the way of some of that.
    pub fn tidy(&self, budget: Option<u64>, now: SystemTime) -> Result<bool> {
        let _turn = lock(&self.tidying);
        self.servers().sweep();
        let (mut surveys, mut outcome) = (Vec::new(), Ok(true));
        for folder in self.all_folders()? {
            // One grant's trouble must not keep the others' saves for ever.
            match Survey::new(folder) {
                Ok(survey) => surveys.push(survey),
                Err(error) => outcome = Err(error),
            }
        }
        let (unwanted, repack) = choose(&surveys, budget.unwrap_or(u64::MAX), now);
        for (survey, unwanted) in surveys.into_iter().zip(unwanted) {
            let collected = survey.collect(&unwanted, repack);
            outcome = outcome.and_then(|is_done| Ok(collected? && is_done));
        }
        outcome
    }

    /// As [`Self::tidy`], which reads every manifest, but only if the store may be over its budget,
    /// has grown by a quarter, or has not been tidied for an hour.
    pub fn tidy_if_due(&self, budget: Option<u64>) -> Result<bool> {
        let record = self.root.join(LAYOUT).join(TIDIED);
        let age = Stamp::of(&record).ok().and_then(|stamp| stamp.modified.elapsed().ok());
        let before = fs::read_to_string(&record).ok().and_then(|text| text.parse::<u64>().ok());
        let limit = before.map_or(0, |bytes| bytes.saturating_add(bytes / 4));
        if age.is_some_and(|age| age < TIDY_INTERVAL)
            && self.bytes_on_disk()? <= limit.min(budget.unwrap_or(u64::MAX))
        {
            return Ok(true);
        }
        let is_done = self.tidy(budget, SystemTime::now())?;
        if is_done {
            let mut file = disk::open_lock(&record).at(&record)?;
            let bytes = self.bytes_on_disk()?;
            file.set_len(0).and_then(|()| write!(file, "{bytes}")).at(&record)?;
        }
        Ok(is_done)
    }

    /// Deletes the automatic saves that have expired, and every piece that no save needs.
    pub fn collect(&self) -> Result<()> {
        self.tidy(None, SystemTime::now())?;
        self.all_folders()?.into_iter().try_for_each(|folder| Saves(folder).collect().map(drop))
    }

    fn bytes_on_disk(&self) -> Result<u64> {
        let mut bytes = 0;
        for folder in self.all_folders()? {
            let files = disk::entries(&folder.packs).at(&folder.packs)?;
            bytes +=
                files.iter().flat_map(|path| Stamp::of(path)).map(|its| its.bytes).sum::<u64>();
        }
        Ok(bytes)
    }

    fn all_folders(&self) -> Result<Vec<Arc<Folder>>> {
        let is_a_grants = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name == LOCAL || name.starts_with(GRANT)
        };
        let paths = disk::entries(&self.root.join(LAYOUT)).at(&self.root)?;
        Ok(paths.into_iter().filter(is_a_grants).map(|path| self.folder(path)).collect())
    }

    fn folder(&self, path: PathBuf) -> Arc<Folder> {
        let mut folders = lock(&self.folders);
        folders.entry(path.clone()).or_insert_with(|| Arc::new(Folder::new(path))).clone()
    }
}

/// The saves to delete from each grant. What a named save needs counts against no budget.
fn choose(surveys: &[Survey], budget: u64, now: SystemTime) -> (Vec<Vec<Name>>, Repack) {
    let mut counted: Vec<HashSet<Digest>> = vec![HashSet::new(); surveys.len()];
    let mut count = |grant: usize, pieces: &[Digest]| -> u64 {
        let new = pieces.iter().filter(|digest| counted[grant].insert(**digest));
        new.map(|digest| surveys[grant].index.bytes_of(digest)).sum()
    };
    let (mut automatic, mut on_disk, mut named) = (Vec::new(), 0, 0);
    for (grant, survey) in surveys.iter().enumerate() {
        on_disk += survey.index.packs.iter().map(|pack| pack.stamp.bytes).sum::<u64>();
        for (name, save) in &survey.saves {
            if name.is_automatic() {
                automatic.push((grant, name, save));
            } else {
                named += count(grant, save.pieces());
            }
        }
    }
    let is_over = on_disk.saturating_sub(named) > budget;
    // A little room is made, or every save from then on would have whole packs written again.
    let limit = if is_over { budget - budget / 10 } else { budget };
    automatic.sort_by_key(|(.., save)| std::cmp::Reverse(save.saved_at));
    let (mut unwanted, mut used) = (vec![Vec::new(); surveys.len()], 0);
    for (rank, (grant, name, save)) in automatic.into_iter().enumerate() {
        used += count(grant, save.pieces());
        let has_expired = now.duration_since(save.saved_at).is_ok_and(|age| age > LIFETIME);
        if has_expired || used > if rank == 0 { budget } else { limit } {
            unwanted[grant].push(name.clone());
        }
    }
    (unwanted, if is_over { Repack::IfAnyIsUnused } else { Repack::IfHalfIsUnused })
}
