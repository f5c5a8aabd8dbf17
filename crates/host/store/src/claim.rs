//! The sole right to go on with a session, or to write under a name. It ends with its process.

use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::disk::{self, Held};
use crate::error::{At, Result};
use crate::name::Name;

const CLAIM: &str = "claim";

pub struct Claim {
    _held: Held,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    /// Its id among the [`Servers`](crate::Servers).
    pub server: String,
    pub process: u32,
    pub host: String,
    pub folder: Option<String>,
    /// Whether it keeps the name beyond one save.
    pub is_lasting: bool,
}

impl Holder {
    pub fn this_process(server: String) -> Self {
        Self {
            server,
            process: std::process::id(),
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            folder: std::env::current_dir().ok().map(|folder| folder.display().to_string()),
            is_lasting: false,
        }
    }
}

/// A holder that has not yet said who it is comes as the default.
pub(crate) fn take(
    folder: &Path,
    name: &Name,
    holder: &Holder,
) -> Result<std::result::Result<Claim, Holder>> {
    disk::make_folder(folder).at(folder)?;
    let path = folder.join(name.file_name(CLAIM));
    let Some(mut held) = Held::try_take(&path).at(folder)? else {
        let text = std::fs::read(&path).unwrap_or_default();
        return Ok(Err(serde_json::from_slice(&text).unwrap_or_default()));
    };
    // The lock is what counts, and a full disk must not keep a save from being deleted.
    let text = serde_json::to_vec(holder).unwrap_or_default();
    let _ = held.file.set_len(0).and_then(|()| held.file.write_all(&text));
    Ok(Ok(Claim { _held: held }))
}

/// Removes what killed servers have left.
pub(crate) fn sweep(folder: &Path) {
    for path in disk::files_in(folder, CLAIM).unwrap_or_default() {
        drop(Held::try_take(&path));
    }
}
