//! One session: its live kernel, and the states that it can go back to.

mod execute;
mod files;
mod history;
mod look;
mod magic;
mod restore;
mod start;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Deref;
use std::rc::Rc;

use super::files::{Author, Moment};
use super::frozen::{Frozen, Pin};
use super::kernel::Kernel;
use super::output::Collector;
use super::processes::Tracked;
use super::sandbox::Host;
use takeback_wire::Raised;

pub(super) struct Branch {
    host: Rc<Host>,
    /// None if the last restore could not even start Python afresh.
    kernel: Option<Kernel>,
    /// A kernel that was killed, and may still hold ports and locks.
    dying: Option<Rc<Tracked>>,
    output: Rc<Collector>,
    author: Author,
    /// The state after the last step, which a failed cell goes back to.
    present: Pinned,
    /// The state before each step, oldest first.
    steps: VecDeque<State>,
    named: BTreeMap<String, Pinned>,
    marks: VecDeque<(String, State, std::time::Duration)>,
    last_error: Option<LastError>,
    /// For the next reply that can carry them.
    notes: Vec<String>,
}

#[derive(Clone)]
pub(super) struct State {
    id: u64,
    /// Such as `after cell 3`.
    label: String,
    cells: u32,
    /// None where snapshots are off.
    frozen: Option<Rc<Frozen>>,
    /// Given to each clone. It lets every reset share the one clean start.
    seed: Option<u64>,
    /// None for the clean start, since a reset keeps the files.
    files: Option<Moment>,
}

/// A state whose snapshot is not dropped to free memory.
pub(super) struct Pinned {
    state: State,
    _pin: Option<Pin>,
}

#[derive(Clone)]
struct LastError {
    error: Raised,
    /// The process as the error left it, frames and all.
    scene: Option<Rc<Frozen>>,
}

impl Branch {
    pub(super) fn next_cell_number(&self) -> u32 {
        self.present.cells + 1
    }

    fn new(host: Rc<Host>, present: State) -> Self {
        host.branches.set(host.branches.get() + 1);
        Self {
            kernel: None,
            dying: None,
            output: new_collector(&host),
            author: host.files.author(host.new_state_id()),
            present: present.pinned(),
            steps: VecDeque::new(),
            named: BTreeMap::new(),
            marks: VecDeque::new(),
            last_error: None,
            notes: Vec::new(),
            host,
        }
    }

    /// Returns the step that no longer fits.
    fn record_step(&mut self, before: State) -> Option<State> {
        self.steps.retain(State::may_wake);
        self.steps.push_back(before);
        let is_full = self.steps.len() > self.host.settings.limits.undo_steps;
        self.steps.pop_front_if(|_| is_full)
    }
}

impl Drop for Branch {
    fn drop(&mut self) {
        self.host.branches.set(self.host.branches.get() - 1);
    }
}

impl State {
    fn may_wake(&self) -> bool {
        self.frozen.as_ref().is_some_and(|frozen| frozen.may_wake())
    }

    fn pinned(self) -> Pinned {
        Pinned { _pin: self.frozen.as_ref().map(Frozen::pin), state: self }
    }
}

impl Deref for Pinned {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

fn new_collector(host: &Host) -> Rc<Collector> {
    Collector::new(host.workspace.clone(), host.settings.limits.output_characters)
}
