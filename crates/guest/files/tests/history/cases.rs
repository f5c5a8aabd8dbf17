use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use takeback_files::{History, Options, Point, Restored};
use takeback_wire::{Gap, Obstacle};

use crate::{map, open, start};

#[test]
fn what_a_restore_replaces_is_set_aside() {
    let space = Space::new(|_| {});
    space.cell(|| space.write("data/a.csv", "old"));
    let point = space.cell(|| {
        space.write("data/a.csv", "new");
        space.write("b.csv", "hours of results");
    });
    let aside = space.restore(&point).set_aside.unwrap();
    assert_eq!(space.read("data/a.csv"), "old");
    assert!(!space.path("b.csv").exists());
    assert_eq!(space.read(aside.join("data/a.csv")), "new");
    assert_eq!(space.read(aside.join("b.csv")), "hours of results");
}

#[test]
fn a_persons_edit_stays_with_its_folder() {
    let space = Space::new(|_| {});
    let point = space.cell(|| ["out/a", "out/b"].iter().for_each(|name| space.write(name, "cell")));
    space.write("out/a", "person");
    let left = [("out".into(), Obstacle::InTheWay), ("out/a".into(), Obstacle::ChangedOutside)];
    assert_eq!(space.restore(&point).left_alone, left);
    assert_eq!(space.read("out/a"), "person");
    assert!(!space.path("out/b").exists());
}

#[test]
fn a_file_goes_back_no_further_than_a_persons_version() {
    let space = Space::new(|_| {});
    let point = space.cell(|| space.write("a", "cell"));
    space.write("a", "person");
    space.cell(|| fs::remove_file(space.path("a")).unwrap());
    assert_eq!(space.restore(&point).partly, [Path::new("a")]);
    assert_eq!(space.read("a"), "person");
}

#[test]
fn an_upload_during_a_cell_is_not_the_cells() {
    let space = Space::new(|_| {});
    let upload = || space.write("a", "upload");
    let point = space.cell(|| space.history.write_from_outside(Path::new("a"), upload));
    assert_eq!(space.restore(&point).left_alone, [("a".into(), Obstacle::ChangedOutside)]);
}

#[test]
fn what_changes_while_two_branches_run_is_left_alone() {
    let space = Space::new(|_| {});
    let point = space.cell(|| {
        space.write("alone", "");
        space.history.begin(2);
        space.write("together", "");
        space.history.end(2);
    });
    let left = [("together".into(), Obstacle::ChangedDuringOverlap)];
    assert_eq!(space.restore(&point).left_alone, left);
    assert!(!space.path("alone").exists());
}

#[test]
fn a_database_and_its_journal_go_back_together_or_not_at_all() {
    let space = Space::new(|_| {});
    space.cell(|| ["db", "db-wal"].iter().for_each(|name| space.write(name, "0")));
    let point = space.cell(|| space.write("db-wal", "1"));
    space.write("db", "checkpointed");
    assert_eq!(space.restore(&point).left_alone[1], ("db-wal".into(), Obstacle::PartOfDatabase));
    space.cell(|| ["db", "db-wal"].iter().for_each(|name| space.write(name, "2")));
    assert_eq!(space.restore(&point).taken_back, []);
}

#[test]
fn packages_and_exempt_files_are_not_taken_back() {
    let space = Space::new(|_| {});
    space.history.exempt(Path::new("open.ipynb"));
    let names =
        ["open.ipynb", "env/pyvenv.cfg", "env/bin/tool", "node_modules/a", ".takeback/a.png"];
    let point = space.cell(|| names.iter().for_each(|name| space.write(name, "")));
    assert_eq!(space.restore(&point), Restored::default());
    assert!(names.iter().all(|name| space.path(name).exists()));
}

#[test]
fn an_open_file_that_was_deleted_comes_back_as_the_same_inode() {
    let space = Space::new(|_| {});
    space.write("a", "old");
    let file = open(&space.path("a"));
    let mut mapping = map(&file);
    let point = space.cell(|| {
        mapping.copy_from_slice(b"new");
        fs::remove_file(space.path("a")).unwrap();
    });
    space.restore(&point);
    assert_eq!(&mapping[..], b"old");
    assert_eq!(space.path("a").metadata().unwrap().ino(), file.metadata().unwrap().ino());
}

#[test]
fn a_mapping_in_a_new_folder_is_followed() {
    let space = Space::new(|_| {});
    let mut mapping = None;
    space.cell(|| {
        space.write("new/a", "old");
        mapping = Some(map(&open(&space.path("new/a"))));
    });
    let point = space.cell(|| mapping.as_mut().unwrap().copy_from_slice(b"new"));
    space.restore(&point);
    assert_eq!(space.read("new/a"), "old");
}

#[test]
fn writes_to_a_large_mapping_are_seen_in_every_cell() {
    let space = Space::new(|_| {});
    space.write("a", &"0".repeat(3 << 20));
    let mut mapping = map(&open(&space.path("a")));
    let points = [b'1', b'2', b'3'].map(|byte| space.cell(|| mapping[0] = byte));
    assert!(space.history.disk_used() < 4 << 20, "versions share what did not change");
    for (point, byte) in points.iter().zip(*b"012").rev() {
        space.restore(point);
        assert_eq!(mapping[0], byte);
    }
}

