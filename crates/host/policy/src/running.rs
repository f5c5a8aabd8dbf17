//! A record on disk of each audited call that is running, in case its process is killed.
//!
//! A record is a file that its process keeps locked. Its first line names the audit log, and its
//! last is the call's line as far as it is known.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use crate::paths::{create_private_folder, full_path, is_replaced, open_to_append};

/// The records of one audit log.
pub(crate) struct Records {
    folder: PathBuf,
    log: PathBuf,
    heading: String,
}

/// Removed when it is dropped.
pub(crate) struct Record {
    file: File,
    path: PathBuf,
}

impl Records {
    pub(crate) fn open(state_dir: &Path, log: &Path) -> io::Result<Self> {
        let folder = state_dir.join("running");
        create_private_folder(&folder)?;
        let heading = serde_json::json!({"version": 1, "log": full_path(log)}).to_string();
        Ok(Self { folder, log: log.to_owned(), heading })
    }

    /// `line` is what to log if the call never ends.
    pub(crate) fn begin(&self, line: &str) -> io::Result<Record> {
        let path = self.folder.join(uuid::Uuid::new_v4().simple().to_string());
        let mut record = Record { file: open_to_append(&path)?, path };
        record.file.lock()?;
        record.add(&format!("{}\n{line}", self.heading))?;
        Ok(record)
    }

    /// Hands `append` the line of each call that a killed process left out of the log.
    pub(crate) fn recover(&self, mut append: impl FnMut(&str) -> io::Result<()>) -> io::Result<()> {
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            let Ok(mut file) = File::open(&path) else { continue };
            if file.try_lock().is_err() || is_replaced(&file, &path) {
                continue;
            }
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            // What follows the last line end was cut short.
            let end = bytes.iter().rposition(|byte| *byte == b'\n').unwrap_or(0);
            let text = str::from_utf8(&bytes[..end]).unwrap_or_default();
            match text.lines().collect::<Vec<_>>()[..] {
                // The call had ended, and the kill came just before or after its line.
                [heading, _, ended] if heading == self.heading && self.is_logged(ended) => {}
                [heading, .., line] if heading == self.heading => append(line)?,
                _ => continue,
            }
            fs::remove_file(path)?;
        }
        Ok(())
    }

    fn is_logged(&self, line: &str) -> bool {
        let file = self.log.is_file().then(|| File::open(&self.log).ok()).flatten();
        file.is_some_and(|file| {
            let mut lines = BufReader::new(file).split(b'\n').map_while(Result::ok);
            lines.any(|logged| logged == line.as_bytes())
        })
    }
}

impl Record {
    pub(crate) fn add(&mut self, line: &str) -> io::Result<()> {
        self.file.write_all(format!("{line}\n").as_bytes())
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
