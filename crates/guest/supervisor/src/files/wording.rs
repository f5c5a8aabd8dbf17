//! Puts what the history reports into short sentences, however many files there are.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use takeback_files::{Change, Coverage, Difference, Gap, Obstacle, Restored, Unavailable};

use takeback_wire::{FileChanges, list, size};

const MAX_IN_A_SENTENCE: usize = 15;
const MAX_IN_A_DIFF: usize = 200;

pub(super) fn coverage(coverage: Coverage, budget: u64) -> Vec<String> {
    let mut notes = coverage.recovered;
    notes.extend(coverage.off.map(|cause| {
        format!("File history is off: {cause}. What is written meanwhile may not come back.")
    }));
    for (gap, paths) in by_reason(&coverage.gaps) {
        let flag = match gap {
            Gap::TooLarge | Gap::NoRoom => format!(" of {}, set by --file-history", size(budget)),
            _ => String::new(),
        };
        notes.push(format!("Not covered by file history: {paths} ({gap}{flag})."));
    }
    notes
}

/// A clause each.
pub(super) fn not_restored(differences: &[Difference]) -> Vec<String> {
    clauses(differences, |name, difference| match difference.change {
        Change::Deleted => format!("{name} was deleted"),
        _ if !difference.is_folder => format!("{name} was written"),
        change => format!("{name} was {change}"),
    })
}

pub(super) fn restored(outcome: Result<Restored, Unavailable>) -> Vec<String> {
    let Restored { taken_back, partly, left_alone, set_aside } = match outcome {
        Ok(restored) => restored,
        Err(cause) => return vec![format!("Files were not taken back: {cause}.")],
    };
    let done = clauses(&taken_back, |name, difference| match difference.change {
        Change::Created => format!("{name} removed"),
        Change::Changed => format!("{name} restored"),
        Change::Deleted => format!("{name} brought back"),
    });
    let mut sentences = Vec::new();
    if !done.is_empty() {
        sentences.push(format!("Files: {}.", done.join("; ")));
    } else if left_alone.is_empty() {
        sentences.push("No file had changed.".to_owned());
    }
    if !partly.is_empty() {
        let names: Vec<_> = partly.iter().map(|path| show(path)).collect();
        sentences.push(format!(
            "Went back only to what someone else wrote since: {}.",
            list(&names, ", ")
        ));
    }
    for (obstacle, paths) in by_reason(&left_alone) {
        let heading = if matches!(obstacle, Obstacle::NotCovered(_)) {
            "Not taken back"
        } else {
            "Left alone"
        };
        sentences.push(format!("{heading}: {paths} ({obstacle})."));
    }
    sentences.extend(
        set_aside.map(|folder| {
            format!("What was replaced or removed is set aside in {}/", show(&folder))
        }),
    );
    sentences
}

pub(super) fn changes(outcome: Result<Vec<Difference>, Unavailable>) -> FileChanges {
    let mut changes = FileChanges {
        unknown: outcome.as_ref().err().map(ToString::to_string),
        ..FileChanges::default()
    };
    let differences = outcome.unwrap_or_default();
    changes.more = differences.len().saturating_sub(MAX_IN_A_DIFF);
    for difference in differences.iter().take(MAX_IN_A_DIFF) {
        let names = match difference.change {
            Change::Created => &mut changes.added,
            Change::Changed => &mut changes.changed,
            Change::Deleted => &mut changes.removed,
        };
        names.push(name(difference));
    }
    changes
}

/// Names files while they are few, and else the folders that came or went with all that they hold.
fn clauses(
    differences: &[Difference],
    word: impl Fn(String, &Difference) -> String,
) -> Vec<String> {
    let is_few = differences.iter().filter(|each| !each.is_folder).count() <= MAX_IN_A_SENTENCE;
    let (mut clauses, mut rest) = (Vec::new(), differences);
    while let Some((first, others)) = rest.split_first() {
        if clauses.len() == MAX_IN_A_SENTENCE {
            clauses.push(format!("{} more", rest.len()));
            break;
        }
        let is_whole = first.is_folder && first.change != Change::Changed;
        let inside =
            others.iter().take_while(|each| is_whole && each.path.starts_with(&first.path)).count();
        rest = if is_few { others } else { &others[inside..] };
        match inside {
            0 => clauses.push(word(name(first), first)),
            _ if is_few => {}
            _ => clauses.push(word(format!("{} with {inside} inside", name(first)), first)),
        }
    }
    clauses
}

fn by_reason<R: Copy + Ord>(paths: &[(PathBuf, R)]) -> impl Iterator<Item = (R, String)> {
    let mut groups: BTreeMap<R, Vec<String>> = BTreeMap::new();
    for (path, reason) in paths {
        groups.entry(*reason).or_default().push(show(path));
    }
    groups.into_iter().map(|(reason, names)| (reason, list(&names, ", ")))
}

fn name(difference: &Difference) -> String {
    show(&difference.path) + if difference.is_folder { "/" } else { "" }
}

/// A name with a line break in it must not pass for a line of the reply.
fn show(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.contains(char::is_control) { format!("{text:?}") } else { text.into_owned() }
}
