//! A folder, and its history, as pieces that are named by their content.
//!
//! What is serialized here is stored, and must open in every later release. The supervisor's
//! manifest has the version.

mod contents;
mod pack;
mod past;
mod unpack;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};
use takeback_wire::Digest;

pub use self::contents::{Cache, NextPiece, PieceSink};
pub use self::pack::{Packed, pack};
pub use self::past::{Cut, Past};
pub use self::unpack::{Existing, unpack};
use crate::stamp::Time;

/// A folder's entries, parents first. The files' contents follow one another in `pieces`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Archive {
    entries: Vec<(RawPath, Kind)>,
    /// None stands for a piece of the largest size that is all zeros.
    pieces: Vec<Option<Digest>>,
}

impl Archive {
    /// What [`unpack`] will ask for, in order.
    pub fn wanted(&self) -> Vec<Digest> {
        self.pieces.iter().flatten().copied().collect()
    }

    /// Whether it holds nothing but takeback's own files.
    pub fn is_empty(&self) -> bool {
        self.entries.iter().all(|(path, _)| path.as_path().starts_with(crate::rules::OWN_FOLDER))
    }

    /// Whether every path leads to a place inside the folder.
    pub fn is_valid(&self) -> bool {
        self.entries.iter().all(|(path, kind)| match kind {
            Kind::HardLink(first) => path.is_inside() && first.is_inside(),
            _ => path.is_inside(),
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
enum Kind {
    Folder {
        mode: u32,
    },
    File {
        mode: u32,
        size: u64,
        modified: Time,
    },
    /// Another name for an earlier file.
    HardLink(RawPath),
    Symlink(RawPath),
    Pipe {
        mode: u32,
    },
}

/// JSON has no string for a name that is not UTF-8.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum RawPath {
    Text(String),
    Bytes(Vec<u8>),
}

impl RawPath {
    fn new(path: &Path) -> Self {
        let bytes = || Self::Bytes(path.as_os_str().as_bytes().to_owned());
        path.to_str().map_or_else(bytes, |text| Self::Text(text.to_owned()))
    }

    fn as_path(&self) -> &Path {
        match self {
            Self::Text(text) => Path::new(text),
            Self::Bytes(bytes) => Path::new(OsStr::from_bytes(bytes)),
        }
    }

    fn is_inside(&self) -> bool {
        let mut parts = self.as_path().components().peekable();
        parts.peek().is_some() && parts.all(|part| matches!(part, Component::Normal(_)))
    }
}

/// The places beneath `folder` where something else is mounted, such as a folder of the host's.
fn mount_points(folder: &Path) -> HashSet<PathBuf> {
    let table = fs::read("/proc/self/mountinfo").unwrap_or_default();
    let point = |line: &[u8]| {
        let mut parts = line.split(|&byte| byte == b' ').nth(4)?.split(|&byte| byte == b'\\');
        let mut path = parts.next()?.to_owned();
        for part in parts {
            let (octal, rest) = part.split_at_checked(3)?;
            path.push(u8::from_str_radix(str::from_utf8(octal).ok()?, 8).ok()?);
            path.extend(rest);
        }
        Some(Path::new(OsStr::from_bytes(&path)).strip_prefix(folder).ok()?.to_owned())
    };
    table.split(|&byte| byte == b'\n').filter_map(point).collect()
}