#[test]
fn a_write_through_a_fleeting_link_is_found_in_a_file_with_no_watch() {
    let space = Space::new(|options| options.watches = 4);
    space.cell(|| space.write("a", "old"));
    let point = space.cell(|| {
        fs::hard_link(space.path("a"), space.path("b")).unwrap();
        space.write("b", "newer");
        fs::remove_file(space.path("b")).unwrap();
    });
    let later = space.cell(|| {});
    assert_eq!(space.restore(&later), Restored::default());
    space.restore(&point);
    assert_eq!(space.read("a"), "old");
}

#[test]
fn a_restore_writes_through_no_link_to_the_outside() {
    let (space, outside) = (Space::new(|_| {}), tempfile::tempdir().unwrap());
    let theirs = outside.path().join("a");
    fs::write(&theirs, "theirs").unwrap();
    space.cell(|| ["folder/a", "b"].iter().for_each(|name| space.write(name, "ours")));
    let point = space.cell(|| {
        fs::remove_dir_all(space.path("folder")).unwrap();
        symlink(outside.path(), space.path("folder")).unwrap();
        fs::remove_file(space.path("b")).unwrap();
        fs::hard_link(&theirs, space.path("b")).unwrap();
    });
    space.restore(&point);
    assert_eq!([space.read("folder/a"), space.read("b")], ["ours", "ours"]);
    assert_eq!(fs::read(theirs).unwrap(), b"theirs");
}

#[test]
fn changes_survive_an_overflow_of_the_event_queue() {
    let space = Space::new(|_| {});
    space.cell(|| ["a", "b", "c"].iter().for_each(|name| space.write(name, "old")));
    let queue = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    let point = space.cell(|| {
        let files = ["a", "b"].map(|name| open(&space.path(name)));
        for round in 0..queue.trim().parse().unwrap() {
            files[round % 2_usize].write_all_at(b"n", 0).unwrap();
        }
        space.write("c", "new");
    });
    space.restore(&point);
    assert_eq!(["a", "b", "c"].map(|name| space.read(name)), ["old"; 3]);
}

#[test]
fn read_only_files_and_folders_and_odd_names_come_back() {
    let space = Space::new(|_| {});
    let name = Path::new("folder").join(OsStr::from_bytes(b"\xff\n name"));
    let set_modes = |file, folder| {
        fs::set_permissions(space.path(&name), Permissions::from_mode(file)).unwrap();
        fs::set_permissions(space.path("folder"), Permissions::from_mode(folder)).unwrap();
    };
    space.cell(|| space.write(&name, "old"));
    let point = space.cell(|| {
        space.write(&name, "new");
        space.write("folder/extra", "");
        set_modes(0o000, 0o500);
    });
    assert_eq!(space.restore(&point).taken_back.len(), 3);
    assert_eq!(space.read(&name), "old");
}

#[test]
fn a_file_over_the_budget_is_reported_when_written_and_at_the_restore() {
    let space = Space::new(|options| options.budget = 1000);
    space.history.begin(1);
    space.write("large", &"x".repeat(1001));
    assert_eq!(space.history.end(1).1.gaps, [("large".into(), Gap::TooLarge)]);

    let point = space.cell(|| fs::rename(space.path("large"), space.path("moved")).unwrap());
    assert_eq!(space.restore(&point).left_alone, [], "a rename needs no copy");
    let point = space.cell(|| space.write("large", "small"));
    let left = [("large".into(), Obstacle::NotCovered(Gap::TooLarge))];
    assert_eq!(space.restore(&point).left_alone, left);
}

#[test]
fn the_oldest_versions_make_room_and_dropped_points_free_theirs() {
    let space = Space::new(|options| options.budget = 1000);
    let points =
        ["a", "b", "c", "d", "e"].map(|text| space.cell(|| space.write("a", &text.repeat(300))));
    assert_eq!(space.history.disk_used(), 900);
    let left = [("a".into(), Obstacle::NotCovered(Gap::Dropped))];
    assert_eq!(space.restore(&points[2]).left_alone, left);
    space.restore(&points[3]);
    assert_eq!(space.read("a"), "c".repeat(300));
    drop(points);
    space.cell(|| {});
    assert_eq!(space.history.disk_used(), 300);
}

#[test]
fn the_first_cell_can_be_taken_back_however_long_the_first_copy_takes() {
    let folder = tempfile::tempdir().unwrap();
    (0..2000).for_each(|number| fs::write(folder.path().join(number.to_string()), "old").unwrap());
    fs::write(folder.path().join("last"), "the largest is copied last").unwrap();
    let space = Space { history: start(folder.path(), |_| {}), folder };
    let point = space.cell(|| space.write("last", "new"));
    assert!(space.history.has_first_copy());
    assert!(space.history.restore(1, &point).unwrap().left_alone.is_empty());
    assert_eq!(space.read("last"), "the largest is copied last");
}

struct Space {
    history: History,
    folder: tempfile::TempDir,
}

impl Space {
    fn new(adjust: impl FnOnce(&mut Options)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let space = Self { history: start(folder.path(), adjust), folder };
        space.cell(|| {});
        space
    }

    fn cell(&self, work: impl FnOnce()) -> Point {
        let point = self.history.begin(1);
        work();
        self.history.end(1);
        point
    }

    fn restore(&self, point: &Point) -> Restored {
        self.history.restore(1, point).unwrap()
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: impl AsRef<Path>, text: &str) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn read(&self, name: impl AsRef<Path>) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }
}
