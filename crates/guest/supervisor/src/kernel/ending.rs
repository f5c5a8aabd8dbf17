//! The ways in which a command can end, and their wording.

use std::time::Duration;

use rustix::process::WaitStatus;

use super::{Done, Kernel};
use takeback_wire::{Cause, Failure, Limits, Raised, size};

pub(crate) enum Ending {
    Done {
        done: Box<Done>,
        timed_out: bool,
    },
    /// Not run, because the last snapshot is stale.
    Stirred,
    Died,
    /// Interrupted, and would not stop.
    Hung {
        timed_out: bool,
    },
    Cancelled,
}

impl Kernel {
    /// `subject` is such as "the cell". `cell` is its number and code, to quote the line from.
    pub(crate) fn explain(
        &self,
        ending: &Ending,
        limits: &Limits,
        timeout: Option<Duration>,
        subject: &str,
        cell: Option<(u32, &str)>,
    ) -> Option<Failure> {
        let seconds = timeout.unwrap_or_default().as_secs_f64();
        let failure = |cause, summary, error| Some(Failure { cause, summary, error });
        match ending {
            Ending::Stirred => None,
            Ending::Done { done, timed_out: true } => {
                let summary = format!("Timed out: {subject} was interrupted after {seconds} s.");
                let error = done.error.clone().unwrap_or_else(|| Raised {
                    name: "TimeoutError".into(),
                    message: summary.clone(),
                    ..Raised::default()
                });
                failure(Cause::Timeout, Some(summary), error)
            }
            Ending::Done { done, .. } if done.exited => failure(
                Cause::Exit,
                Some(format!("Exited: {subject} raised SystemExit.")),
                done.error.clone()?,
            ),
            Ending::Done { done, .. } => failure(Cause::Exception, None, done.error.clone()?),
            Ending::Died => Some(self.last_words(self.death(limits, subject), cell)),
            Ending::Hung { timed_out } => {
                let what = match timed_out {
                    true => format!(
                        "Timed out: after {seconds} s {subject} would not stop, and was ended"
                    ),
                    false => format!("Interrupted: {subject} would not stop, and was ended"),
                };
                let name = if *timed_out { "TimeoutError" } else { "KeyboardInterrupt" };
                Some(self.last_words(
                    Death { cause: Cause::Hang, name: name.into(), what, advice: "" },
                    cell,
                ))
            }
            Ending::Cancelled => {
                let error = Raised { name: "Cancelled".into(), ..Raised::default() };
                failure(Cause::Cancelled, Some(format!("Cancelled: {subject} was stopped.")), error)
            }
        }
    }

    pub(crate) fn describe_death(&self, limits: &Limits, subject: &str) -> Failure {
        self.last_words(self.death(limits, subject), None)
    }

    /// The `ident` of the thread that crashed, which is the same in every clone.
    pub(crate) fn crashed_thread(&self) -> Option<u64> {
        let dump = self.dump();
        let (_, rest) = dump.split_once("Fatal Python error")?.1.split_once("Current thread 0x")?;
        u64::from_str_radix(rest.split(' ').next()?, 16).ok()
    }

    /// What `faulthandler` wrote.
    fn dump(&self) -> String {
        String::from_utf8_lossy(&self.ends.last_words.borrow()).into_owned()
    }

    fn death(&self, limits: &Limits, subject: &str) -> Death {
        let status = self.process.status();
        let (cause, name, what, advice) = match (
            self.process.verdict.get(),
            status.and_then(WaitStatus::terminating_signal),
        ) {
            (Some(Cause::OutOfMemory), _) => (
                Cause::OutOfMemory,
                "MemoryError".to_owned(),
                format!(
                    "Out of memory: {subject} passed the sandbox's limit of {}, and was ended",
                    size(limits.memory_bytes)
                ),
                " Work on less at a time, or free memory: named snapshots and branches count too. The operator sets the limit with --memory.",
            ),
            (Some(cause), _) => (
                cause,
                "TooManyProcesses".to_owned(),
                format!(
                    "Too many processes: {subject} passed the sandbox's limit of {}, and was ended",
                    limits.processes
                ),
                "",
            ),
            (None, Some(signal)) => {
                let advice =
                    if signal == 9 { " The system may have run out of memory." } else { "" };
                (
                    Cause::Crash,
                    signal_name(signal),
                    format!("Crashed: {subject} was ended by {}", signal_name(signal)),
                    advice,
                )
            }
            (None, None) => {
                let code = status.and_then(WaitStatus::exit_status).unwrap_or_default();
                (
                    Cause::Exit,
                    "Exit".to_owned(),
                    format!("Exited: {subject} ended the process with status {code}"),
                    "",
                )
            }
        };
        Death { cause, name, what, advice }
    }

    fn last_words(&self, death: Death, cell: Option<(u32, &str)>) -> Failure {
        let frames = stack(&self.dump());
        let place = frames.iter().find_map(|frame| Some((frame.cell?, frame.line)));
        let (at, excerpt) = match (place, cell) {
            (Some((number, line)), Some((running, code))) if number == running => {
                (format!(" at line {line}"), excerpt(code, line))
            }
            (Some((number, line)), _) => {
                (format!(" at line {line} of cell {number}"), String::new())
            }
            (None, _) => Default::default(),
        };
        let lines = frames.iter().take(20).rev().map(|frame| format!("\n  {}", frame.text));
        let traceback = match frames.len() {
            0 | 1 => String::new(),
            _ => format!("Traceback (most recent call last):{}", lines.collect::<String>()),
        };
        let message = format!("{}{at}.", death.what);
        Failure {
            cause: death.cause,
            summary: Some(format!("{message}{}", death.advice)),
            error: Raised {
                name: death.name,
                message,
                line: place.map(|(_, line)| line),
                excerpt,
                traceback,
            },
        }
    }
}

struct Death {
    cause: Cause,
    name: String,
    /// A sentence that a place can be added to.
    what: String,
    advice: &'static str,
}

struct Frame {
    cell: Option<u32>,
    line: u32,
    text: String,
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
    let place = cell.map_or(format!("File \"{file}\""), |cell| format!("Cell In[{cell}]"));
    let function = if function == "<module>" { String::new() } else { format!(", in {function}") };
    Some(Frame {
        cell,
        line: number.parse().ok()?,
        text: format!("{place}, line {number}{function}"),
    })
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

fn signal_name(signal: i32) -> String {
    const NAMES: [&str; 15] = [
        "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
        "PIPE", "ALRM", "TERM",
    ];
    NAMES.get((signal - 1) as usize).map_or(format!("signal {signal}"), |name| format!("SIG{name}"))
}
