//! The audit log: one line of JSON for each call, written when the call ends.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use serde::Serialize;
use takeback_shared::lock;

use crate::paths::{is_replaced, open_to_append};
use crate::running::{Record, Records};
use crate::{Arguments, Call};

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Ok,
    Error,
    Cancelled,
    NotRun,
    /// Its end was never seen. If its process was killed, the next to open the log writes the line.
    Interrupted,
}

/// Permission to run one call. Dropped unfinished, it logs the call as cancelled.
#[derive(Default)]
#[must_use]
pub struct Ticket(Option<Pending>);

struct Pending {
    log: Arc<AuditLog>,
    entry: Entry,
    started: Instant,
    record: Option<Record>,
}

impl Ticket {
    pub fn finish(mut self, outcome: Outcome) {
        if let Some(Pending { entry, .. }) = &mut self.0 {
            entry.outcome = outcome;
        }
    }

    /// For work that goes on after its call has replied, and so can no longer be cancelled.
    pub fn outlive_call(&mut self) {
        if let Some(Pending { entry, .. }) = &mut self.0 {
            entry.outcome = Outcome::Interrupted;
        }
    }

    pub(crate) fn new(
        log: Option<&Arc<AuditLog>>,
        call: &Call<'_>,
        now: SystemTime,
        decision: Decision,
        rule: Option<&str>,
    ) -> Self {
        Self(log.map(|log| {
            let mut entry = Entry {
                version: 1,
                time: format!("{:.3}", jiff::Timestamp::try_from(now).unwrap_or_default()),
                grant: call.grant.to_owned(),
                session: format!("{:.200}", call.session),
                tool: format!("{:.200}", call.tool),
                decision,
                rule: rule.map(str::to_owned),
                duration_ms: 0.0,
                outcome: Outcome::Interrupted,
                arguments: log.with_arguments.then(|| call.arguments.clone()),
            };
            let record = matches!(decision, Decision::Allow).then(|| log.begin(&entry)).flatten();
            entry.outcome = Outcome::Cancelled;
            Pending { log: log.clone(), entry, started: Instant::now(), record }
        }))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(Pending { log, entry, started, record }) = &mut self.0 {
            entry.duration_ms = started.elapsed().as_micros() as f64 / 1000.0;
            let line = entry.line();
            // Without it, a kill just after the append would give the call a second line.
            let _ = record.as_mut().map(|record| record.add(&line));
            if let Err(error) = log.append(&line) {
                tracing::error!("cannot write the audit log {}: {error}", log.path.display());
            }
        }
    }
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Decision {
    Allow,
    Deny,
    Ask,
}

pub(crate) struct AuditLog {
    path: PathBuf,
    with_arguments: bool,
    running: Option<Records>,
    writer: Mutex<Writer>,
}

impl AuditLog {
    /// Also logs the calls that a killed process left in `state_dir`.
    pub(crate) fn open(
        path: &Path,
        with_arguments: bool,
        state_dir: Option<&Path>,
    ) -> io::Result<Self> {
        if let Some(folder) = path.parent() {
            std::fs::create_dir_all(folder)?;
        }
        let writer = Mutex::new(Writer { file: open_to_append(path)?, unwritten: Vec::new() });
        let running = state_dir.map(|folder| Records::open(folder, path)).transpose()?;
        let log = Self { path: path.into(), with_arguments, running, writer };
        log.running.iter().try_for_each(|running| running.recover(|line| log.append(line)))?;
        Ok(log)
    }

    /// Finds out, before a call runs, whether its line will have somewhere to go.
    pub(crate) fn check(&self) -> io::Result<()> {
        let mut writer = lock(&self.writer);
        if is_replaced(&writer.file, &self.path) {
            writer.file = open_to_append(&self.path)?;
        }
        writer.flush()?;
        reserve(&writer.file)
    }

    /// A call is not refused for want of a record: it may be the one that frees the disk.
    fn begin(&self, entry: &Entry) -> Option<Record> {
        let record = self.running.as_ref()?.begin(&entry.line());
        record.inspect_err(|error| tracing::error!("cannot record a running call: {error}")).ok()
    }

    fn append(&self, line: &str) -> io::Result<()> {
        let mut writer = lock(&self.writer);
        writeln!(writer.unwritten, "{line}")?;
        writer.flush()
    }
}

#[derive(Serialize)]
struct Entry {
    version: u8,
    time: String,
    grant: String,
    session: String,
    tool: String,
    decision: Decision,
    rule: Option<String>,
    duration_ms: f64,
    outcome: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    arguments: Option<Arguments>,
}

impl Entry {
    fn line(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

struct Writer {
    file: File,
    /// What the file would not take. No call is admitted until it has, so this stays small.
    unwritten: Vec<u8>,
}

impl Writer {
    /// A line goes out in one appending write, so processes that share the file never mix theirs.
    fn flush(&mut self) -> io::Result<()> {
        while !self.unwritten.is_empty() {
            match self.file.write(&self.unwritten) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => drop(self.unwritten.drain(..written)),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// Claims disk space past the end of the file, without writing any. A device cannot do that, but
/// a full or broken one fails even an empty write.
fn reserve(mut file: &File) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{FallocateFlags, fallocate};
        use rustix::io::Errno;
        let claimed = fallocate(file, FallocateFlags::KEEP_SIZE, file.metadata()?.len(), 4096);
        if let Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG | Errno::IO)) = claimed {
            return Err(error.into());
        }
    }
    file.write(&[]).map(drop)
}
