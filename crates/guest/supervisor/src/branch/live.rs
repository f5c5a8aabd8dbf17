//! The part of a branch that one job has at a time. The files beside this one add its methods.

use std::rc::Rc;

use takeback_wire::{Note, Refusal};

use super::states::States;
use crate::context::Context;
use crate::files::Author;
use crate::kernel::{Blame, Kernel};
use crate::output::Collector;
use crate::processes::Tracked;
use crate::state::State;

pub(crate) struct Branch {
    pub states: Rc<States>,
    pub(super) context: Rc<Context>,
    /// None if the last restore could not even start Python afresh.
    pub(super) kernel: Option<Kernel>,
    /// A kernel that was killed, and may still hold ports and locks.
    pub(super) dying: Option<Rc<Tracked>>,
    pub(super) blame: Blame,
    pub(super) output: Rc<Collector>,
    pub(super) author: Author,
}

impl Branch {
    pub(super) fn new(context: Rc<Context>, present: State) -> Self {
        context.branches.update(|count| count + 1);
        Self {
            states: Rc::new(States::new(context.clone(), present)),
            kernel: None,
            dying: None,
            blame: Blame::default(),
            output: context.new_collector(),
            author: context.files.author(context.tree.new_id()),
            context,
        }
    }

    pub(super) fn live(&mut self) -> Result<&mut Kernel, Refusal> {
        self.kernel.as_mut().ok_or(Refusal::PythonNotRunning)
    }

    pub(super) fn present(&self) -> State {
        self.states.present()
    }

    pub(super) fn note(&self, note: Note) {
        self.states.note(note);
    }

    /// A process stuck in the kernel may never exit, and must not take the session with it.
    pub(super) async fn wait_for_dying(&mut self) -> Option<Rc<Tracked>> {
        let dying = self.dying.take()?;
        let _ =
            takeback_wire::clock::timeout(std::time::Duration::from_secs(10), dying.exit()).await;
        Some(dying)
    }
}

impl Drop for Branch {
    fn drop(&mut self) {
        self.context.branches.update(|count| count - 1);
    }
}
