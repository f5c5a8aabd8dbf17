//! Files' contents to pieces and back.
//!
//! Small files share pieces. Their names decide where a group of them ends, so a file that comes or
//! goes changes only its own group's pieces, and only that group is read again.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::mem;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::fs::{self, OFlags, SeekFrom};
use rustix::io::Errno;
use takeback_wire::Digest;

use crate::root::{Root, at, is_missing};
use crate::stamp::Stamp;
use crate::store::Chunks;

const PIECE: usize = 256 << 10;
static ZEROS: [u8; PIECE] = [0; PIECE];
/// On average, unless they reach `MAX_GROUP_BYTES` first.
const FILES_PER_GROUP: u8 = 32;
const MAX_GROUP_BYTES: u64 = 1 << 20;
/// Even the holes of a larger file would take too much memory to list.
const MAX_FILE_BYTES: u64 = 256 << 30;

/// Where pieces go. Calls may block.
pub trait PieceSink {
    /// Those of the pieces from earlier saves that must be put again.
    fn missing(&mut self, digests: Vec<Digest>) -> io::Result<HashSet<Digest>>;

    fn put(&mut self, digest: Digest, bytes: Vec<u8>) -> io::Result<()>;
}

/// Gives the wanted pieces, in order.
pub type NextPiece<'a> = &'a mut dyn FnMut() -> io::Result<Vec<u8>>;

/// The pieces that each group of files had when it was last read.
#[derive(Default)]
pub struct Cache(HashMap<Digest, Vec<Option<Digest>>>);

pub(super) struct Source {
    pub path: PathBuf,
    pub size: u64,
    pub origin: Origin,
}

pub(super) enum Origin {
    /// `is_settled` says that any further write is sure to change the stamp.
    Disk {
        stamp: Stamp,
        is_settled: bool,
    },
    History(Chunks),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    Whole,
    /// It changed while it was read, and the pieces hold this many of its bytes.
    Changed(u64),
    Gone,
    Unreadable,
}

/// Returns the pieces, and what came of each source.
pub(super) fn write(
    root: &Root,
    sources: &[Source],
    cache: &mut Cache,
    sink: &mut dyn PieceSink,
) -> io::Result<(Vec<Option<Digest>>, Vec<Outcome>)> {
    let groups: Vec<_> = groups(sources).map(|group| (key(group), group)).collect();
    let keys: HashSet<Digest> = groups.iter().filter_map(|(key, _)| *key).collect();
    cache.0.retain(|key, _| keys.contains(key));
    let missing = sink.missing(cache.0.values().flatten().flatten().copied().collect())?;
    cache.0.retain(|_, pieces| !pieces.iter().flatten().any(|piece| missing.contains(piece)));

    let (mut writer, mut outcomes) =
        (Writer { sink, open: Vec::new(), pieces: Vec::new() }, vec![]);
    for (key, group) in groups {
        if let Some(pieces) = key.and_then(|key| cache.0.get(&key)) {
            writer.pieces.extend(pieces);
            outcomes.extend(group.iter().map(|_| Outcome::Whole));
            continue;
        }
        let (first_piece, first_outcome) = (writer.pieces.len(), outcomes.len());
        for source in group {
            outcomes.push(writer.add(root, source)?);
        }
        writer.end_piece()?;
        if outcomes[first_outcome..].iter().all(|outcome| *outcome == Outcome::Whole) {
            cache.0.extend(key.map(|key| (key, writer.pieces[first_piece..].to_vec())));
        }
    }
    Ok((writer.pieces, outcomes))
}

/// Hands out the bytes of a list of pieces, file by file.
pub(super) struct Reader<'a> {
    pieces: std::slice::Iter<'a, Option<Digest>>,
    next: &'a mut dyn FnMut() -> io::Result<Vec<u8>>,
    /// None for zeros, which become a hole.
    piece: Option<Vec<u8>>,
    left: usize,
}

impl<'a> Reader<'a> {
    pub(super) fn new(pieces: &'a [Option<Digest>], next: NextPiece<'a>) -> Self {
        Self { pieces: pieces.iter(), next, piece: None, left: 0 }
    }

    /// Writes the next `size` bytes to an empty file, or passes over them.
    pub(super) fn copy(&mut self, size: u64, target: Option<&File>) -> io::Result<()> {
        let (mut offset, mut written) = (0, 0);
        while offset < size {
            if self.left == 0 {
                let short = || io::Error::new(ErrorKind::InvalidData, "the save is cut short");
                let digest = self.pieces.next().ok_or_else(short)?;
                self.piece = digest.map(|_| (self.next)()).transpose()?;
                self.left = self.piece.as_ref().map_or(PIECE, Vec::len);
            }
            let length = (size - offset).min(self.left as u64);
            if let (Some(piece), Some(target)) = (&self.piece, target) {
                target
                    .write_all_at(&piece[piece.len() - self.left..][..length as usize], offset)?;
                written = offset + length;
            }
            offset += length;
            self.left -= length as usize;
        }
        target.filter(|_| written < size).map_or(Ok(()), |target| target.set_len(size))
    }
}

