//! Counters, kept as a log of charges so that a sliding window is exact.

use rusqlite::{Connection, OptionalExtension, Result, params};
use serde_json::json;

use crate::policy::{Plan, Reading, SECOND, Scope, Window};
use crate::{Call, Denial, Policy};

/// The refusal from the limit that stays shut longest, so that its wait is the true one.
pub(super) fn exceeded(
    store: &Connection,
    prefix: &str,
    plan: &Plan<'_>,
    call: &Call<'_>,
    now: i64,
) -> Result<Option<Denial>> {
    let mut denials = Vec::new();
    for (limit, _) in &plan.charges {
        let amount = amount(plan, &limit.counter);
        if amount > limit.max {
            return Ok(Some(limit.denial(amount, None)));
        }
        let log = Log { store, counter: &limit.counter, owner: owner(prefix, limit.scope, call) };
        let Some((_, total)) = log.last()? else { continue };
        // The call fits once every charge up to this running total has left the window.
        let must_leave = total - (limit.max - amount);
        if total - log.sum(limit.window, now, total)? < must_leave {
            let wait = limit.window.release(log.time_of(must_leave, limit.window, now)?) - now;
            let seconds = wait.unsigned_abs().div_ceil(SECOND.unsigned_abs());
            denials.push(limit.denial(amount, Some(seconds)));
        }
    }
    Ok(denials.into_iter().rev().max_by_key(|denial| denial.wait))
}

pub(super) fn first_unmet<'a>(
    store: &Connection,
    prefix: &str,
    readings: &'a [Reading],
    now: i64,
) -> Result<Option<&'a Reading>> {
    for reading in readings {
        let log = Log { store, counter: &reading.counter, owner: format!("{prefix}{EVERYONE}") };
        let value = log.last()?.map_or(Ok(0), |(_, total)| log.sum(reading.window, now, total))?;
        if reading.test.passes(Some(&value.into())) != Some(true) {
            return Ok(Some(reading));
        }
    }
    Ok(None)
}

pub(super) fn charge(
    store: &Connection,
    prefix: &str,
    policy: &Policy,
    plan: &Plan<'_>,
    call: &Call<'_>,
    now: i64,
) -> Result<()> {
    let mut names: Vec<_> = plan.charges.iter().map(|(limit, _)| &limit.counter).collect();
    names.sort();
    names.dedup();
    for name in names {
        let (counter, amount) = (&policy.counters[name], amount(plan, name));
        let keep = counter.longest_window.max(MIN_KEEP_SECONDS) * SECOND;
        for &scope in counter.scopes.iter().filter(|_| amount > 0) {
            Log { store, counter: name, owner: owner(prefix, scope, call) }
                .append(amount, now, keep)?;
        }
    }
    Ok(())
}

/// Charges outlive a short window, so that an edit which widens it finds them still there.
const MIN_KEEP_SECONDS: i64 = 86_400;
const EVERYONE: &str = "[]";

/// A call is charged once to a counter, however many of its limits name it.
fn amount(plan: &Plan<'_>, counter: &str) -> i64 {
    let charges = plan.charges.iter().filter(|(limit, _)| limit.counter == counter);
    charges.map(|(_, amount)| *amount).max().unwrap_or(0)
}

fn owner(prefix: &str, scope: Scope, call: &Call<'_>) -> String {
    match scope {
        Scope::Global => format!("{prefix}{EVERYONE}"),
        Scope::Grant => format!("{prefix}{}", json!([call.grant])),
        Scope::Session => format!("{prefix}{}", json!([call.grant, call.root_session])),
    }
}

/// One owner's charges to one counter.
struct Log<'a> {
    store: &'a Connection,
    counter: &'a str,
    owner: String,
}

impl Log<'_> {
    /// The time and running total of the latest charge.
    fn last(&self) -> Result<Option<(i64, i64)>> {
        let query = "SELECT time, total FROM charges WHERE counter = ? AND owner = ?
                     ORDER BY time DESC, total DESC LIMIT 1";
        self.store
            .prepare_cached(query)?
            .query_row(params![self.counter, self.owner], |row| row.try_into())
            .optional()
    }

    fn sum(&self, window: Window, now: i64, total: i64) -> Result<i64> {
        let query =
            "SELECT total - amount FROM charges WHERE counter = ? AND owner = ? AND time >= ?
                     ORDER BY time, total LIMIT 1";
        let before = self
            .store
            .prepare_cached(query)?
            .query_row(params![self.counter, self.owner, window.start(now)], |row| row.get(0))
            .optional()?;
        Ok(total - before.unwrap_or(total))
    }

    /// When the running total reached `total`, which must have been inside the window.
    fn time_of(&self, total: i64, window: Window, now: i64) -> Result<i64> {
        let query = "SELECT time FROM charges WHERE counter = ? AND owner = ? AND time >= ?
                     AND total >= ? ORDER BY time, total LIMIT 1";
        let values = params![self.counter, self.owner, window.start(now), total];
        self.store.prepare_cached(query)?.query_row(values, |row| row.get(0))
    }

    fn append(&self, amount: i64, now: i64, keep: i64) -> Result<()> {
        let (latest, total) = self.last()?.unwrap_or((now, 0));
        // The log stays in order even if the clock is set back, which then refunds nothing.
        let time = now.max(latest);
        // SQLite turns an overflowing sum into a float, which the strict table refuses.
        let insert = "INSERT INTO charges VALUES (?1, ?2, ?3, ?4 + ?5, ?5, ?6)";
        let values = params![self.counter, self.owner, time, total, amount, time + keep];
        self.store.prepare_cached(insert)?.execute(values).map(drop)
    }
}
