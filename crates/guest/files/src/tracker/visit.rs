//! Compares one path on disk with what the timeline says of it.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::fs::{FileType, OFlags};
use takeback_wire::Gap;

use super::budget::Eviction;
use super::{MAX_PATHS, Node, Pass, Tracker};
use crate::root::{is_missing, list, open_in, read_link_in, stamp_in};
use crate::rules;
use crate::stamp::Stamp;
use crate::state::{Name, State, Version};
use crate::store::Content;
use crate::timeline::Author;

/// Up to this size, reading a file again is cheaper than making its timestamp reliable.
const SMALL: u64 = 1 << 20;

/// How much of a folder to look at. One that is new is always looked at in full.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Depth {
    Itself,
    Children,
    Everything,
}

impl Tracker {
    pub(super) fn visit(&mut self, pass: &mut Pass, name: &Name, depth: Depth) {
        // Events can still arrive from a folder that has since been replaced or become opaque.
        let parent = name.parent().filter(|parent| !parent.as_os_str().is_empty());
        if parent.is_some_and(|parent| !self.timeline.get(parent).is_folder()) {
            return;
        }
        match self.root.parent(name) {
            Ok((folder, leaf)) => self.visit_in(pass, folder.as_fd(), leaf, name, depth),
            Err(error) if is_missing(&error) => self.update(pass, name, State::Absent),
            Err(_) => {}
        }
    }

    fn visit_in(
        &mut self,
        pass: &mut Pass,
        folder: BorrowedFd,
        leaf: &OsStr,
        name: &Name,
        depth: Depth,
    ) {
        if rules::is_invisible(name) || self.timeline.len() > MAX_PATHS {
            return;
        }
        let state = match stamp_in(folder, leaf) {
            Err(error) if is_missing(&error) => State::Absent,
            Err(_) => return,
            Ok(stamp) => match stamp.kind {
                FileType::Directory => {
                    let opened = open_in(folder, leaf, OFlags::DIRECTORY).ok();
                    return self.visit_folder(pass, opened, name, stamp.mode, depth);
                }
                FileType::RegularFile => {
                    self.refresh_node(pass, folder, leaf, name, stamp);
                    State::File(self.nodes[&stamp.inode].version.clone())
                }
                FileType::Symlink => match read_link_in(folder, leaf) {
                    Ok(target) => State::Symlink(target.into()),
                    Err(_) => return,
                },
                _ => State::Untracked,
            },
        };
        self.update(pass, name, state);
    }

    fn visit_folder(
        &mut self,
        pass: &mut Pass,
        folder: Option<File>,
        name: &Name,
        mode: u32,
        mut depth: Depth,
    ) {
        let state = State::Folder { mode };
        if !name.as_os_str().is_empty() {
            // A folder that has a history keeps it, or its files would seem to have been deleted.
            let is_environment = || {
                let has = |marker| folder.iter().any(|at| stamp_in(at, OsStr::new(marker)).is_ok());
                !self.timeline.get(name).is_folder()
                    && rules::ENVIRONMENT_MARKERS.into_iter().any(has)
            };
            if rules::is_opaque(name) || is_environment() {
                return self.update(pass, name, State::Untracked);
            }
            if *self.timeline.get(name) != state {
                depth = Depth::Everything;
                self.update(pass, name, state);
            }
        }
        let Some(folder) = folder.filter(|_| depth != Depth::Itself) else { return };
        // The watch comes first, so that nothing falls between it and the listing.
        self.watcher.watch_folder(name);
        let Ok(leaves) = list(&folder) else { return };
        let present: HashSet<&OsStr> = leaves.iter().map(AsRef::as_ref).collect();
        let is_gone = |known: &&Name| {
            known.parent() == Some(name) && !present.contains(known.file_name().unwrap_or_default())
        };
        for gone in self.timeline.beneath(name).filter(is_gone).cloned().collect::<Vec<_>>() {
            self.update(pass, &gone, State::Absent);
        }
        let depth = if depth == Depth::Children { Depth::Itself } else { depth };
        for leaf in &leaves {
            self.visit_in(pass, folder.as_fd(), leaf, &name.join(leaf).into(), depth);
        }
    }

