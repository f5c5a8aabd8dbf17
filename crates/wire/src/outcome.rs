//! What the supervisor answers.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Debug, Serialize, Deserialize)]
pub enum Event<T> {
    /// The request's turn has come, and this is the number that a cell will get.
    Running {
        number: u32,
    },
    /// The latest line of output.
    Progress(String),
    Output(Output),
    Answer(T),
    Refused(Refusal),
}

/// A request that was not carried out, and so changed nothing.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    UnknownBranch,
    UnknownSnapshot,
    FileNotFound,
    NotAFile,
    OutsideWorkspace,
    Limit,
    Other,
}

impl Refusal {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    pub fn other(message: impl fmt::Display) -> Self {
        Self::new(Reason::Other, message.to_string())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Started {
    pub python_version: String,
    /// Why there are no snapshots, if there are none.
    pub snapshots_off: Option<String>,
    pub failed_preloads: Vec<String>,
}

/// One output of a cell, as Jupyter has them. An error is in the [`Outcome`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Output {
    Stream { stderr: bool, text: String },
    Result { data: Bundle, metadata: Bundle, execution_count: Option<u32> },
    Display { data: Bundle, metadata: Bundle, display_id: Option<String> },
    Update { data: Bundle, metadata: Bundle, display_id: Option<String> },
    Clear { wait: bool },
}

/// Keyed by MIME type. Binary data is in base64.
pub type Bundle = Map<String, Value>;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// What was printed or shown, as a terminal would leave it, cut to the limit.
    pub text: String,
    pub images: Vec<Image>,
    /// What a called function returned.
    pub value: Value,
    pub failure: Option<Failure>,
    /// Set if the cell was taken back.
    pub restored: Option<Restored>,
    /// What the caller should know that this cell did not cause, a sentence each.
    pub notes: Vec<String>,
    /// The id of the state that the branch is now in.
    pub state: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Image {
    pub mime_type: String,
    pub base64: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub cause: Cause,
    /// For all but an exception, a sentence on what happened.
    pub summary: Option<String>,
    pub error: Raised,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Exception,
    /// Interrupted at its timeout, and stopped.
    Timeout,
    /// Would not stop when interrupted, and was ended.
    Hang,
    Crash,
    Exit,
    OutOfMemory,
    TooManyProcesses,
    Cancelled,
}

/// An exception, or a crash described as one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Raised {
    #[serde(rename = "type")]
    pub name: String,
    pub message: String,
    /// In the deepest frame that belongs to a cell.
    pub line: Option<u32>,
    pub excerpt: String,
    pub traceback: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Restored {
    pub state: u64,
    /// Such as `after cell 11`. None if no snapshot was left and Python started afresh.
    pub label: Option<String>,
    /// Whether the state asked for would not wake, so that this is an older one.
    pub fell_back: bool,
    /// A clause each.
    pub not_restored: Vec<String>,
    pub removed_variables: Vec<String>,
    /// What became of the files, a sentence each.
    pub files: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Saved {
    pub label: String,
    pub replaced: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Forked {
    pub branch: u32,
    pub not_restored: Vec<String>,
}

/// Each map goes from a variable's name to a line about it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Difference {
    pub added: BTreeMap<String, String>,
    pub removed: BTreeMap<String, String>,
    pub changed: BTreeMap<String, String>,
    pub unchanged: usize,
    /// Replies give these beside the variables, not among them.
    #[serde(default, skip_serializing)]
    pub files: FileChanges,
}

/// A folder's name ends with a slash.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FileChanges {
    pub added: Vec<String>,
    pub removed: Vec<String>,
    pub changed: Vec<String>,
    /// How many more there are than the lists hold.
    pub more: usize,
    /// Why there is no history to tell, if there is none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unknown: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct History {
    pub state: u64,
    pub label: String,
    pub is_clean_start: bool,
    /// How many cells have had a number.
    pub cells: u32,
    pub undo_steps: usize,
    pub snapshots: Vec<String>,
    /// The id of the state under each key.
    pub marks: BTreeMap<String, u64>,
    pub memory_bytes: Option<u64>,
    pub memory_limit_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileInfo {
    pub size: u64,
    pub modified_nanoseconds: i64,
    pub inode: u64,
}

impl Outcome {
    /// For a call in a throw-away copy.
    pub fn into_value(self) -> Result<Value, Refusal> {
        match self.failure {
            Some(failure) => Err(Refusal::other(format!(
                "{failure}\nThis ran in a copy, so the session is unchanged."
            ))),
            None => Ok(self.value),
        }
    }

    /// The output, then what went wrong, then what the state is now.
    pub fn report(&self) -> String {
        let failure = self.failure.as_ref().map(Failure::to_string);
        let restored = self.restored.as_ref().map(Restored::to_string);
        let parts = [Some(self.text.clone()), failure, restored];
        parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
    }
}

impl Saved {
    pub fn report(&self, name: &str) -> String {
        let replaced = if self.replaced { ", in place of the earlier one" } else { "" };
        format!(
            "Snapshot '{name}' saved. It holds the state as of {}{replaced}.",
            self.label.trim_start_matches("after ")
        )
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

impl fmt::Display for Restored {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &self.label {
            None => write!(
                out,
                "There was no snapshot to go back to, so Python was started again and all variables are lost."
            )?,
            Some(label) if self.fell_back => write!(
                out,
                "The right snapshot would not wake. State restored to {label}, which is older."
            )?,
            Some(label) => write!(out, "State restored to {label}.")?,
        }
        if !self.removed_variables.is_empty() {
            write!(out, " Variables removed: {}.", list(&self.removed_variables, ", "))?;
        }
        if !self.not_restored.is_empty() {
            write!(out, " Not restored: {}.", list(&self.not_restored, "; "))?;
        }
        self.files.iter().try_for_each(|sentence| write!(out, "\n{sentence}"))
    }
}

/// Joins items, and counts those past the first twenty.
pub fn list(items: &[impl AsRef<str>], separator: &str) -> String {
    const MAX_ITEMS: usize = 20;
    let shown: Vec<&str> = items.iter().take(MAX_ITEMS).map(AsRef::as_ref).collect();
    match items.len() {
        0 => "none".to_owned(),
        1..=MAX_ITEMS => shown.join(separator),
        all => format!("{}{separator}and {} more", shown.join(separator), all - MAX_ITEMS),
    }
}

/// A size as `--memory` takes it, such as `512M` or `1.5G`.
pub fn size(bytes: u64) -> String {
    let (amount, unit) = match bytes {
        ..0x10_0000 => (bytes as f64 / 1024.0, 'K'),
        0x10_0000..0x4000_0000 => (bytes as f64 / f64::from(1 << 20), 'M'),
        _ => (bytes as f64 / f64::from(1 << 30), 'G'),
    };
    format!("{}{unit}", (amount * 10.0).round() / 10.0)
}
