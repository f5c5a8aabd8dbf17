//! Random work by two branches and a person, checked against whole copies of the tree.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use memmap2::MmapMut;
use takeback_files::{History, Point};

use crate::{map, open, start};

#[test]
fn one_branch_gets_back_exactly_the_tree_that_it_had() {
    for seed in seeds() {
        let mut world = World::new(seed);
        let mut saved = vec![(world.history.point(), read_tree(world.top()))];
        for _ in 0..40 {
            if world.rng.u8(..3) > 0 {
                let before = read_tree(world.top());
                let point = world.work(Some(1));
                saved.push((point, before));
            } else {
                let (point, tree) = saved[world.rng.usize(..saved.len())].clone();
                let before = read_tree(world.top());
                saved.push((world.history.point(), before.clone()));
                let named = world.history.since(1, &point).unwrap();
                let named: BTreeSet<_> = named.into_iter().map(|found| found.path).collect();
                assert_eq!(named, differing(&before, &tree), "seed {seed}");

                let restored = world.history.restore(1, &point).unwrap();
                let after = read_tree(world.top());
                assert_eq!(restored.left_alone, [], "seed {seed}");
                assert_eq!(differing(&after, &tree), BTreeSet::new(), "seed {seed}");
                assert_eq!(hard_links(&after), hard_links(&tree), "seed {seed}");
                world.assert_nothing_lost(&before, &after, restored.set_aside);
            }
            if saved.len() > 6 {
                saved.remove(world.rng.usize(..saved.len()));
            }
        }
    }
}

#[test]
fn a_branch_takes_back_its_own_changes_and_no_one_elses() {
    for seed in seeds() {
        let mut world = World::new(seed);
        // Each tree that there has been, and who made it so.
        let mut trees = vec![(None, read_tree(world.top()))];
        let mut saved = vec![(world.history.point(), 0)];
        for _ in 0..40 {
            let author = [None, Some(1), Some(1), Some(2)][world.rng.usize(..4)];
            if let Some(branch) = author.filter(|_| world.rng.u8(..3) == 0) {
                let (point, index) = &saved[world.rng.usize(..saved.len())];
                let before = &trees[trees.len() - 1].1;
                let restored = world.history.restore(branch, point).unwrap();
                let after = read_tree(world.top());
                for path in trees[*index..].iter().flat_map(|(_, tree)| tree.keys()) {
                    let at = |index: usize| trees[index].1.get(path).map(Entry::look);
                    let last_foreign = (index + 1..trees.len())
                        .rfind(|&step| trees[step].0 != author && at(step) != at(step - 1));
                    let found = after.get(path).map(Entry::look);
                    let expected = at(last_foreign.unwrap_or(*index));
                    let is_reported = restored.left_alone.iter().any(|(left, _)| left == path);
                    // Rewriting the same bytes makes a file someone's too, which copies don't show.
                    let was_touched = (index + 1..trees.len()).any(|step| {
                        trees[step].0 != author
                            && step > last_foreign.unwrap_or(0)
                            && found == at(step)
                            && trees[step].1.get(path) != trees[step - 1].1.get(path)
                    });
                    let is_left = is_reported && found == before.get(path).map(Entry::look);
                    assert!(found == expected || is_left || was_touched, "seed {seed}: {path:?}");
                }
                world.assert_nothing_lost(before, &after, restored.set_aside);
            } else {
                world.work(author);
            }
            trees.push((author, read_tree(world.top())));
            saved.push((world.history.point(), trees.len() - 1));
            if saved.len() > 5 {
                saved.remove(world.rng.usize(..saved.len()));
            }
        }
    }
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("TAKEBACK_SEEDS").map_or(24, |count| count.parse().unwrap())
}

struct World {
    seed: u64,
    rng: Rng,
    history: History,
    mappings: Vec<(File, MmapMut)>,
    folder: tempfile::TempDir,
}

impl World {
    /// Seeds take turns at having every watch, a few, and none, and at using tmpfs.
    fn new(seed: u64) -> Self {
        let in_memory = (seed % 4 == 3).then(|| tempfile::tempdir_in("/dev/shm").ok()).flatten();
        let folder = in_memory.unwrap_or_else(|| tempfile::tempdir().unwrap());
        fs::create_dir(folder.path().join("a")).unwrap();
        fs::write(folder.path().join("a/b"), vec![7; 600_000]).unwrap();
        fs::write(folder.path().join("c"), "there from the start").unwrap();
        let watches = [4096, 2, 0, 4096][seed as usize % 4];
        let history = start(folder.path(), |options| options.watches = watches);
        history.begin(1);
        history.end(1);
        Self { seed, rng: Rng::with_seed(seed), history, mappings: Vec::new(), folder }
    }

    fn top(&self) -> &Path {
        self.folder.path()
    }

