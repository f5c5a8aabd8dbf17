//! Counters and approvals, in one SQLite file that any number of processes may share.

mod approvals;
mod counters;

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use rusqlite::{Connection, ErrorCode, OptionalExtension, TransactionBehavior};

pub use approvals::Approval;
pub(crate) use approvals::Settled;
use counters::Counters;

use crate::paths::{create_private_folder, full_path};
use crate::policy::{Plan, SECOND};
use crate::{Answer, Call, Policy};

pub struct Store {
    connection: Connection,
    /// What sets one policy file's rows apart. It is empty for those that are shared.
    policy: String,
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

impl Store {
    pub const FILE_NAME: &str = "policy.sqlite";

    pub fn open(folder: &Path) -> Result<Self, StoreError> {
        let created = create_private_folder(folder);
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

    /// Those that have not expired, the oldest first.
    pub fn approvals(&self, now: SystemTime) -> Result<Vec<Approval>, StoreError> {
        Ok(approvals::list(&self.connection, now)?)
    }

    /// Records a person's decision. `None` if the id is unknown, used or expired.
    pub fn decide(
        &self,
        id: &str,
        approved: bool,
        now: SystemTime,
    ) -> Result<Option<Approval>, StoreError> {
        Ok(approvals::decide(&self.connection, id, approved, now)?)
    }

    /// Counts for this policy file alone from now on. The first time, it starts from a copy of the
    /// shared charges, so that an upgrade refunds nothing.
    ///
    /// The file is known by the path as given too, since a deployment may point that at a new copy.
    pub(crate) fn keep_apart(&mut self, path: &Path) -> Result<(), StoreError> {
        let given = std::path::absolute(path).unwrap_or(path.into()).display().to_string();
        let resolved = full_path(path);
        let store = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let find = "SELECT policy FROM policies WHERE path IN (?1, ?2) ORDER BY path = ?1 DESC";
        let add = "INSERT OR IGNORE INTO policies VALUES (?, ?)";
        if let Some(known) =
            store.query_row(find, [&given, &resolved], |row| row.get(0)).optional()?
        {
            self.policy = known;
        } else {
            self.policy = serde_json::Value::from(&*resolved).to_string();
            let copy =
                "INSERT INTO charges SELECT counter, ? || owner, time, total, amount, expires
                        FROM charges WHERE owner LIKE '[%'";
            store.execute(copy, [&self.policy])?;
            store.execute(add, [&resolved, &self.policy])?;
        }
        store.execute(add, [&given, &self.policy])?;
        Ok(store.commit()?)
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
        let counters = Counters { store: &store, prefix: &self.policy, plan, call, now };
        let settled = match counters.check()? {
            Err(denial) => Settled::Denied(denial),
            Ok(Some(rule)) => approvals::redeem(&store, &self.policy, rule, call, answer, now)?,
            Ok(None) => Settled::Allowed { approved: None },
        };
        if let Settled::Allowed { .. } = settled {
            counters.charge(policy)?;
        }
        store.commit()?;
        Ok(settled)
    }

    /// `None` if the file is of a later version.
    fn prepare(mut connection: Connection) -> rusqlite::Result<Option<Self>> {
        connection.busy_timeout(BUSY_TIMEOUT)?;
        // A charge that a power cut lost would let its call be made once more.
        connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")?;
        let setup = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let version: u32 = setup.pragma_query_value(None, "user_version", |row| row.get(0))?;
        let Some(migrations) = MIGRATIONS.get(version as usize..) else { return Ok(None) };
        migrations.iter().try_for_each(|migration| setup.execute_batch(migration))?;
        setup.commit()?;
        Ok(Some(Self { connection, policy: String::new(), next_sweep: i64::MIN }))
    }
}

/// Each brings the file from the version before it to its own.
const MIGRATIONS: [&str; 2] = [include_str!("version_1.sql"), include_str!("version_2.sql")];
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);
const SWEEP_INTERVAL: i64 = 600 * SECOND;

fn is_busy(error: &rusqlite::Error) -> bool {
    error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_commit_waits_for_the_disk() {
        const FULL: u32 = 2;
        let folder = tempfile::tempdir().unwrap();
        let Store { connection, .. } = Store::open(folder.path()).unwrap();
        let level = connection.pragma_query_value(None, "synchronous", |row| row.get::<_, u32>(0));
        assert_eq!(level.unwrap(), FULL);
    }
}
