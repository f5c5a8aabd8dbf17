//! Where one sandbox is saved when nobody asks, and what has come of that.

use std::sync::{Arc, Mutex, OnceLock};

use takeback_store::{Claim, Name};
use tokio_util::task::AbortOnDropHandle;

use crate::archive::Archive;

pub(crate) struct Saver {
    pub archive: Arc<Archive>,
    pub handle: String,
    /// An automatic name, or that of `--session`.
    pub name: Name,
    /// On the name of `--session`, or else on the handle where servers share those.
    pub claim: Mutex<Option<Arc<Claim>>>,
    /// Saves of one sandbox go in order, so that an older state never replaces a newer one.
    pub turn: Arc<tokio::sync::Mutex<()>>,
    /// The sandbox's count of changes when its latest save under this name began.
    pub last: Mutex<Option<u64>>,
    /// Why the last automatic save failed, so that the agent hears each cause once.
    pub complaint: Mutex<Option<String>>,
    pub timer: OnceLock<AbortOnDropHandle<()>>,
}

impl Saver {
    pub(crate) fn new(
        archive: Arc<Archive>,
        handle: String,
        name: Name,
        claim: Option<Arc<Claim>>,
    ) -> Self {
        let (turn, last, complaint, timer) = Default::default();
        Self { archive, handle, name, claim: claim.into(), turn, last, complaint, timer }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.archive.storage.budget.is_some() || !self.name.is_automatic()
    }
}

/// What is claimed for a handle. No save can have this name.
pub(crate) fn claim_name(handle: &str) -> Option<Name> {
    Name::new(&format!("auto-handle-{handle}")).ok()
}
