//! The tree as it is now, and who changed what when. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Bound;
use std::path::Path;

use crate::Branch;
use crate::rules::database_of;
use crate::state::{Name, State};

/// Counts the looks at the tree. The state at a tick includes the changes made at that tick.
pub(crate) type Tick = u64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Author {
    Branch(Branch),
    /// Several branches were running cells, and the kernel does not say which one wrote.
    Overlap,
    Outside,
    /// The branch itself, after the steps that are being taken back. Only a [`Delta`] says this.
    LaterStep,
}

#[derive(Default)]
pub(crate) struct Timeline {
    now: BTreeMap<Name, State>,
    edits: HashMap<Name, Vec<Edit>>,
    by_tick: BTreeMap<Tick, BTreeSet<Name>>,
}

/// A path that has changed since some tick, as one branch sees it.
#[derive(Clone, Debug)]
pub(crate) struct Delta {
    pub(crate) name: Name,
    pub(crate) now: State,
    /// What stood there before the branch's latest run of changes, or else at the tick.
    pub(crate) then: State,
    /// When that run began. `None` if the last change was someone else's.
    pub(crate) own_since: Option<Tick>,
    /// The last change by someone else.
    pub(crate) foreign: Option<(Tick, Author)>,
}

impl Timeline {
    pub(crate) fn len(&self) -> usize {
        self.now.len()
    }

    pub(crate) fn get(&self, path: &Path) -> &State {
        self.now.get(path).unwrap_or(&State::Absent)
    }

    /// Everything beneath `folder`, parents first.
    pub(crate) fn beneath<'a>(&'a self, folder: &'a Path) -> impl Iterator<Item = &'a Name> {
        let after = self.now.range::<Path, _>((Bound::Excluded(folder), Bound::Unbounded));
        after.map(|(name, _)| name).take_while(move |name| name.starts_with(folder))
    }

    /// Sets the present state with no record of a change, and returns the old one.
    pub(crate) fn set(&mut self, name: &Name, state: State) -> State {
        let old = match state {
            State::Absent => self.now.remove(name),
            state => self.now.insert(name.clone(), state),
        };
        old.unwrap_or(State::Absent)
    }

    pub(crate) fn record(&mut self, name: &Name, before: State, tick: Tick, author: Author) {
        let last = self.edits.get(name).and_then(|edits| edits.last());
        let tick = last.map_or(tick, |last| last.tick.max(tick));
        self.push(name, Edit { began: tick, tick, first_author: author, author, before });
    }

    /// `edit` must be no older than the path's others.
    pub(crate) fn push(&mut self, name: &Name, edit: Edit) {
        self.by_tick.entry(edit.tick).or_default().insert(name.clone());
        self.edits.entry(name.clone()).or_default().push(edit);
    }

    pub(crate) fn forget_edits(&mut self) {
        self.edits.clear();
        self.by_tick.clear();
    }

    pub(crate) fn at(&self, path: &Path, tick: Tick) -> &State {
        let next = self.edits.get(path).and_then(|all| all.iter().find(|edit| edit.tick > tick));
        next.map_or_else(|| self.get(path), |edit| &edit.before)
    }

    pub(crate) fn changed_after(&self, tick: Tick) -> BTreeSet<&Name> {
        self.by_tick.range(tick + 1..).flat_map(|(_, names)| names).collect()
    }

    /// In path order.
    pub(crate) fn deltas(&self, tick: Tick, branch: Branch) -> Vec<Delta> {
        let delta = |name| self.delta(name, self.edits_after(name, tick), branch);
        self.changed_after(tick).into_iter().map(delta).collect()
    }

    /// The deltas of what `branch` changed between two ticks, and of the databases that this is
    /// part of. A change since `until` counts as someone else's, whoever made it.
    pub(crate) fn deltas_until(&self, tick: Tick, until: Tick, branch: Branch) -> Vec<Delta> {
        let (mut deltas, mut databases) = (Vec::new(), HashSet::new());
        let modified = |state: &State| state.file().map(|file| file.modified);
        for name in self.changed_after(tick) {
            let edits = self.edits_after(name, tick);
            let (early, late) = edits.split_at(edits.partition_point(|edit| edit.tick <= until));
            let mut delta = self.delta(name, if early.is_empty() { late } else { early }, branch);
            let left = self.at(name, until);
            if early.is_empty() {
                delta.then = left.clone();
            } else if delta.own_since.is_some() && delta.then != *left {
                databases.insert(database_of(name));
            }
            let is_as_left = left.looks_like(&delta.now) && modified(left) == modified(&delta.now);
            if let Some(last) = late.last().filter(|_| early.is_empty() || !is_as_left) {
                let is_own = last.author == Author::Branch(branch);
                let author = if is_own { Author::LaterStep } else { last.author };
                (delta.own_since, delta.foreign) = (None, Some((last.tick, author)));
            }
            deltas.push(delta);
        }
        deltas.retain(|delta| databases.contains(database_of(&delta.name)));
        deltas
    }

