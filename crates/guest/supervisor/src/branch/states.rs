//! The states that a branch can go back to, and what it has yet to tell. None of it is locked
//! while a cell runs.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};
use std::time::Duration;

use takeback_wire::saved::Unfinished;
use takeback_wire::{Failure, History, Note, Point, Refusal, Saved};
use tokio::sync::Notify;

use crate::context::Context;
use crate::frozen::{Frozen, Pin};
use crate::job::Job;
use crate::kernel::BusyKernel;
use crate::memory;
use crate::state::{Pinned, State};
use crate::stored::Stored;

const MAX_NAMED: usize = 64;
const MAX_MARKS: usize = 64;
const MAX_NAME_LENGTH: usize = 100;
const MAX_NOTES: usize = 50;

pub(crate) struct States {
    pub(super) context: Rc<Context>,
    /// The state after the last step, which a failed cell goes back to.
    pub(super) present: RefCell<Pinned>,
    pub(super) named: RefCell<BTreeMap<String, Rc<Named>>>,
    pub(super) last_error: RefCell<Option<LastFailure>>,
    /// The job whose code the live kernel is running.
    pub(super) running: RefCell<Weak<Job>>,
    /// That kernel, meanwhile.
    pub(super) busy_kernel: RefCell<Option<BusyKernel>>,
    /// The state in which the latest cancelled cell stopped, and the name that reaches it. It is
    /// not pinned, since nobody asked for it.
    pub(super) cancelled: RefCell<Option<(String, Rc<Named>)>>,
    pub(super) unfinished: RefCell<Option<Unfinished>>,
    pub(super) began_running: Notify,
    steps: RefCell<VecDeque<State>>,
    /// How many of those have gone to free memory, since a reply last said so.
    dropped_steps: Cell<usize>,
    marks: RefCell<VecDeque<Mark>>,
    /// For the next reply that can carry them.
    notes: RefCell<Vec<Note>>,
}

pub(crate) struct Named {
    pub state: State,
    /// Set, in place of the state's snapshot, if that came from a save.
    pub stored: Option<Rc<Stored>>,
    _pin: Option<Pin>,
}

/// What a save keeps of a branch.
pub(crate) struct Kept {
    /// Its id in the history of the files.
    pub author: u64,
    pub present: State,
    pub named: BTreeMap<String, Rc<Named>>,
    /// Which of those is the state of a cancelled cell.
    pub cancelled: Option<String>,
    pub unfinished: Option<Unfinished>,
}

#[derive(Clone)]
pub(super) struct LastFailure {
    pub failure: Failure,
    pub cell: Option<u32>,
    /// The process as the error left it, frames and all.
    pub frozen: Option<Rc<Frozen>>,
}

struct Mark {
    key: String,
    state: State,
    cost: Duration,
}

impl Named {
    pub(crate) fn pinned(state: State, stored: Option<Rc<Stored>>) -> Rc<Self> {
        Rc::new(Self { _pin: state.frozen.as_deref().map(Frozen::pin), state, stored })
    }
}

impl Kept {
    pub(crate) fn states(&self) -> impl Iterator<Item = &State> {
        self.named.values().map(|named| &named.state).chain([&self.present])
    }
}

impl States {
    pub(crate) async fn save(&self, name: &str) -> Result<Saved, Refusal> {
        if name.trim().is_empty()
            || name.chars().count() > MAX_NAME_LENGTH
            || name.contains(char::is_control)
        {
            return Err(Refusal::BadSnapshotName { longest: MAX_NAME_LENGTH });
        }
        let replaced = self.named.borrow().contains_key(name);
        if !replaced && self.named.borrow().len() >= MAX_NAMED {
            return Err(Refusal::TooManySnapshots { known: self.names() });
        }
        let state = self.at(&Point::Present).await?.pinned();
        if !replaced {
            self.require_room_for_another_name().await?;
        }
        let label = state.label;
        self.named.borrow_mut().insert(name.to_owned(), Named::pinned(state.state, None));
        Ok(Saved { label, replaced })
    }

