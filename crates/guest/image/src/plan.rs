//! Decides, before any process is started, whether an image can resume here and what it needs.

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use takeback_wire::{Digest, ImageError, ImagePart};

use crate::Result;
use crate::files::{open_plain, read_padded};
use crate::format::{Area, Backing, Extent, FileKind, Image, Name, Stamp, require_known};
use crate::processor::{PAGE, Processor};
use crate::surroundings::{Moves, Surroundings};

pub struct Plan {
    pub(crate) image: Image,
    pub(crate) here: Surroundings,
    pub(crate) moves: Moves,
    /// For each area, its library if that is still as it was. It is open, so an upgrade is too late.
    pub(crate) libraries: Vec<Option<Arc<File>>>,
}

impl Plan {
    pub fn new(image: Image, here: Surroundings, memory_limit: u64) -> Result<Self> {
        require_known(ImagePart::Kernel, image.surroundings.commands, here.commands)?;
        image.processor.require_features(&Processor::of_this_machine())?;
        let moves = image.surroundings.folders.moves_to(&here.folders);
        let mut open = HashMap::new();
        let find = |area: &Area| {
            let Backing::Library { path, .. } = &area.backing else { return None };
            let path = moves.apply(path.path());
            let file =
                open.entry(path).or_insert_with_key(|path| open_plain(path).ok().map(Arc::new));
            file.clone().filter(|file| is_unchanged(area, file))
        };
        let libraries = image.areas.iter().map(find).collect();
        let plan = Self { image, here, moves, libraries };
        let in_memory = plan.image.files.iter().filter(|file| file.kind == FileKind::Memory);
        let extents = plan.memory().chain(in_memory.flat_map(|file| &file.contents));
        match extents.map(|extent| u64::from(extent.1)).sum() {
            needed if needed > memory_limit => {
                Err(ImageError::TooLarge { needed, limit: memory_limit })
            }
            _ => Ok(plan),
        }
    }

    /// The pieces that a resume takes, in its order.
    pub fn wanted(&self) -> Vec<Digest> {
        let vdso = self.image.vdso.iter().map(|vdso| &vdso.code);
        let files = self.image.files.iter().flat_map(|file| &file.contents);
        vdso.chain(files).chain(self.memory()).map(|extent| extent.2).collect()
    }

    /// Each area, the library to map for it, and what to write over that.
    pub(crate) fn areas(&self) -> impl Iterator<Item = (&Area, Option<&File>, Vec<&Extent>)> {
        self.image.areas.iter().zip(&self.libraries).map(|(area, library)| {
            let kept = match (&area.backing, library) {
                (Backing::Library { contents, .. }, None) => &contents[..],
                _ => &[],
            };
            (area, library.as_deref(), kept.iter().chain(&area.pages).collect())
        })
    }

    pub(crate) fn path(&self, name: &Name) -> PathBuf {
        self.moves.apply(name.path())
    }

    fn memory(&self) -> impl Iterator<Item = &Extent> {
        self.areas().flat_map(|(_, _, extents)| extents)
    }
}

fn is_unchanged(area: &Area, file: &File) -> bool {
    let (Backing::Library { offset, stamp, contents, .. }, Ok(now)) =
        (&area.backing, file.metadata())
    else {
        return false;
    };
    let in_file = |address: u64| address - area.range.start + offset;
    let is_there =
        |extent: &Extent| in_file(extent.range().end) <= now.len().next_multiple_of(PAGE);
    let is_same = |extent: &Extent| {
        read_padded(file, in_file(extent.0), extent.1.into())
            .is_ok_and(|it| Digest::of(&it) == extent.2)
    };
    contents.iter().chain(&area.pages).all(is_there)
        && (*stamp == Some(Stamp::of(&now)) || contents.iter().all(is_same))
}
