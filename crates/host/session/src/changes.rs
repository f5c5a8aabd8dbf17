//! What has been done to a sandbox, for automatic saves to go by.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use takeback_shared::lock;
use takeback_wire::{Call, Operation, Place};
use tokio::sync::Notify;
use tokio::time::Instant;

#[derive(Default)]
pub(crate) struct Changes {
    tally: Mutex<Tally>,
    marked: Notify,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    /// Goes up as each change begins, and as it ends.
    pub count: u64,
    pub under_way: usize,
    /// Whether a cell has run in it, or a save was resumed in it.
    pub has_work: bool,
    last: Option<Instant>,
}

/// Keep this until the job has ended.
pub(crate) struct Change {
    changes: Arc<Changes>,
    is_work: bool,
}

impl Changes {
    /// None for an operation that only looks.
    pub(crate) fn begin(self: &Arc<Self>, operation: &Operation) -> Option<Change> {
        use Operation as Op;
        if let Op::Call(Call { place: Place::Look(_) | Place::Live, .. })
        | Op::Diff { .. }
        | Op::History { .. }
        | Op::LastError { .. } = operation
        {
            return None;
        }
        self.update(|tally| tally.under_way += 1);
        let is_work = matches!(
            operation,
            Op::Execute(_) | Op::Call(Call { place: Place::Step(_) | Place::Transaction, .. })
        );
        Some(Change { changes: self.clone(), is_work })
    }

    /// For a change that is no job.
    pub(crate) fn mark(&self) {
        self.update(|_| ());
    }

    /// For work that was done elsewhere, and that this sandbox holds.
    pub(crate) fn mark_work(&self) {
        self.update(|tally| tally.has_work = true);
    }

    pub(crate) fn tally(&self) -> Tally {
        *lock(&self.tally)
    }

    /// Waits for a change, and then until there has been none for `quiet`.
    pub(crate) async fn settled(&self, quiet: Duration) {
        self.marked.notified().await;
        while let Some(until) = self.tally().last.map(|last| last + quiet)
            && until > Instant::now()
        {
            tokio::time::sleep_until(until).await;
        }
    }

    fn update(&self, change: impl FnOnce(&mut Tally)) {
        let tally = &mut *lock(&self.tally);
        change(tally);
        (tally.count, tally.last) = (tally.count + 1, Some(Instant::now()));
        self.marked.notify_one();
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        self.changes.update(|tally| {
            tally.under_way -= 1;
            tally.has_work |= self.is_work;
        });
    }
}
