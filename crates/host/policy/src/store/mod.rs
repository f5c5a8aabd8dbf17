//! Counters and approvals, in one SQLite file that any number of processes may share.

mod approvals;
mod counters;

use std::fs::DirBuilder;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rusqlite::{Connection, ErrorCode, TransactionBehavior};

pub use approvals::Approval;

use crate::policy::{Effect, Plan, Rule, SECOND};
use crate::{Answer, Call, Denial, Policy};

pub struct Store {
    connection: Connection,
    next_sweep: i64,
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot create the state folder {0}: {1}; choose another with --state-dir")]
    Folder(PathBuf, io::Error),
    #[error("cannot open the policy's state {0}: {1}; choose another folder with --state-dir")]
    Open(PathBuf, rusqlite::Error),
    #[error("{0} was written by a newer takeback; upgrade, or choose another --state-dir")]
    Newer(PathBuf),
    #[error("the policy's counters and approvals cannot be updated: {0}")]
    Query(rusqlite::Error),
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Query(error)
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

impl Store {
    pub const FILE_NAME: &str = "policy.sqlite";

    pub fn open(folder: &Path) -> Result<Self, StoreError> {
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        let created = builder.recursive(true).create(folder);
        created.map_err(|error| StoreError::Folder(folder.into(), error))?;

        let path = folder.join(Self::FILE_NAME);
        let started = Instant::now();
        loop {
            match Connection::open(&path).and_then(Self::prepare) {
                Ok(store) => return store.ok_or(StoreError::Newer(path)),
                // SQLite does not wait by itself when two processes both turn on the journal.
                Err(error) if is_busy(&error) && started.elapsed() < BUSY_TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Err(error) => return Err(StoreError::Open(path, error)),
            }
        }
    }

    /// A store that starts empty and keeps nothing, for trying a policy out.
    pub fn in_memory() -> Result<Self, StoreError> {
        let store = Connection::open_in_memory().and_then(Self::prepare)?;
        store.ok_or(StoreError::Newer(":memory:".into()))
    }

    /// Checks the counters, then the approval, then charges: all in one transaction, so that no
    /// other caller can come between.
    pub(crate) fn settle(
        &mut self,
        policy: &Policy,
        plan: &Plan<'_>,
        call: &Call<'_>,
        answer: Option<&Answer>,
        clock: impl Fn() -> i64,
    ) -> Result<Settled, StoreError> {
        let store = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        // Read under the lock, so that the order of the times is the order of the charges.
        let now = clock();
        if now >= self.next_sweep {
            store.execute("DELETE FROM charges WHERE expires <= ?", [now])?;
            store.execute("DELETE FROM approvals WHERE expires <= ?", [now])?;
            self.next_sweep = now + SWEEP_INTERVAL;
        }
        let settled = match check(&store, plan, call, now)? {
            Err(denial) => Settled::Denied(denial),
            Ok(Some(rule)) => approvals::redeem(&store, rule, call, answer, now)?,
            Ok(None) => Settled::Allowed { approved: None },
        };
        if let Settled::Allowed { .. } = settled {
            counters::charge(&store, policy, plan, call, now)?;
        }
        store.commit()?;
        Ok(settled)
    }

    /// `None` if the file is of a later version.
    fn prepare(mut connection: Connection) -> rusqlite::Result<Option<Self>> {
        connection.busy_timeout(BUSY_TIMEOUT)?;
        // A commit survives the death of the process, and waits for no disk.
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")?;
        let setup = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        match setup.pragma_query_value(None, "user_version", |row| row.get(0))? {
            0 => setup.execute_batch(include_str!("schema.sql"))?,
            1 => {}
            _ => return Ok(None),
        }
        setup.commit()?;
        Ok(Some(Self { connection, next_sweep: i64::MIN }))
    }
}

const BUSY_TIMEOUT: Duration = Duration::from_secs(10);
const SWEEP_INTERVAL: i64 = 600 * SECOND;

/// Refuses the call, or passes it with the rule that wants a person asked, if there is one.
fn check<'a>(
    store: &Connection,
    plan: &Plan<'a>,
    call: &Call<'_>,
    now: i64,
) -> rusqlite::Result<Result<Option<&'a Rule>, Denial>> {
    let mut asking = None;
    for rule in &plan.rules {
        match (rule.effect, counters::first_unmet(store, &rule.readings, now)?) {
            (Effect::Require, Some(reading)) => return Ok(Err(rule.denial(&reading.counter))),
            (Effect::Approve, None) => asking = asking.or(Some(*rule)),
            _ => {}
        }
    }
    Ok(counters::exceeded(store, plan, call, now)?.map_or(Ok(asking), Err))
}

fn is_busy(error: &rusqlite::Error) -> bool {
    error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
}
