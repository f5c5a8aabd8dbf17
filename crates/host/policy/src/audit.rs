//! The audit log: one line of JSON for each call, written when the call ends.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Instant, SystemTime};

use serde::Serialize;

use crate::exposure::is_replaced;
use crate::{Arguments, Call};

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Ok,
    Error,
    Cancelled,
    NotRun,
}

/// Leave to run one call. Dropped unfinished, it logs the call as cancelled.
#[derive(Default)]
#[must_use]
pub struct Ticket(Option<(Arc<AuditLog>, Entry, Instant)>);

impl Ticket {
    pub fn finish(mut self, outcome: Outcome) {
        if let Some((_, entry, _)) = &mut self.0 {
            entry.outcome = outcome;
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
            let entry = Entry {
                version: 1,
                time: format!("{:.3}", jiff::Timestamp::try_from(now).unwrap_or_default()),
                grant: call.grant.to_owned(),
                session: format!("{:.200}", call.session),
                tool: format!("{:.200}", call.tool),
                decision,
                rule: rule.map(str::to_owned),
                duration_ms: 0.0,
                outcome: Outcome::Cancelled,
                arguments: log.with_arguments.then(|| call.arguments.clone()),
            };
            (log.clone(), entry, Instant::now())
        }))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some((log, entry, started)) = &mut self.0 {
            entry.duration_ms = started.elapsed().as_micros() as f64 / 1000.0;
            log.append(entry);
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
    is_exposed: bool,
    writer: Mutex<Writer>,
}

impl AuditLog {
    pub(crate) fn open(path: &Path, with_arguments: bool, is_exposed: bool) -> io::Result<Self> {
        if let Some(folder) = path.parent() {
            std::fs::create_dir_all(folder)?;
        }
        let writer = Mutex::new(Writer { file: open(path)?, unwritten: Vec::new() });
        Ok(Self { path: path.into(), with_arguments, is_exposed, writer })
    }

    /// Finds out, before a call runs, whether its line will have somewhere to go.
    pub(crate) fn check(&self) -> io::Result<()> {
        let mut writer = self.lock();
        if is_replaced(&writer.file, &self.path) {
            if self.is_exposed {
                return Err(io::Error::other("it was moved, and cells could change a new one"));
            }
            writer.file = open(&self.path)?;
        }
        writer.flush()?;
        reserve(&writer.file)
    }

    fn append(&self, entry: &Entry) {
        let mut writer = self.lock();
        let written = serde_json::to_writer(&mut writer.unwritten, entry).map_err(io::Error::from);
        writer.unwritten.push(b'\n');
        if let Err(error) = written.and_then(|()| writer.flush()) {
            tracing::error!("cannot write the audit log {}: {error}", self.path.display());
        }
    }

    fn lock(&self) -> MutexGuard<'_, Writer> {
        self.writer.lock().unwrap_or_else(PoisonError::into_inner)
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

fn open(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.create(true).append(true).open(path)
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
