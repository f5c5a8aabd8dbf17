//! An image's manifest. Every later release must read what this one writes: add only fields that
//! have a default, and raise [`VERSION`] for one that an older release must not ignore.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::Metadata;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use takeback_wire::saved::MAX_PIECE_BYTES;
use takeback_wire::{Digest, ImageError, ImagePart};

use crate::Result;
use crate::processor::{self, Processor};
use crate::surroundings::{Clocks, Surroundings};

const MAGIC: &str = "takeback-image ";
const VERSION: u32 = 1;
const MAX_DESCRIPTOR: i32 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct Image {
    /// The version of the snapshot library's protocol.
    pub(crate) seam: u32,
    pub(crate) processor: Processor,
    pub(crate) surroundings: Surroundings,
    pub(crate) clocks: Clocks,
    /// Where a resumed process starts.
    pub(crate) entry: u64,
    /// The number of the frozen process's socket to the supervisor.
    pub(crate) channel: i32,
    pub(crate) working_folder: Name,
    /// The addresses of `struct prctl_mm_map`, in its order.
    pub(crate) layout: [u64; 11],
    pub(crate) auxiliary_vector: Vec<u8>,
    pub(crate) vdso: Option<Vdso>,
    /// In rising order, as are the descriptors.
    pub(crate) areas: Vec<Area>,
    pub(crate) descriptors: Vec<(i32, Target)>,
    pub(crate) files: Vec<KeptFile>,
}

/// An address or a place in a file, a length, and the piece that lies there.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Extent(pub u64, pub u32, pub Digest);

#[derive(Serialize, Deserialize)]
pub(crate) struct Area {
    pub range: Range<u64>,
    /// As for `mmap`.
    pub protection: u32,
    /// Those of Linux's `VmFlags` that must be set again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub flags: Vec<String>,
    pub backing: Backing,
    /// The pages that differ from its backing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pages: Vec<Extent>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub guards: Vec<Range<u64>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Backing {
    Zeros,
    /// A file that must not change under the process, so `contents` has the rest of its pages.
    Library {
        path: Name,
        offset: u64,
        stamp: Option<Stamp>,
        contents: Vec<Extent>,
    },
    Shared {
        target: Target,
        offset: u64,
        may_write: bool,
    },
}

/// What a descriptor or a shared mapping leads to.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Target {
    /// It only holds its number. Each clone makes its own pipe, socket or the like for it.
    Placeholder,
    Path(Name),
    /// A temporary folder, to be made again.
    Folder(Name),
    /// An index into the image's files.
    Kept(usize),
}

/// A file that nothing else would bring back.
#[derive(Serialize, Deserialize)]
pub(crate) struct KeptFile {
    pub path: Name,
    pub kind: FileKind,
    pub size: u64,
    pub mode: u32,
    pub modified: (i64, i64),
    /// The rest is zeros.
    pub contents: Vec<Extent>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FileKind {
    Temporary,
    Deleted,
    Memory,
}

/// While this stays the same, so do a file's contents: its inode, size, and both times of change.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stamp(u64, u64, (i64, i64), (i64, i64));

/// The code that Linux maps into each process, whose address libc remembers.
#[derive(Serialize, Deserialize)]
pub(crate) struct Vdso {
    /// Its own area and those of its data, by their names in `/proc`, in rising order.
    pub areas: Vec<(String, Range<u64>)>,
    pub code: Extent,
    /// Where each function starts, from the start of the code.
    pub functions: BTreeMap<String, u32>,
    /// Bytes of the code's area that nothing reads.
    pub spare: Range<u32>,
}

/// A path, which need not be UTF-8.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Name {
    Text(String),
    Bytes(Vec<u8>),
}

/// Puts the first line of a manifest before its JSON.
pub fn seal(json: &[u8]) -> Vec<u8> {
    let line = format!("{MAGIC}{VERSION} {} {}\n", json.len(), Digest::of(json));
    [line.as_bytes(), json].concat()
}

impl Image {
    pub fn encode(&self) -> Result<Vec<u8>> {
        Ok(seal(&serde_json::to_vec(self).map_err(std::io::Error::from)?))
    }

