//! Approvals. One covers one caller's exact call, works once, and expires.

use std::fmt::Write;
use std::time::{Duration, SystemTime};

use rusqlite::{Connection, OptionalExtension, Result, Row, params};
use serde_json::Value;

use crate::policy::{Rule, SECOND, microseconds};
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

/// How a call's dealings with the store ended.
pub(crate) enum Settled {
    /// Its counters are charged. `approved` names the rule under which a person allowed it.
    Allowed {
        approved: Option<String>,
    },
    Denied(Denial),
    Waiting(Approval),
}

pub(super) fn list(store: &Connection, now: SystemTime) -> Result<Vec<Approval>> {
    let mut query = store.prepare("SELECT * FROM approvals WHERE expires > ? ORDER BY rowid")?;
    query.query_map([microseconds(now)], from_row)?.collect()
}

pub(super) fn decide(
    store: &Connection,
    id: &str,
    approved: bool,
    now: SystemTime,
) -> Result<Option<Approval>> {
    let update = "UPDATE approvals SET approved = ?1, expires = ?2 + ?3
                  WHERE id = ?4 AND expires > ?2 RETURNING *";
    store.query_one(update, params![approved, microseconds(now), LIFETIME, id], from_row).optional()
}

/// Uses up the decision on this very call if there is one, and otherwise files a request.
pub(super) fn redeem(
    store: &Connection,
    policy: &str,
    rule: &Rule,
    call: &Call<'_>,
    answer: Option<&Answer>,
    now: i64,
) -> Result<Settled> {
    if let Some(fault) = call.fault {
        return Ok(cannot_ask(rule, &format!("it would fail. {fault}")));
    }
    let mut arguments = Value::Object(call.arguments.clone());
    arguments.sort_all_objects();
    let arguments = arguments.to_string();
    let query = "SELECT * FROM approvals WHERE grant_name = ? AND session = ? AND tool = ?
                 AND expires > ? AND arguments = ? AND policy IN (?, '')";
    let values = params![call.grant, call.session, call.tool, now, arguments, policy];
    let Some(approval) = store.query_row(query, values, from_row).optional()? else {
        return request(store, policy, rule, call, &arguments, now);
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
    policy: &str,
    rule: &Rule,
    call: &Call<'_>,
    arguments: &str,
    now: i64,
) -> Result<Settled> {
    if arguments.len() + call.tool.len() > MAX_ARGUMENTS {
        let why = format!("its arguments are over the limit of {MAX_ARGUMENTS} bytes.");
        return Ok(cannot_ask(rule, &why));
    }
    let count = "SELECT count(*) FROM approvals WHERE grant_name = ? AND expires > ?";
    let waiting: i64 = store.query_row(count, params![call.grant, now], |row| row.get(0))?;
    if waiting >= MAX_WAITING {
        return Ok(cannot_ask(rule, &format!("{MAX_WAITING} calls are waiting already.")));
    }
    let id = &uuid::Uuid::new_v4().simple().to_string()[..12];
    let insert = "INSERT INTO approvals VALUES (?, ?, ?, ?, ?, ?, ?, NULL, ?, ?) RETURNING *";
    let expires = now + LIFETIME;
    let (Call { grant, session, tool, .. }, Rule { name, message, .. }) = (call, rule);
    let values = params![id, grant, session, tool, name, message, expires, arguments, policy];
    store.query_one(insert, values, from_row).map(Settled::Waiting)
}

fn cannot_ask(rule: &Rule, why: &str) -> Settled {
    Settled::Denied(Denial::new(&rule.name, format!("this call needs approval, but {why}")))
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
