//! What became of files.

use std::path::Path;

use takeback_wire::{
    Change, FileChange, FileNote, Gap, Obstacle, Paths, Shortfall, Unavailable, list, size,
};

/// Says where the copy of a replaced file is.
pub fn set_aside_note(copy: &Path) -> String {
    format!("The file that was there is set aside in {}", path(copy))
}

/// A name with a line break in it must not pass for a line of the reply.
pub fn file_name(name: &str) -> String {
    if name.contains(char::is_control) { format!("{name:?}") } else { name.to_owned() }
}

/// Why the history of files cannot be used, as a clause.
pub fn no_history(cause: &Unavailable) -> String {
    match cause {
        Unavailable::Disabled => "--file-history is 0".to_owned(),
        Unavailable::DiskFull => "the disk is full".to_owned(),
        Unavailable::StillScanning => "the first scan of the workspace had not finished".to_owned(),
        Unavailable::TooManyPaths { limit } => {
            format!("the workspace holds more than {limit} files and folders")
        }
        Unavailable::Closed => "the sandbox is ending".to_owned(),
        Unavailable::Failed(error) => error.clone(),
        Unavailable::HalfRestored { error, reversal, set_aside } => format!(
            "{error}. Some files were already changed, and reversing that failed too ({reversal}){}",
            place(". What they held", set_aside.as_deref())
        ),
    }
}

pub(crate) fn sentence(note: &FileNote) -> String {
    match note {
        FileNote::TakenBack { changes, more } => {
            let clauses = changes.iter().map(|each| match each.change {
                Change::Created => format!("{} removed", subject(each)),
                Change::Changed => format!("{} restored", subject(each)),
                Change::Deleted => format!("{} brought back", subject(each)),
            });
            let more = (*more > 0).then(|| format!("{more} more"));
            format!("Files: {}.", list(&clauses.chain(more).collect::<Vec<_>>(), "; "))
        }
        FileNote::NothingChanged => "No file had changed.".to_owned(),
        FileNote::Partly(paths) => {
            format!("Went back only to what someone else wrote since: {}.", names(paths))
        }
        FileNote::NewOwner { user, paths } => {
            format!("Now owned by user {user}, as whom cells run: {}.", names(paths))
        }
        FileNote::LeftAlone(obstacle, paths) => {
            let reason = match obstacle {
                Obstacle::ChangedOutside => "changed from outside or by background work",
                Obstacle::ChangedLater => "changed by a later step",
                Obstacle::Notebook => "a notebook that a cell or a person wrote while a cell ran",
                Obstacle::ChangedByBranch => "changed by another branch",
                Obstacle::ChangedDuringOverlap => "changed while another branch ran a cell too",
                Obstacle::Locked => "locked by another process",
                Obstacle::PartOfDatabase => "part of a database that cannot go back as a whole",
                Obstacle::InTheWay => "it would displace something that stays",
                Obstacle::NotCovered(gap) => {
                    let (names, reason) = (names(paths), no_copy(*gap));
                    return format!("Not taken back: {names} (not covered: {reason}).");
                }
            };
            format!("Left alone: {} ({reason}).", names(paths))
        }
        FileNote::SetAside(folder) => place("What was replaced or removed", Some(folder)),
        FileNote::EarlierVersions(paths, folder) => {
            place(&format!("What {} held before", names(paths)), Some(folder))
        }
        FileNote::NotTakenBack(cause) => {
            format!("Files were not taken back: {}.", no_history(cause))
        }
        FileNote::NoRoom(shortfall) => no_room(shortfall),
        FileNote::MayDiffer(cause) => {
            format!("Files may differ, but there is no history of them: {}.", no_history(cause))
        }
        FileNote::HistoryOff(cause) => format!(
            "File history is off: {}. What is written meanwhile may not come back.",
            no_history(cause)
        ),
        FileNote::NotCovered { gap, paths, budget } => {
            let flag = match gap {
                Gap::TooLarge | Gap::NoRoom => {
                    format!(" of {}, set by --file-history", size(*budget))
                }
                _ => String::new(),
            };
            format!("Not covered by file history: {} ({}{flag}).", names(paths), no_copy(*gap))
        }
        FileNote::Reversed { set_aside } => format!(
            "A restore of files was interrupted, and has been reversed: the files are as they were before it.{}",
            place(" What stood in their place", set_aside.as_deref())
        ),
        FileNote::NotReversed { error, folder } => format!(
            "A restore of files was interrupted and could not be reversed ({error}). The journal in {}/ lists its backups.",
            path(folder)
        ),
    }
}

/// The clause for a file that a restore of memory left as it is.
pub(crate) fn not_restored(file: &FileChange) -> String {
    let verb = match file.change {
        Change::Deleted => "deleted",
        _ if !file.is_folder => "written",
        Change::Created => "created",
        Change::Changed => "changed",
    };
    format!("{} was {verb}", subject(file))
}

pub(crate) fn no_room(Shortfall { bytes, largest }: &Shortfall) -> String {
    let sized = |(bytes, name): &(u64, String)| format!("{} ({})", file_name(name), size(*bytes));
    let largest = match largest.iter().map(sized).collect::<Vec<_>>() {
        names if names.is_empty() => String::new(),
        names => format!(" The largest that would be set aside: {}.", list(&names, ", ")),
    };
    format!(
        "Taking files back needs {} more disk space, since what it replaces is set aside first.{largest} \
         Delete what you do not need, and go back again. A cell that deletes is one more step to undo.",
        size(*bytes)
    )
}

fn no_copy(gap: Gap) -> &'static str {
    match gap {
        Gap::TooLarge => "larger than the disk budget",
        Gap::NoRoom => "no room left in the disk budget",
        Gap::Dropped => "its old contents were dropped to stay within the disk budget",
        Gap::DiskFull => "no room on the disk for a copy",
        Gap::Unreadable => "it could not be read",
        Gap::NotYetCopied => "it changed before the first scan had copied it",
        Gap::Untracked => "installed packages and special files have no history",
    }
}

fn subject(FileChange { path, is_folder, inside, .. }: &FileChange) -> String {
    match (file_name(path), is_folder, inside) {
        (name, false, _) => name,
        (name, true, 0) => format!("{name}/"),
        (name, true, _) => format!("{name}/ with {inside} inside"),
    }
}

fn names(Paths { listed, more }: &Paths) -> String {
    let names = list(&listed.iter().map(|name| file_name(name)).collect::<Vec<_>>(), ", ");
    if *more == 0 { names } else { format!("{names}, and {more} more") }
}

fn place(what: &str, folder: Option<&Path>) -> String {
    folder.map_or_else(String::new, |folder| format!("{what} is set aside in {}/", path(folder)))
}

fn path(path: &Path) -> String {
    file_name(&path.to_string_lossy())
}
