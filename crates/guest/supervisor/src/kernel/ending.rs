//! The ways in which a command can end.

use std::time::Duration;

use rustix::process::WaitStatus;
use takeback_wire::{Death, Failure, Frame};

use super::{Done, Kernel};

const MAX_FRAMES: usize = 100;

pub(crate) enum Ending {
    /// With a `timeout`, it was interrupted on reaching that.
    Done {
        done: Box<Done>,
        timeout: Option<Duration>,
    },
    Died,
    /// Interrupted, and would not stop.
    Hung {
        timeout: Option<Duration>,
    },
    /// With its answer, if it stopped in time.
    Cancelled(Option<Box<Done>>),
}

impl Ending {
    pub(crate) fn into_done(self) -> Option<Done> {
        match self {
            Self::Done { done, .. } | Self::Cancelled(Some(done)) => Some(*done),
            _ => None,
        }
    }
}

impl Kernel {
    /// `cell` is the running cell's number and code, to quote the line from.
    pub(crate) fn failure(&self, ending: &Ending, cell: Option<(u32, &str)>) -> Option<Failure> {
        Some(match ending {
            Ending::Done { done, timeout: Some(after) } => {
                Failure::TimedOut { after: *after, raised: done.error.clone() }
            }
            Ending::Done { done, .. } if done.exited => Failure::Exited(done.error.clone()?),
            Ending::Done { done, .. } => Failure::Raised(done.error.clone()?),
            Ending::Died => self.died(self.death(), cell),
            Ending::Hung { timeout } => self.died(Death::Hung { timeout: *timeout }, cell),
            Ending::Cancelled(_) => Failure::Cancelled,
        })
    }

    /// From what `faulthandler` wrote.
    pub(super) fn stack(&self) -> Vec<Frame> {
        let mut stack = stack(&String::from_utf8_lossy(&self.ends.last_words.borrow()));
        stack.truncate(MAX_FRAMES);
        stack
    }

    pub(super) fn death(&self) -> Death {
        let status = self.process.status();
        match (self.process.verdict.get(), status.and_then(WaitStatus::terminating_signal)) {
            (Some(limit), _) => Death::Limit(limit),
            (None, Some(signal)) => Death::Signal(signal),
            (None, None) => Death::Exit(status.and_then(WaitStatus::exit_status).unwrap_or(0)),
        }
    }

    pub(super) fn died(&self, death: Death, cell: Option<(u32, &str)>) -> Failure {
        let mut stack = self.stack();
        if let Some(frame) = stack.iter_mut().find(|frame| frame.cell.is_some())
            && let Some((_, code)) = cell.filter(|(number, _)| frame.cell == Some(*number))
        {
            frame.excerpt = excerpt(code, frame.line);
        }
        Failure::Died { death, stack }
    }
}

/// The user's frames in a dump by `faulthandler`, innermost first: those of the thread that
/// crashed if any is in a cell, or else those of a thread that has such a frame.
fn stack(dump: &str) -> Vec<Frame> {
    let mut threads: Vec<&str> = dump.split("\n\n").collect();
    threads.sort_by_key(|thread| !thread.contains("Current thread"));
    let thread =
        threads.iter().find(|thread| thread.contains("<ipython-cell-")).or(threads.first());
    thread.into_iter().flat_map(|thread| thread.lines()).filter_map(frame).collect()
}

fn frame(line: &str) -> Option<Frame> {
    let (file, rest) = line.strip_prefix("  File \"")?.split_once("\", line ")?;
    let (number, function) = rest.split_once(" in ")?;
    if file == "<string>"
        || file.starts_with("<takeback_kernel/")
        || file.contains("/IPython/core/")
    {
        return None;
    }
    let cell = file
        .strip_prefix("<ipython-cell-")
        .and_then(|rest| rest.split(['-', '>']).next()?.parse().ok());
    let (file, function) = (file.to_owned(), function.to_owned());
    Some(Frame { file, cell, line: number.parse().ok()?, function, excerpt: String::new() })
}

/// As `excerpt` in the kernel's `errors.py`, for when there is no kernel left to ask.
fn excerpt(code: &str, line: u32) -> String {
    let lines = (1u32..).zip(code.lines().skip_while(|text| text.trim().is_empty()));
    let near = lines.filter(|(number, _)| number.abs_diff(line) <= 2);
    let marked = near.map(|(number, text)| {
        format!("{number:3}{} {text:.500}", if number == line { '→' } else { ' ' })
    });
    marked.collect::<Vec<_>>().join("\n")
}