    /// What stood at `name` before each change between two ticks that a cell of `branch` may have
    /// made, or that left it blank. The latest comes first.
    pub(crate) fn displaced(
        &self,
        name: &Name,
        tick: Tick,
        until: Tick,
        branch: Branch,
    ) -> Vec<&State> {
        let is_cells = |author| author == Author::Branch(branch) || author == Author::Overlap;
        let is_blank = self.get(name).is_blank();
        let edits = self.edits_after(name, tick).iter().rev().enumerate();
        edits
            .filter(|(_, edit)| edit.tick <= until)
            .filter(|(age, edit)| {
                is_cells(edit.first_author) || is_cells(edit.author) || is_blank && *age == 0
            })
            .map(|(_, edit)| &edit.before)
            .collect()
    }

    pub(crate) fn edits_after(&self, name: &Name, tick: Tick) -> &[Edit] {
        let edits = &self.edits[name];
        &edits[edits.partition_point(|edit| edit.tick <= tick)..]
    }

    fn delta(&self, name: &Name, edits: &[Edit], branch: Branch) -> Delta {
        let foreign = edits.iter().rposition(|edit| edit.author != Author::Branch(branch));
        let own = edits.get(foreign.map_or(0, |index| index + 1));
        Delta {
            name: name.clone(),
            now: self.get(name).clone(),
            then: own.unwrap_or(&edits[0]).before.clone(),
            own_since: own.map(|edit| edit.began),
            foreign: foreign.map(|index| (edits[index].tick, edits[index].author)),
        }
    }

    /// The states that were replaced, oldest first, each with the tick at which it was.
    pub(crate) fn replaced(&self) -> impl Iterator<Item = (Tick, &State)> {
        self.by_tick.iter().flat_map(move |(&tick, names)| {
            let edits = names.iter().flat_map(|name| &self.edits[name]);
            edits.filter(move |edit| edit.tick == tick).map(move |edit| (tick, &edit.before))
        })
    }

    /// Forgets what was kept only for the sake of `released`, now that just `live` can be restored.
    pub(crate) fn prune<T>(&mut self, released: Tick, live: &BTreeMap<Tick, T>) {
        let next = live.range(released..).next().map_or(Tick::MAX, |(&tick, _)| tick);
        let affected = self.by_tick.range((Bound::Excluded(released), Bound::Included(next)));
        let names: BTreeSet<Name> = affected.flat_map(|(_, names)| names).cloned().collect();
        for name in names {
            let edits = self.edits.remove(&name).unwrap_or_default();
            for edit in &edits {
                if let Some(names) = self.by_tick.get_mut(&edit.tick) {
                    names.remove(&name);
                    if names.is_empty() {
                        self.by_tick.remove(&edit.tick);
                    }
                }
            }
            for edit in condense(edits, live) {
                self.push(&name, edit);
            }
        }
    }
}

/// One change, or several that were merged and ran from `began` to `tick`.
#[derive(Clone)]
pub(crate) struct Edit {
    pub(crate) began: Tick,
    pub(crate) tick: Tick,
    pub(crate) first_author: Author,
    pub(crate) author: Author,
    pub(crate) before: State,
}

/// Keeps the states at live ticks, and the one at which the path last changed hands.
pub(crate) fn condense<T>(edits: Vec<Edit>, live: &BTreeMap<Tick, T>) -> Vec<Edit> {
    let handover = edits.windows(2).rposition(|pair| pair[0].author != pair[1].author);
    let mut kept: Vec<Edit> = Vec::new();
    for (index, edit) in edits.into_iter().enumerate() {
        let since = kept.last().map_or(0, |last| last.tick);
        let is_seen = live.range(since..edit.tick).next().is_some();
        match kept.last_mut() {
            None if !is_seen => {}
            Some(last) if !is_seen && handover != Some(index - 1) => {
                (last.tick, last.author) = (edit.tick, edit.author);
            }
            _ => kept.push(edit),
        }
    }
    kept
}
