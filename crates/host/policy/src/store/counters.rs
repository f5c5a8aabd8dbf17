//! Counters, kept as a log of charges so that a sliding window is exact.

use std::collections::BTreeSet;

use rusqlite::{Connection, OptionalExtension, Result, params};
use serde_json::json;

use crate::policy::{Effect, Plan, Reading, Rule, SECOND, Scope, Window};
use crate::{Call, Denial, Policy};

/// The counters as one call finds them.
pub(super) struct Counters<'a> {
    pub store: &'a Connection,
    /// What sets one policy file's rows apart.
    pub prefix: &'a str,
    pub plan: &'a Plan<'a>,
    pub call: &'a Call<'a>,
    pub now: i64,
}

impl<'a> Counters<'a> {
    /// Refuses the call, or passes it with the rule that wants a person asked, if there is one.
    pub(super) fn check(&self) -> Result<Result<Option<&'a Rule>, Denial>> {
        let mut asking = None;
        for rule in &self.plan.rules {
            match (rule.effect, self.first_unmet(&rule.readings)?) {
                (Effect::Require, Some(reading)) => return Ok(Err(rule.denial(&reading.counter))),
                (Effect::Approve, None) => asking = asking.or(Some(*rule)),
                _ => {}
            }
        }
        Ok(self.exceeded()?.map_or(Ok(asking), Err))
    }

    pub(super) fn charge(&self, policy: &Policy) -> Result<()> {
        let names: BTreeSet<_> =
            self.plan.charges.iter().map(|(limit, _)| &limit.counter).collect();
        for name in names {
            let (counter, amount) = (&policy.counters[name], self.amount(name));
            let keep = counter.longest_window.max(MIN_KEEP_SECONDS) * SECOND;
            for &scope in counter.scopes.iter().filter(|_| amount > 0) {
                self.log(name, scope).append(amount, self.now, keep)?;
            }
        }
        Ok(())
    }

    /// The refusal from the limit that stays shut longest, so that its wait is the true one.
    fn exceeded(&self) -> Result<Option<Denial>> {
        let (mut denials, now) = (Vec::new(), self.now);
        for (limit, _) in &self.plan.charges {
            let amount = self.amount(&limit.counter);
            if amount > limit.max {
                return Ok(Some(limit.denial(amount, None)));
            }
            let log = self.log(&limit.counter, limit.scope);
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

    fn first_unmet(&self, readings: &'a [Reading]) -> Result<Option<&'a Reading>> {
        for reading in readings {
            let log = self.log(&reading.counter, Scope::Global);
            let sum = |(_, total)| log.sum(reading.window, self.now, total);
            let value = log.last()?.map_or(Ok(0), sum)?;
            if reading.test.passes(Some(&value.into())) != Some(true) {
                return Ok(Some(reading));
            }
        }
        Ok(None)
    }

    /// A call is charged once to a counter, however many of its limits name it.
    fn amount(&self, counter: &str) -> i64 {
        let charges = self.plan.charges.iter().filter(|(limit, _)| limit.counter == counter);
        charges.map(|(_, amount)| *amount).max().unwrap_or(0)
    }

    fn log(&self, counter: &'a str, scope: Scope) -> Log<'a> {
        let owner = match scope {
            Scope::Global => json!([]),
            Scope::Grant => json!([self.call.grant]),
            Scope::Session => json!([self.call.grant, self.call.root_session]),
        };
        Log { store: self.store, counter, owner: format!("{}{owner}", self.prefix) }
    }
}

/// Charges outlive a short window, so that an edit which widens it finds them still there.
const MIN_KEEP_SECONDS: i64 = 86_400;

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