    pub(crate) fn delete(&self, name: &str) -> Result<(), Refusal> {
        let removed = self.named.borrow_mut().remove(name);
        let cancelled = self.cancelled.borrow_mut().take_if(|(other, _)| other == name);
        if removed.is_none() && cancelled.is_none() {
            return Err(self.unknown_name(name));
        }
        Ok(())
    }

    pub(crate) fn mark(&self, key: String, cost: Duration) -> u64 {
        let mut marks = self.marks.borrow_mut();
        marks.retain(|mark| mark.key != key && mark.state.may_wake());
        marks.push_back(Mark { key, state: self.present(), cost });
        if marks.len() > MAX_MARKS {
            let cheapest = (0..MAX_MARKS / 2).min_by_key(|&index| marks[index].cost);
            marks.remove(cheapest.unwrap_or(0));
        }
        self.present.borrow().id
    }

    pub(crate) async fn history(&self, measure_memory: bool) -> History {
        let memory_bytes = match measure_memory {
            true => Some(memory::total(&self.context.watchdog.measure().await)),
            false => None,
        };
        let (present, marks) = (self.present(), self.marks.borrow());
        let marks = marks.iter().filter(|mark| mark.state.may_wake());
        History {
            state: present.id,
            label: present.label,
            cells: present.cells,
            undo_steps: self.steps().len(),
            snapshots: self.names(),
            marks: marks.map(|mark| (mark.key.clone(), mark.state.id)).collect(),
            memory_bytes,
            memory_limit_bytes: self.context.settings.limits.memory_bytes,
        }
    }

    pub(crate) fn kept(&self, author: u64) -> Kept {
        let mut named = self.named.borrow().clone();
        let cancelled = self.cancelled.borrow().clone().filter(|(name, it)| {
            !named.contains_key(name) && (it.stored.is_some() || it.state.may_wake())
        });
        named.extend(cancelled.clone());
        let (cancelled, unfinished) = (cancelled.unzip().0, self.unfinished.borrow().clone());
        Kept { author, present: self.present(), named, cancelled, unfinished }
    }

    /// Waits until the kernel is running a cell, even a cancelled one, and returns its pid.
    pub(crate) async fn kernel_busy(&self) -> i32 {
        loop {
            if let Some(pid) = self.busy_kernel.borrow().as_ref().map(BusyKernel::pid) {
                return pid;
            }
            self.began_running.notified().await;
        }
    }

    /// False for a cancelled cell, as what comes after that must see it taken back.
    pub(crate) fn is_running_a_cell(&self) -> bool {
        self.running.borrow().upgrade().is_some_and(|job| !job.cancelled.is_cancelled())
    }

    pub(crate) async fn cell_running(&self) {
        while !self.is_running_a_cell() {
            self.began_running.notified().await;
        }
    }

    pub(crate) fn note(&self, note: Note) {
        let mut notes = self.notes.borrow_mut();
        if notes.len() == MAX_NOTES {
            notes.remove(0);
        }
        notes.push(note);
    }

    /// The notes that cannot wait for a cell: whoever cancelled does not know what state this is.
    pub(crate) fn take_cancellations(&self) -> Vec<Note> {
        let mut notes = self.notes.borrow_mut();
        notes.extract_if(.., |note| matches!(note, Note::Cancelled { .. })).collect()
    }

    pub(super) fn new(context: Rc<Context>, present: State) -> Self {
        Self {
            context,
            present: present.pinned().into(),
            steps: RefCell::default(),
            dropped_steps: Cell::new(0),
            named: RefCell::default(),
            last_error: RefCell::default(),
            running: RefCell::default(),
            busy_kernel: RefCell::default(),
            cancelled: RefCell::default(),
            unfinished: RefCell::default(),
            began_running: Notify::new(),
            marks: RefCell::default(),
            notes: RefCell::default(),
        }
    }

    pub(super) fn take_notes(&self) -> Vec<Note> {
        let left = self.steps().len();
        let mut notes = self.notes.take();
        if let dropped @ 1.. = self.dropped_steps.take() {
            notes.push(Note::UndoStepsDropped { dropped, left });
        }
        notes
    }

