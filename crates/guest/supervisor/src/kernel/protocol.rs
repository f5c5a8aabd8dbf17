//! What the supervisor and a kernel say to each other. `main.py` has the other side.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use takeback_wire::{FailedPreload, Frame, Loss, Note, Output, Raised};

/// Raise it with any change here. Saved sessions hold the kernels of earlier releases, so each older
/// version must go on working: see `docs/saved-format.md`.
pub(crate) const VERSION: u32 = 1;

/// With a descriptor, any but `Diff` also has the kernel freeze a snapshot on it.
#[derive(Serialize)]
#[serde(tag = "do", rename_all = "snake_case")]
pub(crate) enum Command<'a> {
    /// Gives it the toolsets' Python, in place of any that it has. There is no answer.
    Load {
        modules: &'a BTreeMap<String, String>,
    },
    /// The answer is [`Ready`].
    Start {
        preload: &'a [String],
    },
    Rehearse,
    Run {
        code: &'a str,
        rich: bool,
        silent: bool,
        store_history: bool,
    },
    /// Of a function that is marked `@command`. A fork stands in where no snapshot can be taken.
    Call {
        function: &'a str,
        arguments: &'a Value,
        in_fork: bool,
    },
    /// Of the user's variables.
    Names,
    LastError {
        evaluate: &'a str,
    },
    /// In the frames of the cell that the snapshot was taken in, if it was taken in one.
    Evaluate {
        expression: &'a str,
    },
    /// Its descriptor leads to a copy of the other state, and the newer side has the answer.
    Diff {
        is_older: bool,
        hide_from: &'a [String],
    },
    /// The snapshot is the only answer. A running cell obeys it too, on `SIGURG`.
    Freeze,
}

/// A clone's first message.
#[derive(Serialize)]
pub(super) struct Greeting<'a> {
    pub seed: Option<u64>,
    pub list_names: bool,
    /// Where the main thread was, if it brought the last process down.
    pub stack: &'a [Frame],
    /// Whether the last process went down with no cell running.
    pub is_background: bool,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(super) enum Message {
    /// A module of `--preload` is about to be imported.
    Importing {
        module: String,
    },
    Ready(Ready),
    Woke(Woke),
    Output {
        output: Output,
    },
    /// An interrupt came before the command began, and may have been meant for the one before.
    MissedInterrupt,
    Done(Done),
}

#[derive(Debug, Deserialize)]
pub(crate) struct Ready {
    pub python: String,
    pub failed_preloads: Vec<FailedPreload>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Woke {
    pub version: u32,
    pub losses: Vec<Loss>,
    pub names: Vec<String>,
    /// Whether it stopped a thread that had just been named as a suspect.
    pub is_explained: bool,
    /// As in [`Done`].
    pub writes: Option<u64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Done {
    pub cells: u32,
    pub value: Value,
    pub error: Option<Raised>,
    pub exited: bool,
    pub notes: Vec<Note>,
    /// If Python has other threads or tasks, how many writes it has made, this message included.
    pub writes: Option<u64>,
    #[serde(skip)]
    pub blob: Vec<u8>,
}
