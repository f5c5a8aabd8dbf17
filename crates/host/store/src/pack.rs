//! A file of pieces. One for each save means one `fsync`, however many pieces there are.
//!
//! After its heading come the pieces, then each one's hash and length, then their count and the
//! hash of that index. Numbers are four bytes, little-endian.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tempfile::NamedTempFile;

use crate::disk::{self, Stamp};
use crate::manifest::{Digest, MAX_PIECES};

pub(crate) const MAX_PIECE_BYTES: usize = 16 << 20;
const HEADING: &[u8] = b"takeback pack 1\n";
const ENTRY_BYTES: usize = 36;
const TRAILER_BYTES: usize = 36;

pub(crate) struct Pack {
    pub path: PathBuf,
    pub stamp: Stamp,
    /// Empty if its index is damaged.
    pub pieces: Vec<Piece>,
}

pub(crate) struct Piece {
    pub digest: Digest,
    pub bytes: u32,
    offset: u64,
    /// Whether this process has seen that the bytes on disk have that hash.
    is_checked: AtomicBool,
}

/// Finds pieces among all the packs of a grant.
pub(crate) struct Index {
    /// Oldest first.
    pub packs: Vec<Arc<Pack>>,
    /// Each piece with its pack and its place there, in order.
    places: Vec<(Digest, usize, usize)>,
}

pub(crate) struct PackWriter {
    file: NamedTempFile,
    index: Vec<u8>,
    /// Where the next piece goes, so that a failed write leaves no gap.
    end: u64,
}

/// The hash and length of each piece, or None if this is no whole pack.
pub fn read_index(mut pack: impl Read + Seek) -> io::Result<Option<Vec<(Digest, u32)>>> {
    let size = pack.seek(SeekFrom::End(0))?;
    let Some(room) = size.checked_sub((HEADING.len() + TRAILER_BYTES) as u64) else {
        return Ok(None);
    };
    let (mut heading, mut count, mut hash) = ([0; HEADING.len()], [0; 4], [0; 32]);
    pack.rewind()?;
    pack.read_exact(&mut heading)?;
    pack.seek(SeekFrom::End(-(TRAILER_BYTES as i64)))?;
    pack.read_exact(&mut count)?;
    pack.read_exact(&mut hash)?;
    let count = u32::from_le_bytes(count) as usize;
    if heading != HEADING || count > MAX_PIECES || (count * ENTRY_BYTES) as u64 > room {
        return Ok(None);
    }
    let mut index = vec![0; count * ENTRY_BYTES];
    pack.seek(SeekFrom::End(-((index.len() + TRAILER_BYTES) as i64)))?;
    pack.read_exact(&mut index)?;
    let entry = |&[ref digest @ .., a, b, c, d]: &[u8; ENTRY_BYTES]| {
        (*digest, u32::from_le_bytes([a, b, c, d]))
    };
    let entries: Vec<_> = index.as_chunks().0.iter().map(entry).collect();
    let total: u64 = entries.iter().map(|(_, bytes)| u64::from(*bytes)).sum();
    let is_whole = blake3::hash(&index) == hash
        && total + index.len() as u64 == room
        && entries.iter().all(|(_, bytes)| *bytes as usize <= MAX_PIECE_BYTES);
    Ok(is_whole.then_some(entries))
}

impl Pack {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let (stamp, mut end) = (Stamp::of(path)?, HEADING.len() as u64);
        let piece = |(digest, bytes): (Digest, u32)| {
            let offset = end;
            end += u64::from(bytes);
            Piece { digest, bytes, offset, is_checked: false.into() }
        };
        let pieces = read_index(File::open(path)?)?.into_iter().flatten().map(piece).collect();
        Ok(Self { path: path.to_owned(), stamp, pieces })
    }

    /// None if the bytes are not what they were.
    pub(crate) fn read(&self, piece: &Piece) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = vec![0; piece.bytes as usize];
        // Opened each time, since a save may be spread over more packs than may be open at once.
        let is_sound = match File::open(&self.path)?.read_exact_at(&mut bytes, piece.offset) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => false,
            read => read.map(|()| blake3::hash(&bytes) == piece.digest)?,
        };
        piece.is_checked.store(is_sound, Ordering::Relaxed);
        Ok(is_sound.then_some(bytes))
    }

    /// Reads the piece at most once, so that nothing new is built on one that has rotted.
    pub(crate) fn is_sound(&self, piece: &Piece) -> bool {
        piece.is_checked.load(Ordering::Relaxed) || matches!(self.read(piece), Ok(Some(_)))
    }

    /// Its place in the order in which the packs were made.
    pub(crate) fn number(&self) -> u64 {
        let name = self.path.file_name().and_then(|name| name.to_str());
        name.and_then(|name| name.split_once('-')?.0.parse().ok()).unwrap_or(0)
    }
}

impl Index {
    pub(crate) fn new(packs: Vec<Arc<Pack>>) -> Self {
        let mut places = Vec::new();
        for (number, pack) in packs.iter().enumerate() {
            let pieces = pack.pieces.iter().enumerate();
            places.extend(pieces.map(|(place, piece)| (piece.digest, number, place)));
        }
        places.sort_unstable();
        Self { packs, places }
    }

    /// Each copy of a piece, newest first.
    pub(crate) fn copies(&self, digest: &Digest) -> impl Iterator<Item = (&Pack, &Piece)> {
        let digest = *digest;
        let end = self.places.partition_point(|place| place.0 <= digest);
        let places = self.places[..end].iter().rev().take_while(move |place| place.0 == digest);
        places.map(|&(_, number, place)| (&*self.packs[number], &self.packs[number].pieces[place]))
    }

    /// Nothing for a piece that is missing.
    pub(crate) fn bytes_of(&self, digest: &Digest) -> u64 {
        self.copies(digest).next().map_or(0, |(_, piece)| piece.bytes.into())
    }
}

impl PackWriter {
    pub(crate) fn new(folder: &Path) -> io::Result<Self> {
        let mut file = disk::partial_file(folder)?;
        file.write_all(HEADING)?;
        Ok(Self { file, index: Vec::new(), end: HEADING.len() as u64 })
    }

    /// The caller has checked the hash and the length.
    pub(crate) fn add(&mut self, digest: &Digest, bytes: &[u8]) -> io::Result<()> {
        self.file.as_file().write_all_at(bytes, self.end)?;
        self.end += bytes.len() as u64;
        self.index.extend(digest);
        self.index.extend((bytes.len() as u32).to_le_bytes());
        Ok(())
    }

    pub(crate) fn finish(mut self, path: &Path) -> io::Result<Pack> {
        let (count, hash) = (self.index.len() / ENTRY_BYTES, blake3::hash(&self.index));
        self.index.extend((count as u32).to_le_bytes());
        self.index.extend(hash.as_bytes());
        self.file.as_file().write_all_at(&self.index, self.end)?;
        self.file.as_file().set_len(self.end + self.index.len() as u64)?;
        disk::publish(self.file, path)?;
        let pack = Pack::open(path)?;
        pack.pieces.iter().for_each(|piece| piece.is_checked.store(true, Ordering::Relaxed));
        Ok(pack)
    }
}
