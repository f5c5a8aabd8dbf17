//! The order in which a session's calls run: as they came, one at a time.
//!
//! While a cell runs on after its reply, other cells keep their places and the rest pass them.

use std::collections::VecDeque;

use tokio::sync::watch;

#[derive(Clone, Default)]
pub(crate) struct Queue(watch::Sender<State>);

/// A place in the queue. Dropping it gives the place up, or ends the turn.
pub struct Turn {
    queue: Queue,
    place: Place,
}

/// Keeps other cells waiting until it is dropped.
pub struct RunningOn(Queue);

#[derive(Default)]
struct State {
    places: VecDeque<Place>,
    /// The one whose turn it is.
    current: Option<Place>,
    last_number: u64,
    runs_on: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Place {
    number: u64,
    is_cell: bool,
}

impl Queue {
    pub(crate) fn join(&self, is_cell: bool) -> Turn {
        let mut place = Place { number: 0, is_cell };
        self.change(|state| {
            state.last_number += 1;
            place.number = state.last_number;
            state.places.push_back(place);
        });
        Turn { queue: self.clone(), place }
    }

    /// For whoever has the turn.
    pub(crate) fn run_on(&self) -> RunningOn {
        self.change(|state| state.runs_on = true);
        RunningOn(self.clone())
    }

    pub(crate) fn runs_on(&self) -> bool {
        self.0.borrow().runs_on
    }

    pub(crate) fn is_busy(&self) -> bool {
        let state = self.0.borrow();
        state.runs_on || !state.places.is_empty()
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        self.0.send_modify(|state| {
            change(state);
            let may_run = |place: &Place| !(place.is_cell && state.runs_on);
            state.current = state.current.or_else(|| state.places.iter().copied().find(may_run));
        });
    }
}

impl Turn {
    pub async fn come(&self) {
        let mut changes = self.queue.0.subscribe();
        let _ = changes.wait_for(|state| state.current == Some(self.place)).await;
    }

    /// Has a cell wait again, at its place, if another has turned out to be running on.
    pub fn give_way(&self) -> bool {
        let must = self.place.is_cell && self.queue.runs_on();
        if must {
            self.queue.change(|state| state.leave(self.place));
        }
        must
    }
}

impl State {
    fn leave(&mut self, place: Place) {
        self.current = self.current.filter(|current| *current != place);
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.queue.change(|state| {
            state.places.retain(|place| *place != self.place);
            state.leave(self.place);
        });
    }
}

impl Drop for RunningOn {
    fn drop(&mut self) {
        self.0.change(|state| state.runs_on = false);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn has_come(turn: &Turn) -> bool {
        turn.come().now_or_never().is_some()
    }

    #[test]
    fn cells_keep_their_order_while_other_calls_pass_them() {
        let queue = Queue::default();
        let [first, second, third, look] = [true, true, true, false].map(|cell| queue.join(cell));
        assert!(has_come(&first) && !has_come(&look));
        let running = queue.run_on();
        drop(first);
        assert!(has_come(&look) && !has_come(&second));
        drop(look);
        assert!(queue.is_busy() && !has_come(&second));
        drop(running);
        let later = queue.join(false);
        assert!(has_come(&second));
        drop(second);
        assert!(has_come(&third) && !has_come(&later));
    }
}
