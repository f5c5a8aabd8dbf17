//! The history of one folder, as its callers see it.

use std::collections::HashSet;
use std::mem;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread::{self, JoinHandle};

use takeback_shared::lock;
use takeback_wire::{Gap, Obstacle, Unavailable};

use crate::baseline::{self, Job};
use crate::options::Options;
use crate::plan::{Plan, difference};
use crate::point::{Point, Registry};
use crate::report::{Coverage, Difference, Restored, SpaceNeeded};
use crate::root::Root;
use crate::state::{Name, State, Version};
use crate::timeline::{Author, Delta, Tick, Timeline};
use crate::tracker::{Attribution, MAX_PATHS, Tracker};
use crate::{Branch, journal, restore};

/// The history of one folder. Calls may block while files are copied, unless [`Self::is_quiet`].
#[derive(Clone)]
pub struct History(Arc<Shared>);

impl History {
    /// Reverses any restore that was interrupted, then scans `folder` on a thread of its own.
    /// With a budget of zero it does only the former.
    pub fn start(folder: &Path, options: Options) -> Self {
        let history = Self(Arc::new(Shared {
            inner: Mutex::new(Inner {
                tracker: Err(Unavailable::StillScanning),
                running: Vec::new(),
                exempt: HashSet::new(),
                unreported: Coverage::default(),
            }),
            first_copy: Mutex::default(),
            registry: Arc::default(),
        }));
        let started = Root::new(folder).map_err(Unavailable::from).and_then(|root| {
            history.lock().unreported.recovered = journal::recover(&root, &options.set_aside);
            if options.budget == 0 {
                return Err(Unavailable::Disabled);
            }
            let shared = Arc::downgrade(&history.0);
            let thread = thread::Builder::new().name("file-history".into());
            Ok(thread.spawn(move || scan_and_copy(&shared, root, options))?)
        });
        match started {
            Ok(thread) => *lock(&history.0.first_copy) = Some(thread),
            Err(cause) => history.lock().tracker = Err(cause),
        }
        history
    }

    /// Whether the files that were there at the start have been copied, as far as they will be.
    pub fn has_first_copy(&self) -> bool {
        let thread = self.0.first_copy.try_lock();
        thread.is_ok_and(|thread| thread.as_ref().is_none_or(JoinHandle::is_finished))
    }

    /// A file that changed before this could not be taken back.
    pub fn wait_for_first_copy(&self) {
        // The lock is held throughout, so that other callers wait too.
        let mut thread = lock(&self.0.first_copy);
        let _ = thread.take().map(JoinHandle::join);
    }

    /// Whether `begin` or `end` would return within microseconds if called now.
    pub fn is_quiet(&self) -> bool {
        let is_quiet =
            |mut inner: MutexGuard<Inner>| inner.tracker.as_mut().map_or(true, Tracker::is_quiet);
        self.has_first_copy() && self.0.inner.try_lock().is_ok_and(is_quiet)
    }

    /// From now until `end`, changes are the work of `branch`. Returns the moment before them.
    pub fn begin(&self, branch: Branch) -> Point {
        self.wait_for_first_copy();
        let mut inner = self.lock();
        inner.sync(&self.0.registry, None);
        if !inner.running.contains(&branch) {
            inner.running.push(branch);
        }
        inner.point(&self.0.registry)
    }

    /// Returns the moment after the changes, and what of them could not be kept.
    pub fn end(&self, branch: Branch) -> (Point, Coverage) {
        let mut inner = self.lock();
        inner.look(&self.0.registry, None);
        inner.running.retain(|&other| other != branch);
        inner.ignore_own_opens();
        let mut coverage = mem::take(&mut inner.unreported);
        if let Ok(tracker) = &mut inner.tracker {
            coverage.gaps = tracker.gaps.drain().collect();
            coverage.gaps.sort();
            if tracker.store.is_disk_full() {
                coverage.off = Some(Unavailable::DiskFull);
            }
        }
        (inner.point(&self.0.registry), coverage)
    }

    /// The present moment.
    pub fn point(&self) -> Point {
        let mut inner = self.lock();
        inner.sync(&self.0.registry, None);
        inner.point(&self.0.registry)
    }

