//! The file that describes a save.
//!
//! Its first line gives the version. Three more follow, each a hash, a space and the JSON that it
//! is the hash of: the summary, the contents and the pieces. A listing reads only the summary.

use std::collections::BTreeMap;
use std::io::{BufRead, Read};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{At, Error, Result};

const HEADING: &str = "takeback saved session ";
const VERSION: u32 = 1;
const MAX_LINE_BYTES: u64 = 256 << 20;
/// So many fit on a line.
pub(crate) const MAX_PIECES: usize = 3_000_000;

/// How long an automatic save lasts.
pub const LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

/// The BLAKE3 hash of a piece.
pub type Digest = [u8; 32];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    pub summary: Summary,
    pub contents: Contents,
    /// In order.
    pub pieces: Vec<Digest>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// Milliseconds since 1970. The store sets it.
    pub saved_at: u64,
    /// The size of its pieces, some of which other saves may share. The store sets it.
    pub bytes: u64,
    pub cells: usize,
    /// If false, it holds only files and the cells' text.
    pub has_process: bool,
    pub variables: Vec<String>,
    pub snapshots: Vec<String>,
    /// The session's handle when it was saved, and the numbers of its branches.
    pub handle: String,
    pub branches: Vec<u32>,
    /// Whether its sandbox was one that several servers use at once.
    pub is_shared: bool,
    /// The `--workspace` that it refers to.
    pub workspace: Option<String>,
    /// Whether it holds a copy of `/app` with anything in it.
    pub has_files: bool,
    /// The folder in which its server was started.
    pub folder: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contents {
    /// The piece from which the guest finds all the others.
    #[serde(with = "hex")]
    pub root: Digest,
    pub cells: Vec<String>,
    /// The indexes of those that failed, and whose effects were kept.
    #[serde(default)]
    pub failed_cells: Vec<usize>,
    /// The code of a cell that had not ended, and so is not in the state.
    #[serde(default)]
    pub unfinished_cell: Option<String>,
    /// By the number of their branch.
    #[serde(default)]
    pub last_replies: BTreeMap<u32, LastReply>,
    /// The name of the Python environment that it ran on, where takeback made one.
    pub environment: Option<String>,
}

/// How a branch's last cell ended, which its caller may not have read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastReply {
    pub cell: u32,
    pub failed: bool,
    pub text: String,
}

#[derive(Serialize, Deserialize)]
struct Hex(#[serde(with = "hex")] Digest);

impl Manifest {
    /// `path` is only for errors.
    pub fn read(mut source: impl BufRead, path: &Path) -> Result<Self> {
        let summary = Summary::read(&mut source, path)?;
        let contents: Contents = read_part(&mut source, path)?;
        let pieces: Vec<Hex> = read_part(&mut source, path)?;
        let pieces: Vec<_> = pieces.into_iter().map(|piece| piece.0).collect();
        if !pieces.is_sorted() || pieces.binary_search(&contents.root).is_err() {
            return Err(damaged(path, "has a wrong list of pieces"));
        }
        Ok(Self { summary, contents, pieces })
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let pieces: Vec<_> = self.pieces.iter().copied().map(Hex).collect();
        let parts = [part(&self.summary)?, part(&self.contents)?, part(&pieces)?];
        Ok(format!("{HEADING}{VERSION}\n{}", parts.concat()).into_bytes())
    }
}

impl Summary {
    pub fn time(&self) -> SystemTime {
        UNIX_EPOCH.checked_add(Duration::from_millis(self.saved_at)).unwrap_or(UNIX_EPOCH)
    }

    /// In UTC, to the second, as RFC 3339 has it.
    pub fn time_as_text(&self) -> String {
        format!("{:.0}", jiff::Timestamp::try_from(self.time()).unwrap_or_default())
    }

    pub(crate) fn read(source: &mut impl BufRead, path: &Path) -> Result<Self> {
        let heading = read_line(source, 64, path)?;
        let version = str::from_utf8(&heading).ok().and_then(|line| line.strip_prefix(HEADING));
        match version.and_then(|version| version.strip_suffix('\n')?.parse().ok()) {
            Some(VERSION) => read_part(source, path),
            Some(later) if later > VERSION => Err(Error::LaterVersion(later)),
            _ => Err(damaged(path, "does not begin as takeback's do")),
        }
    }
}

fn part(value: &impl Serialize) -> Result<String> {
    let json = serde_json::to_string(value).expect("its keys are numbers or strings");
    let line = format!("{} {json}\n", blake3::hash(json.as_bytes()));
    if line.len() as u64 > MAX_LINE_BYTES {
        return Err(Error::Guest("has more to describe than a manifest can hold"));
    }
    Ok(line)
}

fn read_part<T: DeserializeOwned>(source: &mut impl BufRead, path: &Path) -> Result<T> {
    let line = read_line(source, MAX_LINE_BYTES, path)?;
    let parts = line.strip_suffix(b"\n").and_then(|line| line.split_at_checked(65));
    let (hash, json) = parts.ok_or_else(|| damaged(path, "is cut off"))?;
    if hash != format!("{} ", blake3::hash(json)).as_bytes() {
        return Err(damaged(path, "does not match its hash"));
    }
    serde_json::from_slice(json).map_err(|error| damaged(path, &format!("is not valid ({error})")))
}

fn read_line(source: &mut impl BufRead, limit: u64, path: &Path) -> Result<Vec<u8>> {
    let mut line = Vec::new();
    source.take(limit).read_until(b'\n', &mut line).at(path)?;
    Ok(line)
}

fn damaged(path: &Path, how: &str) -> Error {
    Error::Damaged(format!("its manifest '{}' {how}", path.display()))
}

mod hex {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub(super) fn serialize<S: Serializer>(digest: &[u8; 32], out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&blake3::Hash::from_bytes(*digest).to_hex())
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(source: D) -> Result<[u8; 32], D::Error> {
        let text = <&str>::deserialize(source)?;
        blake3::Hash::from_hex(text).map(Into::into).map_err(D::Error::custom)
    }
}