    fn work(&mut self, branch: Option<u64>) -> Point {
        let point = branch.map_or_else(|| self.history.point(), |at| self.history.begin(at));
        for _ in 0..self.rng.usize(..6) {
            // Many operations make no sense for the paths drawn, and fail.
            let _ = self.operate();
        }
        if let Some(branch) = branch {
            assert_eq!(self.history.end(branch).1.gaps, []);
        }
        point
    }

    fn operate(&mut self) -> std::io::Result<()> {
        let (path, other) = (self.path(), self.path());
        let size = [0, 1, 9, 9, 9, 5000, 300_000][self.rng.usize(..7)];
        let bytes = vec![self.rng.u8(..); size];
        let is_file = path.symlink_metadata().is_ok_and(|found| found.is_file());
        match self.rng.u8(..16) {
            0..=2 => fs::write(path, bytes),
            3 => fs::OpenOptions::new().append(true).open(path)?.write_all(&bytes),
            4 if is_file => open(&path).set_len(size as u64),
            5 if is_file => {
                let file = open(&path);
                let modified = file.metadata()?.modified()?;
                file.write_all_at(&[self.rng.u8(..)], 0)?;
                file.set_modified(modified)
            }
            6 => fs::rename(path, other),
            7 if is_file => fs::hard_link(path, other),
            8 => symlink("nowhere/".repeat(self.rng.usize(1..4)), path),
            9 => fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)),
            10 | 11 => fs::create_dir_all(path),
            12 => fs::set_permissions(path, Permissions::from_mode(0o700 | self.rng.u32(..64))),
            13 if is_file && path.metadata()?.len() > 0 => {
                let file = open(&path);
                let mut mapping = map(&file);
                mapping[0] = mapping[0].wrapping_add(1);
                if self.rng.bool() {
                    self.mappings.push((file, mapping));
                }
                Ok(())
            }
            14 if !self.mappings.is_empty() => {
                let index = self.rng.usize(..self.mappings.len());
                let (file, mapping) = &mut self.mappings[index];
                if file.metadata()?.len() > 0 {
                    mapping[0] = self.rng.u8(..);
                }
                if self.rng.u8(..4) == 0 {
                    self.mappings.remove(index);
                }
                Ok(())
            }
            15 if is_file && self.seed % 4 != 1 => {
                fs::hard_link(path, &other)?;
                fs::write(&other, bytes)?;
                fs::remove_file(other)
            }
            _ => Ok(()),
        }
    }

    fn path(&mut self) -> PathBuf {
        let mut path = self.top().to_owned();
        for _ in 0..[1, 1, 2, 2, 3][self.rng.usize(..5)] {
            path.push(["a", "b", "c"][self.rng.usize(..3)]);
        }
        path
    }

    fn assert_nothing_lost(&self, before: &Tree, after: &Tree, set_aside: Option<PathBuf>) {
        let aside = set_aside.map(|at| read_tree(&self.top().join(at))).unwrap_or_default();
        for (path, entry) in before.iter().filter(|(_, entry)| entry.inode.is_some()) {
            let mut survivors = after.values().chain(aside.get(path));
            assert!(
                survivors.any(|kept| kept.bytes == entry.bytes),
                "seed {}: {path:?}",
                self.seed
            );
        }
    }
}

type Tree = BTreeMap<PathBuf, Entry>;

#[derive(Clone, PartialEq)]
struct Entry {
    mode: u32,
    bytes: Vec<u8>,
    inode: Option<u64>,
    modified: Option<(i64, i64)>,
}

impl Entry {
    fn look(&self) -> (u32, &[u8]) {
        (self.mode, &self.bytes)
    }
}

fn read_tree(top: &Path) -> Tree {
    let mut tree = Tree::new();
    let mut folders = vec![top.to_owned()];
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let found = path.symlink_metadata().unwrap();
            let bytes = if path.ends_with(".takeback") {
                continue;
            } else if found.is_dir() {
                folders.push(path.clone());
                Vec::new()
            } else if found.is_symlink() {
                fs::read_link(&path).unwrap().into_os_string().into_encoded_bytes()
            } else {
                fs::read(&path).unwrap()
            };
            let inode = found.is_file().then(|| found.ino());
            let modified = found.is_file().then(|| (found.mtime(), found.mtime_nsec()));
            let entry = Entry { mode: found.mode(), bytes, inode, modified };
            tree.insert(path.strip_prefix(top).unwrap().to_owned(), entry);
        }
    }
    tree
}

fn differing(one: &Tree, other: &Tree) -> BTreeSet<PathBuf> {
    let differs =
        |path: &&PathBuf| one.get(*path).map(Entry::look) != other.get(*path).map(Entry::look);
    one.keys().chain(other.keys()).filter(differs).cloned().collect()
}

fn hard_links(tree: &Tree) -> BTreeSet<Vec<&PathBuf>> {
    let mut names: BTreeMap<u64, Vec<&PathBuf>> = BTreeMap::new();
    for (path, inode) in tree.iter().filter_map(|(path, entry)| Some((path, entry.inode?))) {
        names.entry(inode).or_default().push(path);
    }
    names.into_values().collect()
}
