//! How a cell or a call failed.

use std::fmt;
use std::time::Duration;

use takeback_wire::{self as wire, Death, Frame, Limit, Raised, size};

const MAX_FRAMES: usize = 20;

#[derive(Clone, Debug)]
pub struct Failure {
    pub cause: Cause,
    /// For all but an exception, a sentence on what happened.
    pub summary: Option<String>,
    /// The exception, or a crash described as one.
    pub error: Raised,
    /// The timeout that was reached, which may not be the one that the cell began with.
    pub timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Exception,
    /// Interrupted at its timeout, and stopped.
    Timeout,
    /// Interrupted by `interrupt_cell`, and stopped.
    Interrupted,
    /// Would not stop when interrupted, and was ended.
    Hang,
    Crash,
    Exit,
    Limit,
    Cancelled,
}

impl Failure {
    /// `cell` is the number that the code ran under, if it was a cell.
    pub(crate) fn new(failure: wire::Failure, cell: Option<u32>) -> Self {
        Self::of(if cell.is_some() { "the cell" } else { "the call" }, failure, cell)
    }

    pub(crate) fn of(subject: &str, failure: wire::Failure, cell: Option<u32>) -> Self {
        let named = |name: &str| Raised { name: name.to_owned(), ..Raised::default() };
        let timeout = match &failure {
            wire::Failure::TimedOut { after, .. } => Some(*after),
            wire::Failure::Died { death: Death::Hung { timeout }, .. } => *timeout,
            _ => None,
        };
        let (cause, summary, error) = match failure {
            wire::Failure::Raised(error) if error.traceback.is_empty() => {
                let Raised { name, message, .. } = &error;
                let summary = format!("Failed: {name}: {message:.200} (its traceback is above).");
                (Cause::Exception, summary, error)
            }
            wire::Failure::Raised(error) => {
                return Self { cause: Cause::Exception, summary: None, error, timeout };
            }
            wire::Failure::Exited(error) => {
                (Cause::Exit, format!("Exited: {subject} raised SystemExit."), error)
            }
            wire::Failure::TimedOut { after, raised } => {
                let seconds = after.as_secs_f64();
                let summary = format!("Timed out: {subject} was interrupted after {seconds} s.");
                let error = Raised { message: summary.clone(), ..named("TimeoutError") };
                (Cause::Timeout, summary, raised.unwrap_or(error))
            }
            wire::Failure::Interrupted { after, raised } => {
                let after = after.as_secs_f64();
                let summary = format!(
                    "Stopped: {subject} was interrupted by interrupt_cell after {after:.1} s."
                );
                let error = Raised { message: summary.clone(), ..named("KeyboardInterrupt") };
                (Cause::Interrupted, summary, raised.unwrap_or(error))
            }
            wire::Failure::Cancelled => {
                (Cause::Cancelled, format!("Cancelled: {subject} was stopped."), named("Cancelled"))
            }
            wire::Failure::Died { death, stack } => {
                let (cause, name, what, advice) = death_of(subject, death);
                let frame = stack.iter().find(|frame| frame.cell.is_some());
                let message = match frame {
                    Some(Frame { cell: Some(other), line, .. }) if Some(*other) != cell => {
                        format!("{what} at line {line} of cell {other}.")
                    }
                    Some(Frame { line, .. }) => format!("{what} at line {line}."),
                    None => format!("{what}."),
                };
                let summary = format!("{message}{advice}");
                let (line, excerpt) =
                    frame.map(|frame| (frame.line, frame.excerpt.clone())).unzip();
                let (excerpt, traceback) = (excerpt.unwrap_or_default(), traceback(&stack));
                (cause, summary, Raised { name, message, line, excerpt, traceback })
            }
        };
        Self { cause, summary: Some(summary), error, timeout }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (self.error.traceback.as_str(), &self.summary) {
            (traceback, None) => write!(out, "{traceback}"),
            ("", Some(summary)) => write!(out, "{summary}"),
            (traceback, Some(summary)) => write!(out, "{traceback}\n{summary}"),
        }
    }
}

/// The cause, the name of an exception for it, a sentence that a place can be added to, and advice.
fn death_of(subject: &str, death: Death) -> (Cause, String, String, &'static str) {
    let passed = |what: &str, limit: String| {
        format!("{what}: {subject} passed the sandbox's limit of {limit}, and was ended")
    };
    match death {
        Death::Hung { timeout: Some(after) } => {
            let seconds = after.as_secs_f64();
            let what =
                format!("Timed out: after {seconds} s {subject} would not stop, and was ended");
            (Cause::Hang, "TimeoutError".into(), what, "")
        }
        Death::Hung { timeout: None } => {
            let what = format!("Interrupted: {subject} would not stop, and was ended");
            (Cause::Hang, "KeyboardInterrupt".into(), what, "")
        }
        Death::Signal(signal) => {
            let name = signal_name(signal);
            let what = format!("Crashed: {subject} was ended by {name}");
            let advice = if signal == 9 { " The system may have run out of memory." } else { "" };
            (Cause::Crash, name, what, advice)
        }
        Death::Exit(status) => {
            let what = format!("Exited: {subject} ended the process with status {status}");
            (Cause::Exit, "Exit".into(), what, "")
        }
        Death::Limit(Limit::Memory { bytes }) => (
            Cause::Limit,
            "MemoryError".into(),
            passed("Out of memory", size(bytes)),
            " Work on less at a time, or free memory: named snapshots and branches count too. The operator sets the limit with --memory.",
        ),
        Death::Limit(Limit::Processes { count }) => (
            Cause::Limit,
            "TooManyProcesses".into(),
            passed("Too many processes", format!("{count} processes and threads")),
            " The operator sets the limit with --max-processes.",
        ),
        Death::Limit(Limit::DiskReserve { bytes }) => (
            Cause::Limit,
            "DiskFull".into(),
            format!(
                "Disk nearly full: {subject} kept writing with under {} free, and was ended",
                size(bytes)
            ),
            " What it wrote is still there: delete what you do not need. The operator sets the space to keep free with --disk-reserve.",
        ),
    }
}

/// Empty for a single frame, whose line the summary gives.
fn traceback(stack: &[Frame]) -> String {
    if stack.len() < 2 {
        return String::new();
    }
    let lines =
        stack.iter().take(MAX_FRAMES).rev().map(|Frame { file, cell, line, function, .. }| {
            let place = cell.map_or(format!("File \"{file}\""), |cell| format!("Cell In[{cell}]"));
            match function.as_str() {
                "<module>" => format!("\n  {place}, line {line}"),
                _ => format!("\n  {place}, line {line}, in {function}"),
            }
        });
    format!("Traceback (most recent call last):{}", lines.collect::<String>())
}

/// By Linux's numbers, whatever the host is.
pub(super) fn signal_name(signal: i32) -> String {
    const NAMES: [&str; 15] = [
        "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
        "PIPE", "ALRM", "TERM",
    ];
    let name = NAMES.get(signal.wrapping_sub(1) as usize);
    name.map_or(format!("signal {signal}"), |name| format!("SIG{name}"))
}