    /// Runs `write`, which writes `path` for someone outside, though a cell may be running.
    pub fn write_from_outside<T>(&self, path: &Path, write: impl FnOnce() -> T) -> T {
        let mut inner = self.lock();
        inner.sync(&self.0.registry, None);
        let outcome = write();
        let paths = [(path.into(), None)].into();
        inner.sync(&self.0.registry, Some(Attribution { author: Author::Outside, paths }));
        outcome
    }

    /// From now on `path` is a notebook that a person may save at any time. It is restored only if
    /// it is missing or empty. Otherwise what a cell displaced is set aside.
    pub fn exempt(&self, path: &Path) {
        self.lock().exempt.insert(path.components().collect());
    }

    /// What `branch` would find different if it went back to `point` and left the files alone.
    pub fn since(&self, branch: Branch, point: &Point) -> Result<Vec<Difference>, Unavailable> {
        let mut inner = self.lock();
        inner.sync(&self.0.registry, None);
        let deltas = inner.deltas(branch, point)?;
        Ok(deltas.iter().filter_map(|at| difference(&at.name, &at.then, &at.now)).collect())
    }

    /// Whether `branch` has changed anything that a restore to `point` would take back or name.
    pub fn has_changes(&self, branch: Branch, point: &Point) -> bool {
        let mut inner = self.lock();
        inner.sync(&self.0.registry, None);
        let counts = |delta: &Delta| {
            (delta.own_since.is_some() || point.end().is_some())
                && difference(&delta.name, &delta.then, &delta.now).is_some()
        };
        inner.deltas(branch, point).is_ok_and(|deltas| deltas.iter().any(counts))
            || !inner.changed_notebooks(branch, point).is_empty()
    }

    /// What it takes to get from one point to another, in either order.
    pub fn between(&self, from: &Point, to: &Point) -> Result<Vec<Difference>, Unavailable> {
        let inner = self.lock();
        let timeline = &inner.tracker()?.timeline;
        let (from, to) = (from.0.tick, to.0.tick);
        let names = timeline.changed_after(from.min(to)).into_iter();
        Ok(names
            .filter(|&name| !inner.exempt.contains(&**name))
            .filter_map(|name| difference(name, timeline.at(name, from), timeline.at(name, to)))
            .collect())
    }

    /// What [`Self::restore`] would take, if no file were locked.
    pub fn space_needed(&self, branch: Branch, point: &Point) -> Result<SpaceNeeded, Unavailable> {
        let mut inner = self.lock();
        inner.sync(&self.0.registry, None);
        let (tracker, plan) = inner.plan(branch, point, |_, _| false)?;
        Ok(restore::space_needed(tracker, &plan.moves, &point.0.pins))
    }

    /// Takes back what `branch` has written since `point`. Its processes should have ended.
    pub fn restore(&self, branch: Branch, point: &Point) -> Result<Restored, Unavailable> {
        let mut inner = self.lock();
        inner.sync(&self.0.registry, None);
        let (_, Plan { moves, mut left_alone }) = inner.plan(branch, point, restore::is_locked)?;
        let mut earlier = Vec::new();
        if point.end().is_some() {
            // No other restore may reach these versions.
            let stuck = left_alone.iter().filter(|(_, obstacle)| *obstacle != Obstacle::Locked);
            let stuck: HashSet<&Path> = stuck.map(|(path, _)| path.as_path()).collect();
            for Delta { name, then, .. } in inner.deltas(branch, point)? {
                if stuck.contains(&*name) && !inner.exempt.contains(&*name) {
                    earlier.extend(then.file().map(|version| (name, version.clone())));
                }
            }
        }
        for (name, versions) in inner.changed_notebooks(branch, point) {
            let is_moved = moves.contains_key(&name);
            if !is_moved && left_alone.iter().all(|(path, _)| **path != *name) {
                left_alone.push((name.to_path_buf(), Obstacle::Notebook));
                let gap = versions.iter().find_map(|version| version.content.gap());
                left_alone.extend(gap.map(|gap| (name.to_path_buf(), Obstacle::NotCovered(gap))));
            }
            let versions = versions.into_iter().skip(usize::from(is_moved));
            earlier.extend(versions.map(|version| (name.clone(), version)));
        }
        earlier.retain(|(_, version)| version.content.gap().is_none());
        let tracker = inner.tracker.as_mut().map_err(|cause| cause.clone())?;
        let earlier = restore::set_aside_versions(tracker, &earlier)?;
        let mut restored = Restored { left_alone, earlier, ..Restored::default() };
        for Delta { name, now, then, foreign, .. } in moves.values() {
            if let Some(difference) = difference(name, then, now) {
                restored.partly.extend(foreign.map(|_| difference.path.clone()));
                restored.taken_back.push(difference);
            }
        }
        let outcome = restore::apply(tracker, &moves, &point.0.pins);
        let ours = rustix::process::geteuid().as_raw();
        for Delta { name, then, .. } in moves.values() {
            if then.file().is_some_and(|file| file.owner != ours)
                && tracker.root.stamp(name).is_ok_and(|stamp| stamp.owner == ours)
            {
                restored.new_owner.push(name.to_path_buf());
            }
        }
        let expected = |delta: Delta| delta.then.file().map(|file| file.content.clone());
        let paths = moves.into_iter().map(|(name, delta)| (name, expected(delta))).collect();
        inner.sync(&self.0.registry, Some(Attribution { author: Author::Branch(branch), paths }));
        restored.set_aside = outcome?;
        Ok(restored)
    }

