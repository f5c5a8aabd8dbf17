//! Sentences that wait on the host for the next reply that can carry them.

use std::sync::{Arc, Mutex};

use takeback_shared::lock;

const MAX_NOTES_OF_A_BRANCH: usize = 10;
const MAX_NOTES: usize = 200;
const MAX_NOTE_BYTES: usize = 32 << 10;

#[derive(Clone, Default)]
pub(crate) struct Notes(Arc<Mutex<Vec<Addressed>>>);

/// A note, and the branch that it is for.
type Addressed = (Option<u32>, String);

impl Notes {
    /// Without a branch, it is for whichever asks first.
    pub(crate) fn add(&self, branch: Option<u32>, text: &str) {
        let mut notes = lock(&self.0);
        let note = (branch, text[..text.floor_char_boundary(MAX_NOTE_BYTES)].to_owned());
        let waiting = notes.iter().filter(|(other, _)| *other == branch).count();
        if waiting < MAX_NOTES_OF_A_BRANCH && !notes.contains(&note) {
            // A closed branch never asks for its own.
            if notes.len() == MAX_NOTES {
                notes.remove(0);
            }
            notes.push(note);
        }
    }

    pub(crate) fn take(&self, branch: u32) -> Vec<String> {
        let mut notes = lock(&self.0);
        let ours = notes.extract_if(.., |(other, _)| other.is_none_or(|other| other == branch));
        ours.map(|(_, text)| text).collect()
    }
}
