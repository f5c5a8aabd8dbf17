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
use std::time::Duration;

use takeback_wire::saved::SaveError;
use takeback_wire::{Access, Digest, ImageError, Refusal};
use tokio::sync::{Mutex, mpsc};

use crate::context::Context;
use crate::frozen::Frozen;
use crate::image::{self, Plan};
use crate::memory;

/// How many pieces may wait between the one who makes them and the one who takes them.
pub(crate) const QUEUED_PIECES: usize = 16;
const MEASURE_INTERVAL: Duration = Duration::from_millis(200);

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
    pub(crate) fn new(image: Rc<Image>, spool: Rc<Spool>, frozen: Option<Rc<Frozen>>) -> Self {
        Self { image, spool, frozen: frozen.into() }
    }

    pub(crate) async fn frozen(&self, context: &Context) -> Result<Rc<Frozen>, Refusal> {
        let mut kept = self.frozen.lock().await;
        if let Some(frozen) = kept.as_ref().filter(|frozen| frozen.may_wake()) {
            return Ok(frozen.clone());
        }
        let plan = self.image.plan(context).await?;
        let frozen =
            resume(context, plan, async |wanted, to| self.spool.send(wanted, to).await).await?;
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

impl Image {
    /// Refuses an image that cannot resume here, or that no cell should have to make room for.
    pub(crate) async fn plan(&self, context: &Context) -> Result<Plan, Refusal> {
        let (used, limit) = (
            memory::needed(&context.watchdog.measure().await),
            context.settings.limits.memory_bytes,
        );
        let plan = image::plan(context, self.manifest.clone(), limit.saturating_sub(used)).await;
        plan.map_err(|error| match error {
            ImageError::TooLarge { needed, .. } => {
                Refusal::Image(ImageError::TooLarge { needed: needed.saturating_add(used), limit })
            }
            other => Refusal::Image(other),
        })
    }
}

/// `feed` sends the pieces that the plan wants.
pub(crate) async fn resume(
    context: &Context,
    plan: Plan,
    feed: impl AsyncFnOnce(&[Digest], mpsc::Sender<Vec<u8>>) -> Result<(), Refusal>,
) -> Result<Rc<Frozen>, Refusal> {
    let (wanted, (sender, pieces)) = (plan.wanted(), mpsc::channel(QUEUED_PIECES));
    let resuming = async { tokio::join!(feed(&wanted, sender), plan.resume(context, pieces)) };
    // Only a measure tells the watchdog of this memory, so that it can drop undo steps in time.
    let measuring = async {
        loop {
            tokio::time::sleep(MEASURE_INTERVAL).await;
            context.watchdog.measure().await;
        }
    };
    let (fed, frozen) = tokio::select! {
        done = resuming => done,
        never = measuring => never,
    };
    let frozen = fed.and(frozen.map_err(Refusal::Image))?;
    let _pin = frozen.pin();
    context.watchdog.measure().await;
    Ok(frozen)
}

fn failed(access: Access) -> impl FnOnce(io::Error) -> Refusal {
    move |error| Refusal::io(access, "the copy of the saved snapshots", &error)
}
