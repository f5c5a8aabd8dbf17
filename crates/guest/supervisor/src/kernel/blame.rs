//! Remembers which background work has brought a kernel down, so that its clones stop that work.

use takeback_snapshot::protocol::{
    CULPRIT, MAX_SUSPECTS, RENAMED, Suspect, Wake, WakeRequest, records,
};
use takeback_wire::{Frame, Limit};

use super::Kernel;

#[derive(Default)]
pub(crate) struct Blame {
    /// The latest first. They outlast a wake, since the same snapshot may be woken again.
    suspects: Vec<Suspect>,
    /// The pid of the snapshot that was woken last.
    snapshot: i32,
    /// Where the main thread was, if it is the culprit. That shows which task it was running.
    pub(super) stack: Vec<Frame>,
    is_main_thread: bool,
    /// No cell was running, so background work is to blame even if none of it can be named.
    pub(super) is_background: bool,
}

impl Blame {
    /// Does nothing for a kernel that neither died nor hung.
    pub(crate) fn accuse(&mut self, kernel: &Kernel, is_background: bool) {
        let (process, words) = (&kernel.process, kernel.ends.last_words.borrow());
        let tids = match (process.suspects.take(), process.verdict.get()) {
            (Some(tids), _) => tids,
            // It was a subprocess that grew.
            (None, Some(Limit::Memory { .. })) => return,
            (None, None) if process.status().is_none() => return,
            (None, _) => {
                let ours = records(CULPRIT, &words).filter(|[pid, _]| *pid == process.pid);
                ours.map(|[_, tid]| tid).take(1).collect()
            }
        };
        self.suspects.iter_mut().for_each(|suspect| suspect.is_new = false);
        (self.is_main_thread, self.is_background) = (tids == [process.pid], is_background);
        if self.is_main_thread {
            self.stack = kernel.stack();
            return;
        }
        for tid in tids {
            // The snapshot is either of this process, or the one that this process woke from.
            let former = records(RENAMED, &words).find(|[new, _]| *new == tid);
            let ids = former.unwrap_or([tid; 2]);
            let earlier = self.suspects.iter().find(|suspect| ids.contains(&suspect.tid));
            let strikes = earlier.map_or(1, |suspect| suspect.strikes.saturating_add(1));
            self.suspects.splice(..0, ids.map(|tid| Suspect { tid, strikes, is_new: true }));
        }
        self.suspects.truncate(MAX_SUSPECTS);
    }

    pub(super) fn request(&mut self, wake: Wake, snapshot: i32) -> WakeRequest {
        // A sandbox has few ids and soon uses them again, so in another they mean other threads.
        if std::mem::replace(&mut self.snapshot, snapshot) != snapshot {
            self.suspects.retain(|suspect| suspect.is_new);
        }
        WakeRequest {
            wake,
            stop_all_if_unexplained: self.is_background && !self.is_main_thread,
            suspects: std::array::from_fn(|at| self.suspects.get(at).copied().unwrap_or_default()),
        }
    }

    /// Comes after a wake. A thread that only did what the cell asked of it is cleared.
    pub(super) fn close(&mut self, is_explained: bool) {
        let mut suspects = std::mem::take(&mut self.suspects);
        suspects.retain(|suspect| !suspect.is_new || is_explained || self.is_background);
        suspects.iter_mut().for_each(|suspect| suspect.is_new = false);
        *self = Self { suspects, snapshot: self.snapshot, ..Self::default() };
    }
}