    /// Frees the store, and removes what the history keeps under `.takeback/work/`.
    pub fn close(&self) {
        self.lock().tracker = Err(Unavailable::Closed);
    }

    /// Bytes of the budget that are in use.
    pub fn disk_used(&self) -> u64 {
        self.lock().tracker.as_ref().map_or(0, |tracker| tracker.store.used())
    }

    /// Runs `work` on an up-to-date tracker. None if there is no history.
    pub(crate) fn with_tracker<T>(&self, work: impl FnOnce(&mut Tracker) -> T) -> Option<T> {
        let mut inner = self.lock();
        inner.sync(&self.0.registry, None);
        inner.tracker.as_mut().ok().map(work)
    }

    pub(crate) fn point_at(&self, tick: Tick) -> Point {
        Point::new(&self.0.registry, tick, Vec::new())
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        lock(&self.0.inner)
    }
}

struct Shared {
    inner: Mutex<Inner>,
    first_copy: Mutex<Option<JoinHandle<Option<()>>>>,
    registry: Arc<Mutex<Registry>>,
}

struct Inner {
    tracker: Result<Tracker, Unavailable>,
    running: Vec<Branch>,
    exempt: HashSet<PathBuf>,
    unreported: Coverage,
}

impl Inner {
    fn sync(&mut self, registry: &Mutex<Registry>, attribution: Option<Attribution>) {
        self.look(registry, attribution);
        self.ignore_own_opens();
    }

    fn look(&mut self, registry: &Mutex<Registry>, attribution: Option<Attribution>) {
        let Ok(tracker) = &mut self.tracker else { return };
        let mut registry = lock(registry);
        for released in mem::take(&mut registry.released) {
            tracker.timeline.prune(released, &registry.live);
        }
        drop(registry);
        let author = match self.running[..] {
            [] => Author::Outside,
            [branch] => Author::Branch(branch),
            _ => Author::Overlap,
        };
        tracker.sync(author, attribution);
        if tracker.timeline.len() > MAX_PATHS {
            let cause = Unavailable::TooManyPaths { limit: MAX_PATHS };
            self.tracker = Err(cause.clone());
            self.unreported.off = Some(cause);
        }
    }

    /// The tracker's own reading would otherwise send the next look through `/proc`.
    fn ignore_own_opens(&mut self) {
        if let Ok(tracker) = &mut self.tracker
            && mem::take(&mut tracker.has_read)
            && self.running.is_empty()
        {
            tracker.watcher.drain();
            tracker.watcher.events.opened = false;
        }
    }

    fn point(&self, registry: &Arc<Mutex<Registry>>) -> Point {
        match &self.tracker {
            Ok(tracker) => Point::new(registry, tracker.tick, tracker.pins()),
            Err(_) => Point::new(registry, 0, Vec::new()),
        }
    }

    fn tracker(&self) -> Result<&Tracker, Unavailable> {
        self.tracker.as_ref().map_err(Clone::clone)
    }