fn groups(sources: &[Source]) -> impl Iterator<Item = &[Source]> {
    let mut bytes = 0;
    sources.chunk_by(move |last, next| {
        bytes += last.size.min(MAX_GROUP_BYTES);
        let goes_on = last.size.max(next.size) < PIECE as u64
            && bytes < MAX_GROUP_BYTES
            && !Digest::of(last.path.as_os_str().as_bytes()).0[0].is_multiple_of(FILES_PER_GROUP);
        if !goes_on {
            bytes = 0;
        }
        goes_on
    })
}

/// Differs whenever the group's contents may. None if they could change with no sign of it.
fn key(group: &[Source]) -> Option<Digest> {
    let mut words = Vec::new();
    for source in group {
        match &source.origin {
            Origin::Disk { is_settled: false, .. } => return None,
            Origin::Disk { stamp: Stamp { inode, size, modified, changed, .. }, .. } => {
                words.extend([0, *size, inode.0, inode.1]);
                words
                    .extend([modified.0, modified.1, changed.0, changed.1].map(i64::cast_unsigned));
            }
            Origin::History(chunks) => {
                words.extend([1, source.size]);
                words.extend(chunks.iter().map(|chunk| chunk.serial));
            }
        }
    }
    Some(Digest::of(&words.into_iter().flat_map(u64::to_ne_bytes).collect::<Vec<_>>()))
}

struct Writer<'a> {
    sink: &'a mut dyn PieceSink,
    /// The piece that is being filled.
    open: Vec<u8>,
    pieces: Vec<Option<Digest>>,
}

impl Writer<'_> {
    fn add(&mut self, root: &Root, source: &Source) -> io::Result<Outcome> {
        match &source.origin {
            Origin::History(chunks) => {
                for chunk in chunks.iter() {
                    let (file, offset, length) = chunk.place()?;
                    if self.copy(file, offset, length)? < length {
                        return Err(ErrorKind::UnexpectedEof.into());
                    }
                }
                Ok(Outcome::Whole)
            }
            Origin::Disk { .. } if source.size > MAX_FILE_BYTES => Ok(Outcome::Unreadable),
            Origin::Disk { stamp, .. } => {
                let stamp_of = |file: &File| fs::fstat(file).map(Stamp::from);
                let file = match root.open(&source.path, OFlags::RDONLY) {
                    Ok(file) if stamp_of(&file)?.kind == stamp.kind => file,
                    Err(error) if !is_missing(&error) => return Ok(Outcome::Unreadable),
                    _ => return Ok(Outcome::Gone),
                };
                let length = self.copy(&file, 0, source.size).map_err(at(&source.path))?;
                let is_whole = length == source.size && stamp_of(&file)? == *stamp;
                Ok(if is_whole { Outcome::Whole } else { Outcome::Changed(length) })
            }
        }
    }

    /// Returns how many bytes the file had.
    fn copy(&mut self, file: &File, start: u64, length: u64) -> io::Result<u64> {
        let mut done = 0;
        while done < length {
            let (filled, offset) = (self.open.len(), start + done);
            let wanted = (length - done).min((PIECE - filled) as u64) as usize;
            if wanted == PIECE && is_hole(file, offset) {
                self.pieces.push(None);
                done += PIECE as u64;
                continue;
            }
            self.open.extend_from_slice(&ZEROS[..wanted]);
            let read = file.read_at(&mut self.open[filled..], offset)?;
            self.open.truncate(filled + read);
            if read == 0 {
                break;
            }
            done += read as u64;
            if self.open.len() == PIECE {
                self.end_piece()?;
            }
        }
        Ok(done)
    }

    fn end_piece(&mut self) -> io::Result<()> {
        let bytes = mem::take(&mut self.open);
        if bytes == ZEROS {
            self.pieces.push(None);
        } else if !bytes.is_empty() {
            let digest = Digest::of(&bytes);
            self.pieces.push(Some(digest));
            self.sink.put(digest, bytes)?;
        }
        Ok(())
    }
}

/// Whether a whole piece from `offset` on lies in a hole.
fn is_hole(file: &File, offset: u64) -> bool {
    let next_data = match fs::seek(file, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => file.metadata().map(|found| found.len()).ok(),
        found => found.ok(),
    };
    next_data.is_some_and(|next| next >= offset + PIECE as u64)
}
