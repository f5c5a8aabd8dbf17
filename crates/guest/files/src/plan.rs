//! Decides what a restore takes back and what it leaves alone. No I/O.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use takeback_wire::{Change, Gap, Obstacle};

use crate::report::Difference;
use crate::rules::{database_of, is_cache};
use crate::state::{Name, State, Version};
use crate::timeline::{Author, Delta, Timeline};

pub(crate) struct Plan {
    /// The paths to put back. A folder comes before what it holds.
    pub(crate) moves: BTreeMap<Name, Delta>,
    pub(crate) left_alone: Vec<(PathBuf, Obstacle)>,
}

impl Plan {
    /// `still_exists` says whether a version that has no copy is on disk under some name.
    pub(crate) fn new(
        timeline: &Timeline,
        deltas: Vec<Delta>,
        still_exists: impl Fn(&Version) -> bool,
        is_locked: impl Fn(&Path) -> bool,
    ) -> Self {
        let mut plan = Self { moves: BTreeMap::new(), left_alone: Vec::new() };
        let mut databases: HashMap<&Path, Vec<(&Delta, Option<Obstacle>)>> = HashMap::new();
        for delta in &deltas {
            let obstacle = own_obstacle(delta, &still_exists);
            databases.entry(database_of(&delta.name)).or_default().push((delta, obstacle));
        }
        for (database, members) in databases {
            let shared = shared_obstacle(&members).or_else(|| {
                let is_rewritten = members.iter().any(|(delta, _)| delta.now != delta.then);
                (is_rewritten && is_locked(database)).then_some(Obstacle::Locked)
            });
            for (delta, obstacle) in members {
                match obstacle.or(shared) {
                    Some(obstacle) => plan.leave(delta, obstacle),
                    None if delta.now == delta.then => {}
                    None => drop(plan.moves.insert(delta.name.clone(), delta.clone())),
                }
            }
        }
        plan.keep_the_tree_whole(timeline);
        plan.left_alone.sort();
        plan
    }

    fn leave(&mut self, delta: &Delta, obstacle: Obstacle) {
        if difference(&delta.name, &delta.then, &delta.now).is_some() {
            self.left_alone.push((delta.name.to_path_buf(), obstacle));
        }
    }

    /// A folder stays if anything in it does, and nothing comes back without its folder.
    fn keep_the_tree_whole(&mut self, timeline: &Timeline) {
        let names: Vec<Name> = self.moves.keys().cloned().collect();
        for name in names.iter().rev() {
            let delta = &self.moves[name];
            if delta.now.is_folder()
                && !delta.then.is_folder()
                && timeline.beneath(name).any(|inner| !self.moves.contains_key(inner))
            {
                self.withdraw(name);
            }
        }
        for name in &names {
            let Some(parent) = name.parent().filter(|parent| *parent != Path::new("")) else {
                continue;
            };
            let outcome = self.moves.get(parent).map_or(timeline.get(parent), |delta| &delta.then);
            if !outcome.is_folder()
                && self.moves.get(name).is_some_and(|delta| delta.then != State::Absent)
            {
                self.withdraw(name);
            }
        }
    }

    fn withdraw(&mut self, name: &Name) {
        if let Some(delta) = self.moves.remove(name) {
            self.leave(&delta, Obstacle::InTheWay);
        }
    }
}

/// How `name` differs, if that is worth telling.
pub(crate) fn difference(name: &Path, then: &State, now: &State) -> Option<Difference> {
    let change = match (then, now) {
        _ if is_cache(name) || then.looks_like(now) => return None,
        (State::Absent, State::Untracked) => return None,
        (State::Absent, _) => Change::Created,
        (_, State::Absent) => Change::Deleted,
        _ => Change::Changed,
    };
    let is_folder = if change == Change::Deleted { then.is_folder() } else { now.is_folder() };
    Some(Difference { path: name.to_owned(), change, is_folder })
}

fn own_obstacle(delta: &Delta, still_exists: impl Fn(&Version) -> bool) -> Option<Obstacle> {
    if let (None, Some((_, author))) = (delta.own_since, delta.foreign) {
        return Some(match author {
            Author::Outside => Obstacle::ChangedOutside,
            Author::Branch(_) => Obstacle::ChangedByBranch,
            Author::LaterStep => Obstacle::ChangedLater,
            Author::Overlap => Obstacle::ChangedDuringOverlap,
        });
    }
    match (&delta.then, &delta.now) {
        (State::Untracked, _) => Some(Obstacle::NotCovered(Gap::Untracked)),
        (_, State::Untracked) => Some(Obstacle::InTheWay),
        (State::File(version), _) if !still_exists(version) => {
            version.content.gap().map(Obstacle::NotCovered)
        }
        _ => None,
    }
}

/// A database and its journals from different moments are a corrupt database.
fn shared_obstacle(members: &[(&Delta, Option<Obstacle>)]) -> Option<Obstacle> {
    let last_foreign = members.iter().filter_map(|(delta, _)| Some(delta.foreign?.0)).max();
    let is_torn = members.iter().any(|(delta, obstacle)| {
        let is_early = delta.own_since.is_some() && delta.own_since < last_foreign;
        is_early || obstacle.is_some() && delta.now != delta.then
    });
    is_torn.then_some(Obstacle::PartOfDatabase)
}
