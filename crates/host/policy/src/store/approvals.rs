//! Approvals. One covers one caller's exact call, works once, and expires.

use std::fmt::Write;
use std::time::{Duration, SystemTime};

use rusqlite::{Connection, OptionalExtension, Result, Row, params};
use serde_json::Value;

use super::{Settled, Store, StoreError};
use crate::gate::microseconds;
use crate::policy::{Rule, SECOND};
use crate::{Answer, Call, Denial};

/// A call that waits for a person, or that one has decided and the agent has not yet repeated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Approval {
    pub id: String,
    pub grant: String,
    pub session: String,
    pub tool: String,
    pub rule: String,
    /// The rule's own message.
    pub reason: Option<String>,
    pub expires: SystemTime,
    pub approved: Option<bool>,
    /// JSON with sorted keys.
    pub arguments: String,
}

impl Approval {
    /// The whole call, for a person to read. Characters that could hide or reorder text on a
    /// screen are shown as escapes, and a text of several lines is set off by a bar.
    pub fn describe(&self) -> String {
        let mut text = format!("Tool: {}\n", visible(&self.tool));
        let _ =
            writeln!(text, "Caller: {}, session {}", visible(&self.grant), visible(&self.session));
        let _ = writeln!(text, "Rule: {}", self.reason.as_ref().unwrap_or(&self.rule));
        text.push_str("Arguments:");
        match serde_json::from_str(&self.arguments) {
            Ok(Value::Object(arguments)) if !arguments.is_empty() => {
                for (name, value) in arguments {
                    let _ = write!(text, "\n  {}:", visible(&name));
                    match value.as_str().filter(|value| value.contains('\n')) {
                        Some(lines) => {
                            text.extend(
                                lines.split('\n').map(|line| format!("\n    | {}", visible(line))),
                            );
                        }
                        None => text.extend([" ", &visible(&value.to_string())]),
                    }
                }
            }
            _ => text.extend([" ", &visible(&self.arguments)]),
        }
        text
    }
}

impl Store {
    /// Those that have not expired, the oldest first.
    pub fn approvals(&self, now: SystemTime) -> Result<Vec<Approval>, StoreError> {
        let mut query =
            self.connection.prepare("SELECT * FROM approvals WHERE expires > ? ORDER BY rowid")?;
        Ok(query.query_map([microseconds(now)], from_row)?.collect::<Result<_>>()?)
    }

    /// Records a person's decision. `None` if the id is unknown, used or expired.
    pub fn decide(
        &self,
        id: &str,
        approved: bool,
        now: SystemTime,
    ) -> Result<Option<Approval>, StoreError> {
        let update = "UPDATE approvals SET approved = ?1, expires = ?2 + ?3
                      WHERE id = ?4 AND expires > ?2 RETURNING *";
        let values = params![approved, microseconds(now), LIFETIME, id];
        Ok(self.connection.query_one(update, values, from_row).optional()?)
    }
}

/// Uses up the decision on this very call if there is one, and otherwise files a request.
pub(super) fn redeem(
    store: &Connection,
    rule: &Rule,
    call: &Call<'_>,
    answer: Option<&Answer>,
    now: i64,
) -> Result<Settled> {
    let mut arguments = Value::Object(call.arguments.clone());
    arguments.sort_all_objects();
    let arguments = arguments.to_string();
    let query = "SELECT * FROM approvals WHERE grant_name = ? AND session = ? AND tool = ?
                 AND expires > ? AND arguments = ?";
    let values = params![call.grant, call.session, call.tool, now, arguments];
    let Some(approval) = store.query_row(query, values, from_row).optional()? else {
        return request(store, rule, call, &arguments, now);
    };
    let answered = answer.filter(|answer| answer.id == approval.id).map(|answer| answer.approved);
    // If two people decide, a no wins.
    let Some(approved) = approval.approved.into_iter().chain(answered).min() else {
        return Ok(Settled::Waiting(approval));
    };
    store.execute("DELETE FROM approvals WHERE id = ?", [&approval.id])?;
    Ok(if approved {
        Settled::Allowed { approved: Some(rule.name.clone()) }
    } else {
        Settled::Denied(Denial::new(&rule.name, "a person declined this call."))
    })
}

const LIFETIME: i64 = 15 * 60 * SECOND;
const MAX_WAITING: i64 = 100;
const MAX_ARGUMENTS: usize = 1 << 20;

fn request(
    store: &Connection,
    rule: &Rule,
    call: &Call<'_>,
    arguments: &str,
    now: i64,
) -> Result<Settled> {
    let refuse = |why: String| {
        Ok(Settled::Denied(Denial::new(
            &rule.name,
            format!("this call needs approval, but {why}."),
        )))
    };
    if arguments.len() + call.tool.len() > MAX_ARGUMENTS {
        return refuse(format!("its arguments are over the limit of {MAX_ARGUMENTS} bytes"));
    }
    let count = "SELECT count(*) FROM approvals WHERE grant_name = ? AND expires > ?";
    if store.query_row(count, params![call.grant, now], |row| row.get::<_, i64>(0))? >= MAX_WAITING
    {
        return refuse(format!("{MAX_WAITING} calls are waiting already"));
    }
    let id = &uuid::Uuid::new_v4().simple().to_string()[..12];
    let insert = "INSERT INTO approvals VALUES (?, ?, ?, ?, ?, ?, ?, NULL, ?) RETURNING *";
    let expires = now + LIFETIME;
    let values = params![
        id,
        call.grant,
        call.session,
        call.tool,
        rule.name,
        rule.message,
        expires,
        arguments
    ];
    store.query_one(insert, values, from_row).map(Settled::Waiting)
}

fn from_row(row: &Row<'_>) -> Result<Approval> {
    let expires = Duration::from_micros(row.get::<_, i64>("expires")?.unsigned_abs());
    Ok(Approval {
        id: row.get("id")?,
        grant: row.get("grant_name")?,
        session: row.get("session")?,
        tool: row.get("tool")?,
        rule: row.get("rule")?,
        reason: row.get("reason")?,
        expires: SystemTime::UNIX_EPOCH + expires,
        approved: row.get("approved")?,
        arguments: row.get("arguments")?,
    })
}

fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        match letter {
            '"' | '\'' | '\\' | '\t' => shown.push(letter),
            _ => shown.extend(letter.escape_debug()),
        }
    }
    shown
}
