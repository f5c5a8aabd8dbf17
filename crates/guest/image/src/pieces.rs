//! The bytes of an image, in pieces that are named by their content.

use std::collections::HashSet;
use std::ops::Range;

use takeback_wire::{Digest, ImageError};

use crate::Result;
use crate::format::Extent;

pub struct Piece {
    pub digest: Digest,
    pub bytes: Vec<u8>,
}

/// Takes each piece once. It returns false to stop the save.
pub type Sink<'a> = &'a mut dyn FnMut(Piece) -> bool;
/// Gives the pieces that a plan wants, in order.
pub type Source<'a> = &'a mut dyn FnMut() -> Option<Vec<u8>>;

pub(crate) struct Writer<'a> {
    sink: Sink<'a>,
    written: HashSet<Digest>,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(sink: Sink<'a>) -> Self {
        Self { sink, written: HashSet::new() }
    }

    pub(crate) fn put(&mut self, at: u64, bytes: Vec<u8>) -> Result<Extent> {
        let (length, digest) = (bytes.len() as u32, Digest::of(&bytes));
        if self.written.insert(digest) && !(self.sink)(Piece { digest, bytes }) {
            return Err(ImageError::Interrupted);
        }
        Ok(Extent(at, length, digest))
    }
}

/// The host has checked its hash.
pub(crate) fn take(source: Source<'_>, extent: &Extent) -> Result<Vec<u8>> {
    let bytes = source().ok_or(ImageError::Interrupted)?;
    if bytes.len() == extent.1 as usize { Ok(bytes) } else { Err(ImageError::Damaged) }
}

/// Cuts at multiples of `size`, so that a range that grows keeps its earlier pieces.
pub(crate) fn cut(range: &Range<u64>, size: u64) -> impl Iterator<Item = Range<u64>> + use<> {
    let Range { start, end } = *range;
    (start / size..end.div_ceil(size)).map(move |at| start.max(at * size)..end.min((at + 1) * size))
}

pub(crate) fn is_zeros(bytes: &[u8]) -> bool {
    // Comparing slices is `memcmp`, which is quick in a debug build too.
    static ZEROS: [u8; 4096] = [0; 4096];
    bytes.chunks(ZEROS.len()).all(|chunk| chunk == &ZEROS[..chunk.len()])
}
