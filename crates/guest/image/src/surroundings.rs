//! What a process takes for granted about its sandbox, and may find changed when it is resumed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Surroundings {
    /// The newest version of the commands that the kernel may take.
    pub commands: u32,
    pub folders: Folders,
    /// The variables that a new kernel is given.
    pub environment: BTreeMap<String, String>,
}

/// Without namespaces, each sandbox has these at paths of its own.
#[derive(Clone, Serialize, Deserialize)]
pub struct Folders {
    pub workspace: PathBuf,
    pub home: PathBuf,
    pub packages: PathBuf,
    pub temporary: PathBuf,
    pub shared_memory: PathBuf,
    /// The other folders of the host that cells may write to.
    pub binds: Vec<PathBuf>,
}

/// Each folder that has moved: its old path and its new one. An inner one comes first.
#[derive(Serialize)]
pub(crate) struct Moves(Vec<(PathBuf, PathBuf)>);

/// In nanoseconds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Clocks {
    monotonic: i64,
    wall: i64,
}

impl Folders {
    /// Whether it goes with the sandbox, and is in no other part of a saved session.
    pub(crate) fn is_temporary(&self, path: &Path) -> bool {
        let depth = |folder: &PathBuf| path.starts_with(folder).then(|| folder.iter().count());
        let lasting = [&self.workspace, &self.home, &self.packages].into_iter().chain(&self.binds);
        depth(&self.temporary).max(depth(&self.shared_memory)) > lasting.filter_map(depth).max()
    }

    pub(crate) fn is_writable(&self, path: &Path) -> bool {
        self.own().into_iter().chain(&self.binds).any(|folder| path.starts_with(folder))
    }

    pub(crate) fn moves_to(&self, new: &Self) -> Moves {
        let pairs = self.own().into_iter().zip(new.own()).filter(|(old, new)| old != new);
        let mut moves: Vec<_> = pairs.map(|(old, new)| (old.clone(), new.clone())).collect();
        moves.sort_by(|a, b| b.cmp(a));
        Moves(moves)
    }

    fn own(&self) -> [&PathBuf; 5] {
        [&self.workspace, &self.home, &self.packages, &self.temporary, &self.shared_memory]
    }
}

impl Moves {
    pub(crate) fn apply(&self, path: PathBuf) -> PathBuf {
        let moved = |(old, new): &(PathBuf, PathBuf)| {
            Some(new.components().chain(path.strip_prefix(old).ok()?.components()).collect())
        };
        self.0.iter().find_map(moved).unwrap_or(path)
    }
}

impl Clocks {
    pub(crate) fn now() -> Self {
        let read = |clock| {
            let time = clock_gettime(clock);
            time.tv_sec * 1_000_000_000 + time.tv_nsec
        };
        Self { monotonic: read(ClockId::Monotonic), wall: read(ClockId::Realtime) }
    }

    /// What to add to a monotonic time of then, so that it means the same moment now. It is 0 while
    /// the clock could have got here by itself, though it may have stood still in a suspend.
    pub(crate) fn shift_to(self, now: Self) -> i64 {
        const TOLERANCE: i64 = 1_000_000_000;
        let counted = now.monotonic.saturating_sub(self.monotonic);
        let shift = counted.saturating_sub(now.wall.saturating_sub(self.wall).max(0));
        if counted < 0 || shift > TOLERANCE { shift } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deadlines_move_only_when_the_clock_is_another() {
        let at =
            |monotonic: i64, wall: i64| Clocks { monotonic: monotonic << 30, wall: wall << 30 };
        let saved = at(500, 1000);
        assert_eq!(saved.shift_to(at(600, 1100)), 0);
        assert_eq!(saved.shift_to(at(510, 1100)), 0);
        assert_eq!(saved.shift_to(at(20, 1100)), -580 << 30);
        assert_eq!(saved.shift_to(at(9000, 1100)), 8400 << 30);
    }
}
