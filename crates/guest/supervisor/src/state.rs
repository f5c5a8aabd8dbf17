//! A state that a branch can go back to.

use std::ops::Deref;
use std::rc::Rc;

use takeback_wire::{Label, SnapshotError};

use crate::files::FilePoint;
use crate::frozen::{Frozen, Pin, Ready};

#[derive(Clone)]
pub(crate) struct State {
    pub id: u64,
    pub label: Label,
    pub cells: u32,
    /// None where snapshots are off.
    pub frozen: Option<Rc<Frozen>>,
    /// Given to each clone. It lets every reset share the one clean start.
    pub seed: Option<u64>,
    /// None for the clean start, since a reset keeps the files.
    pub files: Option<FilePoint>,
}

/// A state whose snapshot is not dropped to free memory.
pub(crate) struct Pinned {
    pub state: State,
    _pin: Option<Pin>,
}

impl State {
    pub(crate) fn clean_start(id: u64, frozen: Option<Rc<Frozen>>) -> Self {
        Self { id, label: Label::CleanStart, cells: 0, frozen, seed: None, files: None }
    }

    pub(crate) fn may_wake(&self) -> bool {
        self.frozen.as_ref().is_some_and(|frozen| frozen.may_wake())
    }

    /// Waits until its snapshot has been taken, or has failed.
    pub(crate) async fn snapshot(&self) -> Result<(&Rc<Frozen>, &Ready), SnapshotError> {
        let frozen = self.frozen.as_ref().ok_or(SnapshotError::NotTaken)?;
        Ok((frozen, frozen.ready().await?))
    }

    pub(crate) fn pinned(self) -> Pinned {
        Pinned { _pin: self.frozen.as_deref().map(Frozen::pin), state: self }
    }
}

impl Deref for Pinned {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}
