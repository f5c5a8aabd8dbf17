//! A job's events, which any number of readers follow, each at its own pace.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;

use serde::Serialize;
use takeback_wire::{Event, Refusal, Sender, encode};
use tokio::sync::Notify;

/// How much is kept of the events that some reader has had.
const MAX_READ_BYTES: usize = 4 << 20;
const MAX_BYTES: usize = 128 << 20;

/// Writing never waits for a reader. The oldest events make room instead.
#[derive(Default)]
pub(crate) struct Log {
    entries: RefCell<Entries>,
    /// The latest line of progress, and how many there have been. Hours of them must not pile up.
    progress: RefCell<(Rc<Vec<u8>>, u64)>,
    grown: Notify,
}

#[derive(Default)]
struct Entries {
    /// Each is a message as it goes on the wire, and its blob.
    kept: VecDeque<Rc<[Vec<u8>; 2]>>,
    /// The cursor of the first one that is kept.
    first: u64,
    /// The cursor of the first one that no reader has had.
    unread: u64,
    bytes: usize,
    is_complete: bool,
}

#[derive(Debug, PartialEq)]
enum Next {
    Entry(Rc<[Vec<u8>; 2]>),
    Skip(u64),
    Wait,
    End,
}

impl Log {
    pub(crate) fn push(&self, event: &Event<()>) {
        match encode(event, 0) {
            Ok(message) if matches!(event, Event::Progress(_)) => {
                self.progress.replace_with(|(_, count)| (Rc::new(message), *count + 1));
                self.grown.notify_waiters();
            }
            Ok(message) => self.append([message, Vec::new()]),
            Err(error) => tracing::warn!("An output was dropped: {error}"),
        }
    }

    /// Adds the last event.
    pub(crate) fn finish(&self, result: Result<(impl Serialize, Vec<u8>), Refusal>) {
        let answer = result.and_then(|(answer, blob)| {
            let message = encode(&Event::Answer(answer), blob.len());
            Ok([message.map_err(|_| Refusal::AnswerTooLarge)?, blob])
        });
        match answer {
            Ok(entry) => self.append(entry),
            Err(refusal) => self.push(&Event::Refused(refusal)),
        }
        self.entries.borrow_mut().is_complete = true;
    }

    /// Sends the events from `cursor` on, as they come.
    pub(crate) async fn send(&self, mut cursor: u64, sender: &mut Sender) -> io::Result<()> {
        let mut progress_sent = 0;
        loop {
            let grown = self.grown.notified();
            let next = self.entries.borrow_mut().next(cursor);
            match next {
                Next::Entry(entry) => {
                    for part in entry.iter().filter(|part| !part.is_empty()) {
                        sender.write(part).await?;
                    }
                    cursor += 1;
                }
                Next::Skip(events) => {
                    sender.send(&Event::<()>::Skipped { events }, &[]).await?;
                    cursor += events;
                }
                Next::Wait => {
                    let (latest, count) = self.progress.borrow().clone();
                    if std::mem::replace(&mut progress_sent, count) != count {
                        sender.write(&latest).await?;
                    }
                    grown.await;
                }
                Next::End => return Ok(()),
            }
        }
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.entries.borrow().is_complete
    }

    /// Whether some reader has had the answer.
    pub(crate) fn is_answered(&self) -> bool {
        let entries = self.entries.borrow();
        entries.is_complete && entries.unread == entries.first + entries.kept.len() as u64
    }

    pub(crate) fn bytes(&self) -> usize {
        self.entries.borrow().bytes
    }

    fn append(&self, entry: [Vec<u8>; 2]) {
        self.entries.borrow_mut().append(entry);
        self.grown.notify_waiters();
    }
}

impl Entries {
    fn append(&mut self, entry: [Vec<u8>; 2]) {
        self.bytes += entry[0].len() + entry[1].len();
        self.kept.push_back(Rc::new(entry));
        // The answer is last, so it always stays.
        while self.kept.len() > 1
            && self.bytes > if self.first < self.unread { MAX_READ_BYTES } else { MAX_BYTES }
            && let Some(oldest) = self.kept.pop_front()
        {
            self.bytes -= oldest[0].len() + oldest[1].len();
            self.first += 1;
        }
    }

    fn next(&mut self, cursor: u64) -> Next {
        let Some(index) = cursor.checked_sub(self.first) else {
            return Next::Skip(self.first - cursor);
        };
        match self.kept.get(index as usize) {
            Some(entry) => {
                self.unread = self.unread.max(cursor + 1);
                Next::Entry(entry.clone())
            }
            None if self.is_complete => Next::End,
            None => Next::Wait,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entries(sizes: &[usize]) -> Entries {
        let mut entries = Entries::default();
        sizes.iter().for_each(|size| entries.append([vec![0; *size], Vec::new()]));
        entries
    }

    #[test]
    fn reading_destroys_nothing() {
        let mut entries = entries(&[1, 2]);
        let first = entries.next(0);
        assert!(matches!(entries.next(1), Next::Entry(_)));
        assert_eq!((entries.next(0), entries.next(2)), (first, Next::Wait));
    }

    #[test]
    fn what_has_been_read_makes_room_long_before_what_has_not() {
        let mut entries = entries(&[MAX_READ_BYTES, MAX_READ_BYTES]);
        assert!(matches!(entries.next(0), Next::Entry(_)));
        entries.append([vec![0], Vec::new()]);
        assert_eq!(entries.next(0), Next::Skip(1));
        entries.append([vec![0; MAX_BYTES], Vec::new()]);
        assert_eq!(entries.next(0), Next::Skip(3));
    }
}
