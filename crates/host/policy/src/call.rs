//! A call, and the refusal of one.

use std::fmt;

use serde_json::{Map, Value};

pub type Arguments = Map<String, Value>;

#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// The bearer token's name, or one fixed name for a server's only client.
    pub grant: &'a str,
    pub session: &'a str,
    /// The session whose counters the call uses. For a branch, that is the session it came from.
    pub root_session: &'a str,
    pub tool: &'a str,
    /// With omitted arguments filled in, where their defaults are known.
    pub arguments: &'a Arguments,
    /// Further calls that this one amounts to, and whose rules it must pass too. It is still
    /// charged once to each counter, approved once and logged once.
    pub also: &'a [(String, Arguments)],
    /// Why the call would fail, if that is known. It is then refused where a person would be asked.
    pub fault: Option<&'a str>,
    /// It only sees through what an admitted call began, so it faces only the rules that name it.
    pub is_follow_up: bool,
}

/// A person's decision, when it comes with the call instead of through the store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    pub id: String,
    pub approved: bool,
}

/// A refusal. It prints as the text that the agent gets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Denial {
    /// The rule's name, or its place in the file.
    pub rule: String,
    pub message: String,
    /// For a limit, the seconds until the same call would fit.
    pub wait: Option<u64>,
}

impl<'a> Call<'a> {
    /// The grant of a server's only client.
    pub const LOCAL_GRANT: &'static str = "local";

    /// A call by a server's only client, in its default session. The names are the same after a
    /// restart, which therefore refunds nothing.
    pub fn local(tool: &'a str, arguments: &'a Arguments) -> Self {
        Self {
            grant: Self::LOCAL_GRANT,
            session: "default",
            root_session: "default",
            tool,
            arguments,
            also: &[],
            fault: None,
            is_follow_up: false,
        }
    }
}

impl Denial {
    pub fn new(rule: impl Into<String>, message: impl Into<String>) -> Self {
        Self { rule: rule.into(), message: message.into(), wait: None }
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = self.message.trim_end();
        write!(formatter, "Policy denied: {message}")?;
        let Some(seconds) = self.wait else { return Ok(()) };
        let stop = if message.ends_with(['.', '!', '?']) { "" } else { "." };
        write!(formatter, "{stop} Try again in {}.", count(seconds, "second"))
    }
}

impl std::error::Error for Denial {}

pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