    fn refresh_node(
        &mut self,
        pass: &mut Pass,
        folder: BorrowedFd,
        leaf: &OsStr,
        name: &Name,
        mut stamp: Stamp,
    ) {
        let inode = stamp.inode;
        if !pass.is_first && !pass.seen.insert(inode) {
            return;
        }
        self.watcher.watch_file(name, inode, stamp.links > 1);
        let is_unchanged = |stamp| self.nodes.get(&inode).is_some_and(|node| node.stamp == stamp);
        if let Some(pin) = self.held.get_mut(&inode)
            && pin.as_ref().is_none_or(|pin| !is_unchanged(stamp) && !pin.is_intact())
        {
            *pin = self.scratch.pin(name, inode).ok();
            stamp = stamp_in(folder, leaf).ok().filter(|new| new.inode == inode).unwrap_or(stamp);
        }
        if is_unchanged(stamp) && (pass.is_first || self.nodes[&inode].is_settled) {
            return;
        }
        let (content, is_settled) = if pass.is_first {
            (Content::new(Err(Gap::NotYetCopied)), self.file_system.has_moved_on(stamp.changed))
        } else {
            // Our own opening of many files would overflow the queue.
            if pass.seen.len().is_multiple_of(256) {
                self.watcher.drain();
            }
            self.has_read = true;
            let file = open_in(folder, leaf, OFlags::RDONLY).ok();
            let is_settled = file.as_ref().is_some_and(|file| self.settle(file, stamp));
            (self.read(pass, file, name, stamp), is_settled)
        };
        let Stamp { mode, owner, size, modified, .. } = stamp;
        let version = Arc::new(Version { inode, mode, owner, size, modified, content });
        let names = self.nodes.remove(&inode).map_or_else(Vec::new, |old| old.names);
        if !names.is_empty() {
            pass.suspects.push(inode);
        }
        self.nodes.insert(inode, Node { names, stamp, version, is_settled, is_written: false });
    }

    /// Tries to ensure that the next write to `file` will change its stamp.
    fn settle(&self, file: &File, stamp: Stamp) -> bool {
        let is_large = stamp.size > SMALL && stamp.size <= self.store.budget;
        if is_large {
            self.file_system.let_move_on(stamp.changed);
        }
        // A mapped page that is already dirty takes writes without a trace, until it is flushed.
        self.file_system.has_moved_on(stamp.changed)
            && (!self.held.contains_key(&stamp.inode)
                || is_large && self.file_system.stamps_mapped_writes() && file.sync_data().is_ok())
    }

    /// Returns a `Content` that is already known if the bytes are the same.
    fn read(&mut self, pass: &mut Pass, file: Option<File>, name: &Name, stamp: Stamp) -> Content {
        let node = self.nodes.get(&stamp.inode);
        let expected =
            pass.attribution.as_ref().and_then(|attribution| attribution.paths.get(name)?.clone());
        let candidates = [
            expected,
            node.map(|node| node.version.content.clone()),
            self.timeline.get(name).file().map(|file| file.content.clone()),
        ];
        let base = candidates.iter().flatten().find_map(|known| known.chunks().ok());
        // With no copy to compare, size and time are all there is to go by.
        let presumed = node
            .filter(|node| (node.stamp.size, node.stamp.modified) == (stamp.size, stamp.modified))
            .filter(|node| !node.is_written)
            .map(|node| node.version.content.clone());
        if let Some(content) = &presumed
            && content.gap() == Some(Gap::NoRoom)
        {
            return content.clone();
        }
        let has_room = |needed| {
            self.store.used() + needed <= self.store.budget
                || (pass.eviction.get_or_insert_with(|| Eviction::new(self, pass.tick)))
                    .make_room(self, needed)
        };
        let chunks = file.ok_or(Gap::Unreadable).and_then(|file| {
            self.store.capture(&file, stamp.size, base.as_deref().unwrap_or_default(), has_room)
        });
        if let Ok(chunks) = &chunks
            && let Some(same) = candidates.iter().flatten().find(|known| known.is_made_of(chunks))
        {
            return same.clone();
        }
        let gap = chunks.as_ref().err().copied();
        if gap == Some(Gap::DiskFull) && self.store.is_disk_full() {
            self.awaiting_space.insert(stamp.inode);
        }
        if let Some(same) =
            presumed.filter(|old| old.gap().is_some() || gap == Some(Gap::Unreadable))
        {
            same.fill(chunks);
            return same;
        }
        if let Some(gap) = gap.filter(|_| pass.author != Author::Outside) {
            self.gaps.insert(name.to_path_buf(), gap);
        }
        Content::new(chunks)
    }

    fn update(&mut self, pass: &mut Pass, name: &Name, state: State) {
        let old = self.timeline.get(name);
        if *old == state {
            return;
        }
        if old.is_folder() && !state.is_folder() {
            for inner in self.timeline.beneath(name).cloned().collect::<Vec<_>>() {
                self.replace(pass, &inner, State::Absent);
            }
        }
        self.replace(pass, name, state);
    }

    fn replace(&mut self, pass: &mut Pass, name: &Name, state: State) {
        let (inode, is_folder) = (state.file().map(|file| file.inode), state.is_folder());
        let before = self.timeline.set(name, state);
        if before.is_folder() && !is_folder {
            self.watcher.forget_folder(name);
        }
        let old_inode = before.file().map(|file| file.inode);
        if old_inode != inode {
            if let Some(node) = old_inode.and_then(|inode| self.nodes.get_mut(&inode)) {
                node.names.retain(|other| other != name);
                pass.unlinked.push(node.stamp.inode);
                pass.suspects.push(node.stamp.inode);
            }
            if let Some(node) = inode.and_then(|inode| self.nodes.get_mut(&inode)) {
                node.names.push(name.clone());
            }
        }
        if !pass.is_first {
            let changed = inode.map(|inode| self.nodes[&inode].stamp.changed);
            let (tick, author) = pass.blame(name, changed);
            self.timeline.record(name, before, tick, author);
            pass.has_changes = true;
        }
    }
}