    /// What this accepts can be planned and resumed with no further check of its numbers.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let Some(rest) = bytes.strip_prefix(MAGIC.as_bytes()) else {
            let is_cut = MAGIC.as_bytes().starts_with(bytes);
            return Err(if is_cut { ImageError::CutOff } else { ImageError::NotAnImage });
        };
        let end = rest.iter().position(|byte| *byte == b'\n').ok_or(ImageError::CutOff)?;
        let (line, json) = (String::from_utf8_lossy(&rest[..end]), &rest[end + 1..]);
        let mut words = line.split(' ');
        let mut number = || words.next().and_then(|word| word.parse::<u64>().ok());
        let version = number().and_then(|version| version.try_into().ok());
        require_known(ImagePart::Format, version.ok_or(ImageError::Damaged)?, VERSION)?;
        if (json.len() as u64) < number().ok_or(ImageError::Damaged)? {
            return Err(ImageError::CutOff);
        }
        if words.next() != Some(&Digest::of(json).to_string()) {
            return Err(ImageError::Damaged);
        }
        let image: Self = serde_json::from_slice(json).map_err(|_| ImageError::Damaged)?;
        require_known(ImagePart::Library, image.seam, takeback_snapshot::protocol::SEAM)?;
        // First, as another page size would make all else look wrong.
        image.processor.require_same_kind()?;
        if image.is_sound() { Ok(image) } else { Err(ImageError::Damaged) }
    }

    /// Every range of addresses that the process needs.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = &Range<u64>> {
        let vdso = self.vdso.iter().flat_map(|vdso| &vdso.areas).map(|(_, range)| range);
        self.areas.iter().map(|area| &area.range).chain(vdso)
    }

    pub(crate) fn program_break(&self) -> u64 {
        self.layout[5]
    }

    fn is_sound(&self) -> bool {
        let mut ranges: Vec<_> = self.ranges().collect();
        ranges.sort_by_key(|range| range.start);
        let numbers = || self.descriptors.iter().map(|(number, _)| *number);
        let is_known =
            |target: &Target| !matches!(target, Target::Kept(index) if *index >= self.files.len());
        let is_offset = |offset: u64| offset < 1 << 62 && offset.is_multiple_of(processor::PAGE);
        let is_backed = |area: &Area| match &area.backing {
            Backing::Zeros => true,
            Backing::Library { offset, contents, .. } => {
                is_offset(*offset) && lie_within(contents, &area.range)
            }
            Backing::Shared { target, offset, .. } => {
                is_offset(*offset) && is_known(target) && area.pages.is_empty()
            }
        };
        let is_whole = |area: &Area| {
            lie_within(&area.pages, &area.range)
                && area.guards.iter().all(|guard| is_pages(guard) && covers(&area.range, guard))
        };
        ranges.iter().all(|range| is_pages(range))
            && ranges.is_sorted_by(|earlier, later| earlier.end <= later.start)
            && self.areas.iter().all(|area| is_backed(area) && is_whole(area))
            && self.areas.iter().any(|area| area.range.contains(&self.entry))
            && self.program_break() < processor::ADDRESSES
            && self.auxiliary_vector.len() as u64 <= processor::PAGE
            && numbers().is_sorted_by(|earlier, later| earlier < later)
            && numbers().chain([self.channel]).all(|number| (0..MAX_DESCRIPTOR).contains(&number))
            && numbers().all(|number| number != self.channel)
            && self.descriptors.iter().all(|(_, target)| is_known(target))
            && self.files.iter().all(|file| lie_within(&file.contents, &(0..file.size)))
            && self.vdso.as_ref().is_none_or(Vdso::is_sound)
    }
}

impl Extent {
    pub(crate) fn range(&self) -> Range<u64> {
        self.0..self.0.saturating_add(self.1.into())
    }
}

impl Area {
    pub(crate) fn has(&self, flag: &str) -> bool {
        self.flags.iter().any(|each| each == flag)
    }
}

impl Stamp {
    pub(crate) fn of(file: &Metadata) -> Self {
        let (modified, changed) =
            ((file.mtime(), file.mtime_nsec()), (file.ctime(), file.ctime_nsec()));
        Self(file.ino(), file.size(), modified, changed)
    }
}

impl Vdso {
    fn is_sound(&self) -> bool {
        let fits =
            |start: u32, length: usize| u64::from(start) + length as u64 <= self.code.1.into();
        self.areas.iter().any(|(_, range)| *range == self.code.range())
            && self.areas.is_sorted_by_key(|(_, range)| range.start)
            && self.code.1 as usize <= MAX_PIECE_BYTES
            && self.functions.values().all(|start| fits(*start, processor::NEAR_JUMP_BYTES))
            && fits(self.spare.end, 0)
            && self.spare.len() >= self.functions.len() * processor::FAR_JUMP_BYTES
    }
}

impl Name {
    pub(crate) fn of(path: &Path) -> Self {
        match path.to_str() {
            Some(text) => Self::Text(text.to_owned()),
            None => Self::Bytes(path.as_os_str().as_encoded_bytes().to_vec()),
        }
    }

    pub(crate) fn path(&self) -> PathBuf {
        match self {
            Self::Text(text) => text.into(),
            Self::Bytes(bytes) => OsString::from_vec(bytes.clone()).into(),
        }
    }
}

pub(crate) fn require_known(part: ImagePart, theirs: u32, ours: u32) -> Result<()> {
    match theirs {
        0 => Err(ImageError::Damaged),
        _ if theirs > ours => Err(ImageError::Newer { part, theirs, ours }),
        _ => Ok(()),
    }
}

pub(crate) fn overlap(first: &Range<u64>, second: &Range<u64>) -> bool {
    first.start < second.end && second.start < first.end
}

fn covers(outer: &Range<u64>, inner: &Range<u64>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

fn is_pages(range: &Range<u64>) -> bool {
    !range.is_empty()
        && range.end <= processor::ADDRESSES
        && (range.start | range.end).is_multiple_of(processor::PAGE)
}

fn lie_within(extents: &[Extent], range: &Range<u64>) -> bool {
    let is_piece = |extent: &Extent| (1..=MAX_PIECE_BYTES).contains(&(extent.1 as usize));
    extents.iter().all(|extent| is_piece(extent) && covers(range, &extent.range()))
}
