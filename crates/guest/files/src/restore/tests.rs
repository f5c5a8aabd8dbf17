#[path = "../../tests/history/set_aside.rs"]
mod set_aside;

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use takeback_wire::FileNote;

use self::set_aside::set_aside_in;
use super::*;
use crate::options::{Options, SetAside};
use crate::timeline::Author;

#[test]
fn a_restore_cut_short_after_any_step_is_reversed_at_the_next_start() {
    for steps_done in 0.. {
        let folder = tempfile::tempdir().unwrap();
        let (mut tracker, moves) = changed_tree(folder.path());
        let before = listing(folder.path());
        let root = tracker.root.clone();
        let mut restore = Restore::new(&root);
        restore.prepare(&mut tracker, &moves, &[]).unwrap();
        let Some(steps) = restore.steps.get(..steps_done) else {
            assert!(steps_done > 10);
            break;
        };
        steps.iter().for_each(|step| step.run(&root).unwrap());
        assert!(recover(&root).is_empty(), "its process is still alive");
        drop(tracker);

        let notes = recover(&root);
        assert!(matches!(notes[..], [FileNote::Reversed { .. }]), "{notes:?}");
        assert_eq!(listing(folder.path()), before, "after {steps_done} steps");
        assert!(recover(&root).is_empty());
    }
}

#[test]
fn an_edit_made_after_the_interruption_is_set_aside() {
    let folder = tempfile::tempdir().unwrap();
    let (mut tracker, moves) = changed_tree(folder.path());
    let root = tracker.root.clone();
    Restore::new(&root).prepare(&mut tracker, &moves, &[]).unwrap();
    drop(tracker);
    fs::write(folder.path().join("edited"), "a person's work").unwrap();

    let note = recover(&root).remove(0);
    let FileNote::Reversed { set_aside: Some(place) } = note else { panic!("{note:?}") };
    assert_eq!(fs::read(place.join("edited")).unwrap(), b"a person's work");
}

#[test]
fn a_step_that_fails_reverses_the_others() {
    let folder = tempfile::tempdir().unwrap();
    let (mut tracker, moves) = changed_tree(folder.path());
    moves[Path::new("edited")].then.file().unwrap().content.evict();
    let before = listing(folder.path());
    let error = apply(&mut tracker, &moves, &[]).unwrap_err();
    assert!(
        matches!(&error, Unavailable::Failed(text) if text.starts_with("edited: ")),
        "{error:?}"
    );
    assert_eq!(listing(folder.path()), before);
}

fn changed_tree(top: &Path) -> (Tracker, Moves) {
    let mut tracker = Tracker::scan(
        Arc::new(Root::new(top).unwrap()),
        Options::new(1 << 20, set_aside_in(top), Vec::new),
    );
    fs::create_dir(top.join("folder")).unwrap();
    for name in ["edited", "deleted", "renamed", "folder/inner", "becomes-folder"] {
        fs::write(top.join(name), name).unwrap();
    }
    symlink("edited", top.join("link")).unwrap();
    tracker.sync(Author::Outside, None);
    let tick = tracker.tick;

    fs::write(top.join("edited"), "edited again").unwrap();
    fs::write(top.join("created"), "created").unwrap();
    fs::rename(top.join("renamed"), top.join("new-name")).unwrap();
    fs::remove_dir_all(top.join("folder")).unwrap();
    for name in ["deleted", "link", "becomes-folder"] {
        fs::remove_file(top.join(name)).unwrap();
    }
    symlink("created", top.join("link")).unwrap();
    fs::create_dir(top.join("becomes-folder")).unwrap();
    fs::write(top.join("becomes-folder/inner"), "inner").unwrap();
    tracker.sync(Author::Branch(1), None);
    let deltas = tracker.timeline.deltas(tick, 1);
    (tracker, deltas.into_iter().map(|delta| (delta.name.clone(), delta)).collect())
}

fn listing(folder: &Path) -> BTreeMap<PathBuf, String> {
    let mut found = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let metadata = path.symlink_metadata().unwrap();
        if path.ends_with(".takeback") {
            continue;
        } else if metadata.is_dir() {
            found.extend(listing(&path));
        }
        let what = fs::read_link(&path).map_or_else(
            |_| fs::read_to_string(&path).unwrap_or_default(),
            |target| target.display().to_string(),
        );
        found.insert(path, format!("{:o} {what}", metadata.mode()));
    }
    found
}

fn recover(root: &Root) -> Vec<FileNote> {
    crate::journal::recover(root, &set_aside_in(&root.path))
}