    /// The state before each step that `undo` can take back, oldest first.
    pub(super) fn steps(&self) -> RefMut<'_, VecDeque<State>> {
        let mut steps = self.steps.borrow_mut();
        let frozen = steps.iter().filter_map(|state| state.frozen.as_ref());
        let released = frozen.filter(|frozen| frozen.is_released()).count();
        self.dropped_steps.update(|count| count + released);
        steps.retain(State::may_wake);
        steps
    }

    pub(super) fn present(&self) -> State {
        self.present.borrow().state.clone()
    }

    pub(super) fn set_present(&self, state: State) {
        self.present.replace(state.pinned());
    }

    /// With the files as they are now, which someone may have changed since the last step.
    pub(super) async fn present_with_files(&self) -> State {
        State { files: Some(self.context.files.now().await), ..self.present() }
    }

    /// Returns its name, which is none that the user has given a snapshot.
    pub(super) fn keep_cancelled(&self, state: State) -> String {
        let mut name = "cancelled".to_owned();
        while self.named.borrow().contains_key(&name) {
            name.push('+');
        }
        self.cancelled
            .replace(Some((name.clone(), Named { state, stored: None, _pin: None }.into())));
        name
    }

    /// Returns the step that no longer fits.
    pub(super) fn record_step(&self, before: State) -> Option<State> {
        let mut steps = self.steps();
        steps.push_back(before);
        let is_full = steps.len() > self.context.settings.limits.undo_steps;
        steps.pop_front_if(|_| is_full)
    }

    /// A state whose snapshot is there to be woken.
    pub(super) async fn at(&self, point: &Point) -> Result<State, Refusal> {
        self.context.require_snapshots()?;
        let state = match point {
            Point::Present if self.is_running_a_cell() => self.present(),
            Point::Present => self.present_with_files().await,
            Point::Named(name) => {
                let named = self.named.borrow().get(name).cloned();
                let cancelled = self.cancelled.borrow().clone().filter(|(other, _)| other == name);
                let named = named.or(cancelled.unzip().1).ok_or_else(|| self.unknown_name(name))?;
                let mut state = named.state.clone();
                if let Some(stored) = &named.stored {
                    state.frozen = Some(stored.frozen(&self.context).await?);
                }
                state
            }
            Point::Mark(key) => {
                let marks = self.marks.borrow();
                let mark = marks.iter().find(|mark| mark.key == *key);
                mark.ok_or(Refusal::UnknownMark)?.state.clone()
            }
            Point::CleanStart => {
                let clean = self.context.clean_start.borrow().as_deref().cloned();
                let clean = clean.ok_or(Refusal::PythonNotRunning)?;
                let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
                State { id: self.context.tree.new_id(), seed: Some(high ^ low), ..clean }
            }
        };
        let label = state.label;
        state.snapshot().await.map_err(|cause| Refusal::NoSnapshot { label, cause })?;
        Ok(state)
    }

    /// A snapshot is free when it is taken, and costs memory as the live state moves away from it.
    async fn require_room_for_another_name(&self) -> Result<(), Refusal> {
        let limit = self.context.settings.limits.memory_bytes;
        let room = limit / 4 * 3;
        if self.named.borrow().is_empty() || self.context.watchdog.bound() <= room {
            return Ok(());
        }
        let holders = self.context.watchdog.measure().await;
        let used = memory::needed(&holders);
        if used <= room {
            return Ok(());
        }
        let share = |state: &State| {
            let pid = state.frozen.as_ref().and_then(|frozen| frozen.pid());
            let holder = holders.iter().find(|holder| Some(holder.pid) == pid);
            holder.map_or(0, |holder| holder.usage.proportional)
        };
        let named = self.named.borrow();
        let mut named: Vec<_> =
            named.iter().map(|(name, named)| (share(&named.state), name.clone())).collect();
        named.sort_by(|one, other| other.cmp(one));
        Err(Refusal::NoRoomForSnapshot { used, limit, named })
    }

    fn names(&self) -> Vec<String> {
        self.named.borrow().keys().cloned().collect()
    }

    fn unknown_name(&self, name: &str) -> Refusal {
        Refusal::UnknownSnapshot { name: format!("{name:.200}"), known: self.names() }
    }
}
