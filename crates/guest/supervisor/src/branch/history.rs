//! Named snapshots, marks and branches.

use std::time::Duration;

use takeback_snapshot::protocol::Wake;

use super::{Branch, State};
use crate::kernel::{Greeting, Kernel};
use crate::memory::{self, Role};
use takeback_wire::{History, Point, Reason, Refusal, Saved, list, size};

const MAX_NAMED: usize = 64;
const MAX_MARKS: usize = 64;
const MAX_NAME_LENGTH: usize = 100;

impl Branch {
    pub(crate) async fn save(&mut self, name: String) -> Result<Saved, Refusal> {
        if name.trim().is_empty()
            || name.chars().count() > MAX_NAME_LENGTH
            || name.contains(char::is_control)
        {
            return Err(Refusal::other(format!(
                "A snapshot's name must be 1 to {MAX_NAME_LENGTH} characters, on one line."
            )));
        }
        let replaced = self.named.contains_key(&name);
        if !replaced && self.named.len() >= MAX_NAMED {
            let known = self.known_names();
            let message = format!(
                "A session may have {MAX_NAMED} named snapshots. Free one with delete_snapshot: {known}."
            );
            return Err(Refusal::new(Reason::Limit, message));
        }
        let state = self.state_at(&Point::Present).await?;
        if !replaced {
            self.require_room_for_another_name().await?;
        }
        let label = state.label.clone();
        self.named.insert(name, state.pinned());
        Ok(Saved { label, replaced })
    }

    pub(crate) fn delete(&mut self, name: &str) -> Result<(), Refusal> {
        self.named.remove(name).map(drop).ok_or_else(|| self.unknown_name(name))
    }

    pub(crate) fn mark(&mut self, key: String, cost: Duration) -> u64 {
        self.marks.retain(|(other, state, _)| *other != key && state.may_wake());
        self.marks.push_back((key, self.present.clone(), cost));
        if self.marks.len() > MAX_MARKS {
            let cheapest = (0..MAX_MARKS / 2).min_by_key(|&index| self.marks[index].2);
            self.marks.remove(cheapest.unwrap_or(0));
        }
        self.present.id
    }

    /// Returns the new branch, and what it could not take along.
    pub(crate) async fn fork(&mut self, point: &Point) -> Result<(Self, Vec<String>), Refusal> {
        let state = self.state_at(point).await?;
        let frozen = state.frozen.clone().ok_or_else(|| gone(&state, "it was not taken"))?;
        if let Some(path) =
            &frozen.ready().await.map_err(|reason| gone(&state, reason))?.write_locked
        {
            return Err(Refusal::other(format!(
                "Cannot branch while {path} is locked for writing: both sessions would write to it. Close it or commit, then branch."
            )));
        }
        let greeting = Greeting::new(Wake::Branch, state.seed);
        let mut child = Self::new(self.host.clone(), state);
        let woken = Kernel::wake(&self.host, &frozen, greeting, child.output.clone()).await;
        let (kernel, woke) =
            woken.map_err(|error| Refusal::other(format!("The branch did not start: {error}.")))?;
        child.kernel = Some(kernel);
        child.named = self
            .named
            .iter()
            .map(|(name, state)| (name.clone(), State::clone(state).pinned()))
            .collect();
        Ok((child, woke.notes))
    }

    pub(crate) async fn history(&mut self, measure_memory: bool) -> History {
        let memory_bytes = match measure_memory {
            true => Some(memory::total(&self.host.watchdog.measure().await)),
            false => None,
        };
        let marks = self.marks.iter().filter(|(_, state, _)| state.may_wake());
        History {
            state: self.present.id,
            label: self.present.label.clone(),
            is_clean_start: self.present.label == super::start::CLEAN_START,
            cells: self.present.cells,
            undo_steps: self.steps.iter().filter(|state| state.may_wake()).count(),
            snapshots: self.named.keys().cloned().collect(),
            marks: marks.map(|(key, state, _)| (key.clone(), state.id)).collect(),
            memory_bytes,
            memory_limit_bytes: self.host.settings.limits.memory_bytes,
        }
    }

    /// A state whose snapshot is there to be woken.
    pub(super) async fn state_at(&mut self, point: &Point) -> Result<State, Refusal> {
        self.require_snapshots()?;
        let state = match point {
            Point::Present => {
                self.refresh().await?;
                self.present_with_files().await
            }
            Point::Named(name) => {
                State::clone(self.named.get(name).ok_or_else(|| self.unknown_name(name))?)
            }
            Point::Mark(key) => {
                let marked = self
                    .marks
                    .iter()
                    .find(|(other, ..)| other == key)
                    .map(|(_, state, _)| state.clone());
                marked.ok_or_else(|| {
                    Refusal::new(Reason::UnknownSnapshot, "That state is no longer kept.")
                })?
            }
            Point::CleanStart => {
                let clean = self.host.clean_start.borrow().as_deref().cloned();
                let clean = clean.ok_or_else(|| Refusal::other("Python is not running."))?;
                let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
                State { id: self.host.new_state_id(), seed: Some(high ^ low), ..clean }
            }
        };
        let frozen = state.frozen.as_ref().ok_or_else(|| gone(&state, "it could not be taken"))?;
        frozen.ready().await.map_err(|reason| gone(&state, reason))?;
        Ok(state)
    }

    pub(super) fn require_snapshots(&self) -> Result<(), Refusal> {
        match self.host.snapshots_off.get() {
            Some(reason) => Err(Refusal::other(format!(
                "Snapshots are off: {reason}. `takeback doctor` says more."
            ))),
            None => Ok(()),
        }
    }

    /// A snapshot is free when it is taken, and costs memory as the live state moves away from it.
    async fn require_room_for_another_name(&self) -> Result<(), Refusal> {
        let limit = self.host.settings.limits.memory_bytes;
        let room = limit / 4 * 3;
        if self.named.is_empty() || self.host.watchdog.bound() <= room {
            return Ok(());
        }
        let holders = self.host.watchdog.measure().await;
        let automatic = holders.iter().filter(|holder| holder.role == Role::Automatic);
        let needed = memory::total(&holders)
            .saturating_sub(automatic.map(|holder| holder.usage.private).sum());
        if needed <= room {
            return Ok(());
        }
        let share = |state: &State| {
            let pid = state.frozen.as_ref().and_then(|frozen| frozen.pid());
            holders
                .iter()
                .find(|holder| Some(holder.pid) == pid)
                .map_or(0, |holder| holder.usage.proportional)
        };
        let mut named: Vec<_> =
            self.named.iter().map(|(name, state)| (share(state), name)).collect();
        named.sort_by(|one, other| other.cmp(one));
        let named: Vec<_> = named
            .into_iter()
            .map(|(bytes, name)| format!("'{name}' (about {})", size(bytes)))
            .collect();
        let message = format!(
            "There is no room for another named snapshot: {} of {} is in use. Free one with delete_snapshot: {}.",
            size(needed),
            size(limit),
            list(&named, ", "),
        );
        Err(Refusal::new(Reason::Limit, message))
    }

    fn known_names(&self) -> String {
        list(&self.named.keys().map(|name| format!("'{name}'")).collect::<Vec<_>>(), ", ")
    }

    fn unknown_name(&self, name: &str) -> Refusal {
        let message =
            format!("No snapshot named '{name:.200}'. Known snapshots: {}.", self.known_names());
        Refusal::new(Reason::UnknownSnapshot, message)
    }
}

fn gone(state: &State, reason: &str) -> Refusal {
    Refusal::other(format!(
        "There is no snapshot of the state {}: {reason}. Nothing was changed.",
        state.label
    ))
}