    fn plan(
        &mut self,
        branch: Branch,
        point: &Point,
        is_locked: fn(&Root, &Path) -> bool,
    ) -> Result<(&mut Tracker, Plan), Unavailable> {
        self.tracker.as_mut().map_err(|cause| cause.clone())?.check_blind_spots();
        let deltas = self.deltas(branch, point)?;
        let tracker = self.tracker.as_mut().map_err(|cause| cause.clone())?;
        let still_exists = |version: &Version| {
            let node = tracker.nodes.get(&version.inode);
            node.is_some_and(|node| node.version.content == version.content)
        };
        let is_locked = |path: &Path| is_locked(&tracker.root, path);
        let plan = Plan::new(&tracker.timeline, deltas, still_exists, is_locked);
        Ok((tracker, plan))
    }

    fn deltas(&self, branch: Branch, point: &Point) -> Result<Vec<Delta>, Unavailable> {
        let timeline = &self.tracker()?.timeline;
        let mut deltas = match point.end() {
            Some(until) => timeline.deltas_until(point.0.tick, until, branch),
            None => timeline.deltas(point.0.tick, branch),
        };
        deltas.retain_mut(|delta| {
            if !self.exempt.contains(&*delta.name) {
                return true;
            }
            // Nobody's writing is lost if a blank notebook gets its last version back.
            let versions = lost_versions(timeline, &delta.name, branch, point);
            let Some(last) = versions.into_iter().next().filter(|_| delta.now.is_blank()) else {
                return false;
            };
            delta.then = State::File(last);
            delta.foreign = delta.foreign.filter(|_| delta.own_since.is_none());
            true
        });
        Ok(deltas)
    }

    /// The notebooks that a cell of `branch` may have made, overwritten or removed since `point`,
    /// each with its lost versions.
    fn changed_notebooks(&self, branch: Branch, point: &Point) -> Vec<(Name, Vec<Arc<Version>>)> {
        let Ok(Tracker { timeline, .. }) = self.tracker() else { return Vec::new() };
        let (tick, until) = (point.0.tick, point.end().unwrap_or(Tick::MAX));
        let changed = |name: &Name| {
            let versions = lost_versions(timeline, name, branch, point);
            let is_made = *timeline.at(name, tick) == State::Absent
                && !timeline.get(name).is_blank()
                && !timeline.displaced(name, tick, until, branch).is_empty();
            (is_made || !versions.is_empty()).then(|| (name.clone(), versions))
        };
        let names = timeline.changed_after(tick).into_iter();
        names.filter(|&name| self.exempt.contains(&**name)).filter_map(changed).collect()
    }
}

/// The versions of a notebook that cells have displaced since `point`, the latest first.
fn lost_versions(
    timeline: &Timeline,
    name: &Name,
    branch: Branch,
    point: &Point,
) -> Vec<Arc<Version>> {
    let mut states =
        timeline.displaced(name, point.0.tick, point.end().unwrap_or(Tick::MAX), branch);
    states.retain(|state| !state.is_blank() && !state.looks_like(timeline.get(name)));
    states.dedup_by(|one, other| one.looks_like(other));
    states.into_iter().filter_map(State::file).cloned().collect()
}

/// Holds the lock only between batches, and stops if the history is dropped.
fn scan_and_copy(shared: &Weak<Shared>, root: Root, options: Options) -> Option<()> {
    let tracker = Tracker::scan(Arc::new(root), options);
    let (root, store) = (tracker.root.clone(), tracker.store.clone());
    let order = baseline::order(&tracker);
    match &mut lock(&shared.upgrade()?.inner).tracker {
        Err(Unavailable::Closed) => return None,
        scanning => *scanning = Ok(tracker),
    }
    for batch in order.chunks(128) {
        let jobs: Vec<Job> = {
            let shared = shared.upgrade()?;
            let mut inner = lock(&shared.inner);
            let Ok(tracker) = &mut inner.tracker else { break };
            tracker.watcher.drain();
            batch.iter().filter_map(|&inode| Job::new(tracker, inode)).collect()
        };
        for job in jobs {
            if job.run(&root, &store) == Some(Gap::DiskFull)
                && store.is_disk_full()
                && let Ok(tracker) = &mut lock(&shared.upgrade()?.inner).tracker
            {
                tracker.awaiting_space.insert(job.stamp.inode);
            }
        }
    }
    Some(())
}
