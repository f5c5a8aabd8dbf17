//! Cuts what the history reports down to what a reply shows, however many files there are.

use std::collections::BTreeMap;
use std::path::PathBuf;

use takeback_files::{Coverage, Difference, Restored};
use takeback_wire::{Change, FileChange, FileChanges, FileNote, Paths, Unavailable};

const MAX_CHANGES: usize = 15;
const MAX_PATHS: usize = 20;
const MAX_IN_A_DIFF: usize = 200;

pub(super) fn coverage(Coverage { gaps, off, recovered }: Coverage, budget: u64) -> Vec<FileNote> {
    let gaps = by_reason(gaps).map(|(gap, paths)| FileNote::NotCovered { gap, paths, budget });
    recovered.into_iter().chain(off.map(FileNote::HistoryOff)).chain(gaps).collect()
}

pub(super) fn restored(restored: Restored) -> Vec<FileNote> {
    let Restored { taken_back, partly, new_owner, left_alone, set_aside, earlier } = restored;
    let mut notes = Vec::new();
    if !taken_back.is_empty() {
        let (changes, more) = changes(&taken_back);
        notes.push(FileNote::TakenBack { changes, more });
    } else if left_alone.is_empty() {
        notes.push(FileNote::NothingChanged);
    }
    if !partly.is_empty() {
        notes.push(FileNote::Partly(paths(&partly)));
    }
    if !new_owner.is_empty() {
        let user = rustix::process::geteuid().as_raw();
        notes.push(FileNote::NewOwner { user, paths: paths(&new_owner) });
    }
    notes.extend(
        by_reason(left_alone).map(|(obstacle, paths)| FileNote::LeftAlone(obstacle, paths)),
    );
    notes.extend(earlier.map(|(names, folder)| FileNote::EarlierVersions(paths(&names), folder)));
    notes.extend(set_aside.map(FileNote::SetAside));
    notes
}

pub(super) fn diff(outcome: Result<Vec<Difference>, Unavailable>) -> FileChanges {
    let mut changes =
        FileChanges { unknown: outcome.as_ref().err().cloned(), ..FileChanges::default() };
    let differences = outcome.unwrap_or_default();
    changes.more = differences.len().saturating_sub(MAX_IN_A_DIFF);
    for Difference { path, change, is_folder } in differences.iter().take(MAX_IN_A_DIFF) {
        let names = match change {
            Change::Created => &mut changes.added,
            Change::Changed => &mut changes.changed,
            Change::Deleted => &mut changes.removed,
        };
        names.push(format!("{}{}", path.display(), if *is_folder { "/" } else { "" }));
    }
    changes
}

/// Lists files while they are few, and else the folders that came or went with all that they hold.
/// Also returns how many are left out.
pub(super) fn changes(differences: &[Difference]) -> (Vec<FileChange>, usize) {
    let is_few = differences.iter().filter(|each| !each.is_folder).count() <= MAX_CHANGES;
    let (mut changes, mut rest) = (Vec::new(), differences);
    while let Some((first, others)) = rest.split_first().filter(|_| changes.len() < MAX_CHANGES) {
        let Difference { ref path, change, is_folder } = *first;
        let is_whole = is_folder && change != Change::Changed;
        let inside =
            others.iter().take_while(|each| is_whole && each.path.starts_with(path)).count();
        rest = if is_few { others } else { &others[inside..] };
        if inside == 0 || !is_few {
            changes.push(FileChange {
                path: path.display().to_string(),
                change,
                is_folder,
                inside,
            });
        }
    }
    (changes, rest.len())
}

fn by_reason<R: Ord>(all: Vec<(PathBuf, R)>) -> impl Iterator<Item = (R, Paths)> {
    let mut groups: BTreeMap<R, Vec<PathBuf>> = BTreeMap::new();
    for (path, reason) in all {
        groups.entry(reason).or_default().push(path);
    }
    groups.into_iter().map(|(reason, group)| (reason, paths(&group)))
}

fn paths(all: &[PathBuf]) -> Paths {
    let listed = all.iter().take(MAX_PATHS).map(|path| path.display().to_string()).collect();
    Paths { listed, more: all.len().saturating_sub(MAX_PATHS) }
}
