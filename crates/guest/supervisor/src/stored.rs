//! Snapshots that came from a save, and become processes only when they are used.
//!
//! Processes that are made from images share no memory, so resuming every named snapshot at once
//! would take many times what the saved session did.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;

use takeback_wire::saved::SaveError;
use takeback_wire::{Access, Digest, Refusal};
use tokio::sync::{Mutex, mpsc};

use crate::context::Context;
use crate::frozen::Frozen;
use crate::image;
use crate::memory::{self, Role};

/// How many pieces may wait between the one who makes them and the one who takes them.
pub(crate) const QUEUED_PIECES: usize = 16;

/// One frozen process, as [`image::save`] gave it.
pub(crate) struct Image {
    pub manifest: Vec<u8>,
    pub pieces: Vec<Digest>,
}

pub(crate) struct Stored {
    pub image: Rc<Image>,
    /// Holds all of the image's pieces, since the host may delete the save.
    pub spool: Rc<Spool>,
    /// It is not pinned: if its memory is needed, it can be made again.
    frozen: Mutex<Option<Rc<Frozen>>>,
}

/// Pieces, in a file that has no name.
pub(crate) struct Spool {
    file: File,
    places: HashMap<Digest, (u64, usize)>,
    end: u64,
}

impl Stored {
    pub(crate) fn new(image: Rc<Image>, spool: Rc<Spool>) -> Self {
        Self { image, spool, frozen: Mutex::default() }
    }

    pub(crate) async fn frozen(&self, context: &Context) -> Result<Rc<Frozen>, Refusal> {
        let mut kept = self.frozen.lock().await;
        if let Some(frozen) = kept.as_ref().filter(|frozen| frozen.may_wake()) {
            return Ok(frozen.clone());
        }
        let plan = image::plan(context, self.image.manifest.clone()).await;
        let plan = plan.map_err(Refusal::Image)?;
        let (wanted, (sender, pieces)) = (plan.wanted(), mpsc::channel(QUEUED_PIECES));
        let (sent, frozen) =
            tokio::join!(self.spool.send(&wanted, sender), plan.resume(context, pieces));
        let frozen = sent.and(frozen.map_err(Refusal::Image))?;
        require_room(context, &frozen).await?;
        Ok(kept.insert(frozen).clone())
    }
}

impl Spool {
    pub(crate) fn new(folder: &Path) -> Result<Self, Refusal> {
        let file = tempfile::tempfile_in(folder).map_err(failed(Access::Write))?;
        Ok(Self { file, places: HashMap::new(), end: 0 })
    }

    pub(crate) fn add(&mut self, digest: Digest, bytes: &[u8]) -> Result<(), Refusal> {
        self.file.write_all_at(bytes, self.end).map_err(failed(Access::Write))?;
        self.places.insert(digest, (self.end, bytes.len()));
        self.end += bytes.len() as u64;
        Ok(())
    }

    pub(crate) fn has(&self, digest: &Digest) -> bool {
        self.places.contains_key(digest)
    }

    pub(crate) fn read(&self, digest: &Digest) -> Result<Vec<u8>, Refusal> {
        let unlisted = || SaveError::Damaged("an image needs a piece that it does not list".into());
        let &(offset, length) = self.places.get(digest).ok_or_else(unlisted)?;
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, offset).map_err(failed(Access::Read))?;
        Ok(bytes)
    }

    async fn send(&self, wanted: &[Digest], to: mpsc::Sender<Vec<u8>>) -> Result<(), Refusal> {
        for digest in wanted {
            if to.send(self.read(digest)?).await.is_err() {
                break;
            }
        }
        Ok(())
    }
}

/// Ends a process that was just made from an image, unless it fits. No cell must pay for it.
pub(crate) async fn require_room(context: &Context, frozen: &Frozen) -> Result<(), Refusal> {
    let _pin = frozen.pin();
    let holders = context.watchdog.measure().await;
    let automatic = holders.iter().filter(|holder| holder.role == Role::Automatic);
    let droppable = automatic.map(|holder| holder.usage.private).sum();
    let needed = memory::total(&holders).saturating_sub(droppable);
    let limit = context.settings.limits.memory_bytes;
    if needed <= limit {
        return Ok(());
    }
    frozen.release();
    Err(SaveError::NeedsMemory { needed, limit }.into())
}

fn failed(access: Access) -> impl FnOnce(io::Error) -> Refusal {
    move |error| Refusal::io(access, "the copy of the saved snapshots", &error)
}
