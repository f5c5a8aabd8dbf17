//! What a save is made of. All of it is stored, and must open in every later release.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use takeback_files::archive::{Archive, Past};
use takeback_wire::saved::{LeftOut, SaveError, Unfinished};
use takeback_wire::{Digest, Label, TRUNK};

/// Raise it with any change here or in [`takeback_files::archive`], and keep reading the old one.
pub(super) const FORMAT: u32 = 1;

/// One of each kind of document, as the first release to save sessions wrote it. Never edit them.
pub const MANIFEST_SAMPLES: [&str; 4] = [
    include_str!("format-1/root.json"),
    include_str!("format-1/manifest.json"),
    include_str!("format-1/archive.json"),
    include_str!("format-1/past.json"),
];

/// Bytes of any length, as the pieces that hold them.
pub(super) type Blob = Vec<Digest>;

/// The piece that the host knows. It keeps its shape in every version.
#[derive(Serialize, Deserialize)]
pub(super) struct Root {
    pub format: u32,
    pub manifest: Blob,
}

/// Each blob is a document of its own, so that a save shares it with the last while it is unchanged.
#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub python_version: String,
    /// Where the packages were. Their commands name it.
    pub layer: PathBuf,
    /// An [`Archive`], as the next two are.
    pub packages: Blob,
    pub home: Blob,
    pub workspace: Option<Blob>,
    /// A [`Past`], which reaches back to the named snapshots.
    pub past: Option<Blob>,
    pub images: Vec<Image>,
    /// The trunk comes first. Empty if the save holds no process.
    pub branches: Vec<Branch>,
    pub last_branch: u32,
    /// Those that led to a state of the save, oldest first.
    pub steps: Vec<Step>,
    /// Above every id of a state or an author.
    pub next_id: u64,
    pub variables: Vec<String>,
    /// Each with its branch.
    #[serde(default)]
    pub unfinished: Vec<(u32, Unfinished)>,
    pub left_out: Vec<LeftOut>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Image {
    pub manifest: Blob,
    /// The 32 bytes of each digest.
    pub pieces: Blob,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Branch {
    pub number: u32,
    pub parent: Option<u32>,
    /// Its id in the history of the files.
    pub author: u64,
    pub present: State,
    pub named: Vec<(String, State)>,
    /// Which of those is the state of a cancelled cell.
    pub cancelled: Option<String>,
    /// They were running, and do not come back.
    pub subprocesses: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    pub id: u64,
    pub label: Label,
    pub cells: u32,
    pub seed: Option<u64>,
    /// An index into `images`.
    pub image: usize,
    /// Its moment in `past`.
    pub files: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Step {
    pub state: u64,
    pub parent: Option<u64>,
    pub label: Label,
    pub branch: u32,
    pub code: Option<String>,
    pub failed: bool,
    pub duration: Duration,
}

pub(super) trait Document: DeserializeOwned {
    fn check(&self) -> Result<(), SaveError>;

    fn parse(bytes: &[u8]) -> Result<Self, SaveError> {
        let parsed = serde_json::from_slice::<Self>(bytes);
        let document = parsed.map_err(|error| SaveError::Damaged(error.to_string()))?;
        document.check().map(|()| document)
    }
}

/// For the fuzzer: whether the bytes are any of a save's documents.
pub fn read_manifest(bytes: &[u8]) -> bool {
    Root::parse(bytes).is_ok()
        || Manifest::parse(bytes).is_ok()
        || Archive::parse(bytes).is_ok()
        || Past::parse(bytes).is_ok()
}

impl Document for Root {
    fn check(&self) -> Result<(), SaveError> {
        if self.format > FORMAT {
            return Err(SaveError::NewerFormat { theirs: self.format, ours: FORMAT });
        }
        Ok(())
    }
}

impl Document for Manifest {
    fn check(&self) -> Result<(), SaveError> {
        let mut numbers = HashSet::new();
        let is_sound = |branch: &Branch| {
            let mut states = branch.named.iter().map(|(_, state)| state).chain([&branch.present]);
            states.all(|state| state.image < self.images.len() && state.id < self.next_id)
                && branch.number <= self.last_branch
                && numbers.insert(branch.number)
        };
        let is_valid = self.branches.iter().all(is_sound)
            && self.branches.first().is_none_or(|first| first.number == TRUNK)
            && self.next_id < u64::MAX / 2
            && self.last_branch < u32::MAX / 2;
        require(is_valid, "its list of branches contradicts itself")
    }
}

impl Document for Archive {
    fn check(&self) -> Result<(), SaveError> {
        require(self.is_valid(), "a file's path leads out of its folder")
    }
}

impl Document for Past {
    fn check(&self) -> Result<(), SaveError> {
        require(self.is_valid(), "the history of its files contradicts itself")
    }
}

fn require(is_valid: bool, otherwise: &str) -> Result<(), SaveError> {
    is_valid.then_some(()).ok_or_else(|| SaveError::Damaged(otherwise.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOT: &str = MANIFEST_SAMPLES[0];
    const MANIFEST: &str = MANIFEST_SAMPLES[1];
    const ARCHIVE: &str = MANIFEST_SAMPLES[2];
    const PAST: &str = MANIFEST_SAMPLES[3];

    #[test]
    fn the_first_format_still_opens() {
        assert_eq!(Root::parse(ROOT.as_bytes()).unwrap().manifest.len(), 1);
        let manifest = Manifest::parse(MANIFEST.as_bytes()).unwrap();
        assert_eq!(manifest.branches[0].named[0].0, "before");
        assert_eq!(manifest.steps[0].code.as_deref(), Some("x = 1"));
        assert_eq!(Archive::parse(ARCHIVE.as_bytes()).unwrap().wanted().len(), 1);
        assert_eq!(Past::parse(PAST.as_bytes()).unwrap().wanted().len(), 1);
    }

    #[test]
    fn a_later_format_is_refused_by_its_number() {
        let later = ROOT.replace(r#""format": 1"#, r#""format": 99"#);
        let error = Root::parse(later.as_bytes()).err();
        assert!(matches!(error, Some(SaveError::NewerFormat { theirs: 99, .. })), "{error:?}");
    }

    #[test]
    fn a_document_that_contradicts_itself_is_damaged() {
        for (sample, sound, damaged) in [
            (MANIFEST, r#""image": 0"#, r#""image": 1"#),
            (MANIFEST, r#""number": 1"#, r#""number": 0"#),
            (ARCHIVE, r#""data/a.txt""#, r#""../a.txt""#),
            (ARCHIVE, r#""data/a.txt""#, r#""/a.txt""#),
            (PAST, r#""tick": 9"#, r#""tick": 1"#),
        ] {
            assert!(!read_manifest(sample.replace(sound, damaged).as_bytes()), "{damaged}");
        }
    }
}
